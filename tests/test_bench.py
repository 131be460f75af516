import shutil
from pathlib import Path

import pytest

from stt_lib import cli
from stt_lib.errors import SttError
from tests import tiny
from tools.bench import __main__ as bench
from tools.bench import random_models, search
from tools.bench.measurement import Row, create_images

COMMITTED_TABLE = Path(__file__).parents[1] / "results" / "bench.csv"


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return create_images(tmp_path_factory.mktemp("bench") / "images", 4)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (Row("", 6, 2, "s", min_speedup=5), ["6 s", "2 s", "3 times as fast", "at least 5", "no"]),
        (Row("", 2, 2.4, "s", max_slowdown=1.25), ["2 s", "2.4 s", "1.2 times the time", "at most 1.25", "yes"]),
        (Row("", 12345.6, 99.94, "ms"), ["12,346 ms", "99.9 ms", "124 times as fast", "", ""]),
    ],
)
def test_a_row_compares_our_time_with_the_baseline_and_the_target(row, expected):
    assert [row.format_cells()[name] for name in ("baseline", "ours", "result", "target", "met")] == expected


def test_every_stage_reports_a_baseline(model, image_directory, tmp_path, monkeypatch):
    def run_in_this_process(*arguments):
        assert arguments[0] == "-c" or cli.main([str(argument) for argument in arguments[2:]]) == 0

    monkeypatch.setattr(search, "run_python", run_in_this_process)
    options = ["--encoder", model("open_clip"), "--mllm", model("SmolVLM"), "--scale", "0.001"]
    bench.main([*bench.STAGES, *options, "--images", str(image_directory), "--out", str(tmp_path)])
    table = bench.read_table(tmp_path / "bench.csv")
    assert list(table["stage"].unique()) == list(bench.STAGES)
    assert table["baseline"].str.match(r"\d").all() and table["ours"].str.match(r"\d").all()


def test_the_stages_for_a_gpu_run_on_random_weights(image_directory, monkeypatch, capsys):
    import open_clip

    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-L-14-quickgelu", tiny.OPEN_CLIP)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text_config = tiny.SMALL_SIZES | {"vocab_size": 2000, "num_key_value_heads": 2, "rope_parameters": rope}
    monkeypatch.setattr(random_models, "QWEN_TEXT", text_config)
    monkeypatch.setattr(random_models, "QWEN_VISION", {"depth": 1, "embed_dim": 32, "num_heads": 4, "hidden_size": 32})
    bench.main(["indexing", "captions", "--random-weights", "--scale", "0.001", "--images", str(image_directory)])
    assert capsys.readouterr().out.count("times as fast") == 3


def test_a_stage_replaces_only_its_own_rows_of_the_committed_table(image_directory, tmp_path, monkeypatch):
    before = bench.read_table(shutil.copy(COMMITTED_TABLE, tmp_path))
    monkeypatch.setitem(bench.STAGES, "ct", lambda _: [Row("new", 6, 2, "s")])
    bench.main(["ct", "--images", str(image_directory), "--out", str(tmp_path)])
    after = bench.read_table(tmp_path / "bench.csv")
    assert after.query("stage == 'ct'")["measure"].tolist() == ["new"]
    assert after.query("stage != 'ct'").to_dict("records") == before.query("stage != 'ct'").to_dict("records")


def test_another_file_named_bench_csv_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(bench.STAGES, "ct", None)
    (tmp_path / "bench.csv").write_text("my,own\n1,2\n")
    with pytest.raises(SttError, match="not a table"):
        bench.main(["ct", "--out", str(tmp_path)])
    assert (tmp_path / "bench.csv").read_text() == "my,own\n1,2\n"
