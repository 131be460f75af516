import pytest

from stt_lib import load_benchmark
from tests.evaluation.helpers import make_random_run, write_awkward_table


@pytest.fixture
def table(tmp_path):
    return write_awkward_table(tmp_path / "photos")


@pytest.fixture
def saved_runs(table, tmp_path):
    """Two random runs on `table`, saved in `tmp_path` as a/ and b/."""
    runs = [make_random_run(load_benchmark(table), seed) for seed in (0, 1)]
    for name, run in zip("ab", runs, strict=True):
        run.save(tmp_path / name)
    return runs


@pytest.fixture
def export_directory(tmp_path, monkeypatch):
    """The export directory of a notebook 08_ablation that `stt run` is running."""
    monkeypatch.setenv("STT_RESULTS", str(tmp_path / "results"))
    monkeypatch.setenv("STT_NOTEBOOK", "08_ablation")
    monkeypatch.setenv("STT_EXPORT", str(tmp_path / "results/08_ablation"))
    return tmp_path / "results/08_ablation"
