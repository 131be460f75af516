import csv
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from stt_lib import SttError, Study, summarize
from stt_lib.evaluation import provenance
from stt_lib.evaluation.records import check_agreement, keep, quoted, read_record
from stt_lib.report import scores
from tests.miniatures import write_image


@pytest.fixture
def study(tiny_settings, image_directory):
    queries = [
        {"id": name, "reference": f"{n}.png", "text": "secret", "targets": f"{n + 1}.png"}
        for n, name in enumerate(["=1+1", "007", "NA", "'-a"])
    ]
    return Study(queries, seeds=[0, 1], gallery=image_directory, settings=tiny_settings)


def test_a_record_gives_back_its_values_and_keeps_texts_as_text(study, export_directory):
    values = study.sweep(alpha=[0.1, 0.45], transport=["ct", "none"])
    keep("swept", values, study, ["alpha", "transport"])
    record, by = read_record(export_directory, "swept"), ["alpha", "transport", "seed", "query"]
    pd.testing.assert_frame_equal(
        *(
            frame.set_index(by)[record.about["metrics"]]
            for frame in (record.values.sort_values(by), values.sort_values(by))
        ),
        atol=1e-5,
    )
    assert record.find(transport="none") == {"alpha": 0.45, "transport": "none"} and not record.find("slerp")
    text = (export_directory / "swept.values.csv").read_text()
    assert next(csv.reader(text.splitlines()[1:]))[0] == "'=1+1" and "secret" not in text


def test_redraw_repeats_what_was_drawn_and_overwrites_no_edited_file(study, export_directory, stt, tmp_path):
    record = keep("mine", study.compare(["text", "slerp"]), study)
    scores.table(record, "text"), scores.chart(record, "text")
    assert stt("redraw", export_directory.parent, "--out", tmp_path / "out").code == 0
    for name in ("mine.csv", "mine.tex", "mine.png"):
        assert (tmp_path / "out" / export_directory.name / name).read_bytes() == (export_directory / name).read_bytes()
    assert (
        pd.read_csv(export_directory / "mine.csv")["value"].tolist()
        == summarize(record.values)["value"].round(4).tolist()
    )
    (tmp_path / "out" / export_directory.name / "mine.tex").write_text("my edit")
    assert "would be overwritten" in stt("redraw", export_directory, "--out", tmp_path / "out").err
    assert "holds no drawings.json" in stt("redraw", tmp_path / "nowhere").err
    (export_directory / "drawings.json").write_text(
        (export_directory / "drawings.json").read_text().replace("table mine", "other mine")
    )
    assert "Cannot follow" in stt("redraw", export_directory, "--out", tmp_path / "again").err


def test_a_stale_or_edited_record_is_refused(study, export_directory, monkeypatch):
    keep("ablation", study.compare("stt"), study)
    original, pattern = study.settings, "08_ablation/ablation"
    study.settings = original.but(rewrites=3, batch_size=2)  # neither changes a score of stt
    assert quoted(pattern, study).notebook == "08_ablation" and quoted(pattern, study.split(2)[1]) is None
    for name, value in {"alpha": 0.6, "precision": "bfloat16", "k": 1}.items():
        study.settings = original.but(**{name: value})
        with pytest.raises(SttError, match=f"stale: it differs in {name}"):
            quoted(pattern, study)
    study.settings = original
    monkeypatch.setattr(provenance, "hash_scoring_code", lambda: "later")
    with pytest.raises(SttError, match="differs in code"):
        quoted(pattern, study)
    with (export_directory / "ablation.values.csv").open("a") as file:
        file.write("one more\n")
    with pytest.raises(SttError, match="has been changed"):
        read_record(export_directory, "ablation")
    (export_directory / "ablation.settings.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(SttError, match="version 2"):
        read_record(export_directory, "ablation")


def test_two_records_of_one_run_must_agree(study, export_directory):
    values = study.compare("stt")
    first, same = keep("a", values, study), keep("b", values.assign(system="CT"), study)
    check_agreement([first, same])
    with pytest.raises(SttError, match="disagree on 4 queries"):
        check_agreement([first, keep("c", values.assign(**{study.metric: 100 - values[study.metric]}), study)])


def test_a_record_holds_no_path_and_survives_other_line_ends(study, export_directory, tiny_settings):
    values = keep("mine", study.compare(["text", "slerp"]), study).values
    for path in export_directory.glob("mine.*"):
        assert tiny_settings["encoder"] not in path.read_text()
        unix = path.read_bytes().replace(b"\r\n", b"\n")
        for content in (unix, unix.replace(b"\n", b"\r\n")):
            path.write_bytes(content)
            assert read_record(export_directory, "mine").values.equals(values)


def test_a_record_of_other_images_under_the_same_names_is_stale(
    tiny_settings, image_directory, tmp_path, export_directory
):
    (tmp_path / "q.csv").write_text("reference,text,targets\n0.png,red,1.png\n")
    study = Study(tmp_path / "q.csv", gallery=image_directory, settings=tiny_settings)
    keep("ablation", study.compare("text"), study)
    shutil.copy(write_image(tmp_path / "other.png"), image_directory / "5.png")
    with pytest.raises(SttError, match="differs in data"):
        quoted("08_ablation/ablation", Study(tmp_path / "q.csv", gallery=image_directory, settings=tiny_settings))


def test_the_hash_of_the_code_covers_every_scoring_file_and_ignores_line_ends(tmp_path, monkeypatch):
    package = shutil.copytree(Path(provenance.__file__).parents[1], tmp_path / "stt_lib")
    monkeypatch.setattr(provenance, "__file__", str(package / "evaluation/provenance.py"))
    hashes = [provenance.hash_scoring_code.__wrapped__()]
    for path in package.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    for name in ("report/charts.py", "cli/run.py", "explorer/page.css"):
        (package / name).write_text("changed")
    assert provenance.hash_scoring_code.__wrapped__() == hashes[0]
    for name in ("prompts.toml", "support/fused.py", "evaluation/evaluating.py", "a new kind of file.txt"):
        (package / name).write_text("changed")
        hashes.append(provenance.hash_scoring_code.__wrapped__())
    assert len(set(hashes)) == 5


def test_a_tables_column_called_fold_is_not_taken_for_cross_validation(
    tiny_settings, image_directory, export_directory
):
    rows = [{"reference": "0.png", "text": "red", "targets": "1.png", "fold": 1}]
    study = Study(rows, gallery=image_directory, settings=tiny_settings)
    assert keep("folds", study.compare("slerp"), study).find("slerp") == {"system": "slerp"}
