import json

import pytest
import torch

from stt_lib import SttError, Study, evaluate, tune_and_test
from tests.workbook.test_notebooks import write_notebook


def test_a_study_takes_parameters_as_papermill_passes_them(tiny_settings):
    study = Study("sample", "laptop", "[0, 1]", "4", settings=str(tiny_settings))
    values = study.sweep(tau="[1e-3, 0.1]", transition="false")
    expected = {(tau, False, seed): 4 for tau in (0.001, 0.1) for seed in (0, 1)}
    assert values.groupby(["tau", "transition", "seed"]).size().to_dict() == expected
    with pytest.raises(SttError, match="alpha=2"):
        study.sweep(alpha=[0.5, 2])


def test_a_split_study_runs_further_seeds_on_the_subset_only():
    study = Study("sample", seeds=[3, 4])
    full, subset = study.split("6")
    assert [(part.seeds, len(part.benchmark.queries)) for part in (full, subset)] == [([3], 20), ([3, 4], 6)]
    assert "subset of 6" in subset.benchmark.label and study.split(20) == study.split("None") == (study, study)


def test_a_sweep_over_a_parameter_that_the_method_lacks_is_refused(tiny_settings, export_directory):
    study = Study("sample", limit=8, settings=tiny_settings)
    with pytest.raises(SttError, match="slerp has no parameter alpha"):
        study.sweep("slerp", alpha=[0.1, 0.9])
    with pytest.raises(SttError, match="slerp has no parameter alpha"):
        tune_and_test(study, "slerp", {"alpha": [0.1, 0.9]})
    assert not export_directory.exists()


@pytest.mark.parametrize("setting", ["m", "k"])
def test_a_memoized_value_follows_a_swept_setting(tiny_settings, setting):
    sizes = []

    def get_size(data):
        return data.views.shape[1] if setting == "m" else data.settings.k

    def record_size(data):
        sizes.append(data.once(get_size))
        return torch.zeros(data.allowed.shape)

    Study("sample", limit=1, settings=tiny_settings).sweep(record_size, **{setting: [1, 2]})
    assert sorted(sizes) == [1, 2]


@pytest.mark.parametrize(("name", "value"), [("temperature", 0.05), ("Top_K", 7), ("alpha", 2.5), ("k", 0)])
def test_a_setting_that_a_function_also_takes_goes_to_the_function_as_in_evaluate(tiny_settings, settings, name, value):
    def mine(data, temperature=1.0, top_k=1, alpha=0.0, k=1):
        return torch.zeros(data.allowed.shape)

    del (tiny_settings := dict(tiny_settings))["k"]
    study = Study("sample", limit=1, settings=tiny_settings | {name: value}, methods=[mine])
    record, expected = (
        study.run(mine).record,
        evaluate(study.benchmark, mine, settings.but(k=5), **{name: value}).record,
    )
    assert record["parameters"][name.lower()] == value != record["settings"][name.lower()]
    assert (record["parameters"], record["settings"]) == (expected["parameters"], expected["settings"])


def test_a_listed_built_in_method_still_gets_a_parameter_that_a_function_shares(tiny_settings):
    def mine(data, slerp=0.0, temperature=1.0):
        return torch.zeros(data.allowed.shape)

    study = Study(
        "sample", limit=1, settings=tiny_settings | {"slerp": 0.3, "temperature": 0.05}, methods=[mine, "slerp"]
    )
    assert study.run(mine).record["parameters"] == {"slerp": 0.3, "temperature": 0.05}
    assert study.run("slerp").record["parameters"] == {"slerp": 0.3} and study.settings.temperature == 0.7


def test_a_dry_run_gives_a_shared_name_to_the_function_too(stt, tiny_settings, tmp_path):
    (tmp_path / "mine.py").write_text("def mine(data, temperature=1.0):\n    return data.edits @ data.pictures.T")
    notebook = write_notebook(tmp_path / "toy.ipynb", "pass", f"methods = '{tmp_path}/mine.py:mine'\nsettings = None")
    settings = tiny_settings | {"temperature": -1}  # which the MLLM's temperature cannot be
    result = stt("run", notebook, "-p", "settings", settings, "--out", tmp_path / "out", "--dry-run", "--json")
    assert result.code == 0 and json.loads(result.out)["ready"], result.err
