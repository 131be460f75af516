"""Benchmarks in MTEB's and M-BEIR's layouts, on generated files."""

import io
import json
import shutil

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from stt_lib import SttError, Study, configure, evaluate, load_benchmark, load_run, score
from stt_lib.datasets.benchmarks.sample import get_sample_image
from tests.miniatures import write_image

CORPUS_IDS = ["8:1", "../../escape", "A", "a", "007", "~x/y"]
QRELS = [("8:1", "A", 1), ("8:1", "a", 0), ("q2", "007", 1), ("q2", "~x/y", 1), ("q3", "a", 0)]


def encode_image(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def write_parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def write_qrels(path, rows):
    write_parquet(path, **dict(zip(("query-id", "corpus-id", "score"), zip(*rows, strict=True), strict=True)))


@pytest.fixture
def mteb(tmp_path):
    """Two corpus shards. The reference of the first two queries is the corpus's first image."""
    directory = tmp_path / "cirr"
    for shard, seeds in enumerate((range(4), range(4, 6))):
        columns = {"id": [CORPUS_IDS[seed] for seed in seeds], "image": list(map(encode_image, seeds))}
        write_parquet(directory / f"corpus/corpus-0000{shard}-of-00002.parquet", **columns)
    queries = {"id": ["8:1", "q2", "q3", "q4"], "text": ["red", "far", "big", "old"]}
    write_parquet(directory / "query/test-00000.parquet", **queries, image=list(map(encode_image, (0, 0, 7, 8))))
    write_qrels(directory / "qrels/test-00000.parquet", QRELS)
    return directory


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_mteb_keeps_its_ids_and_images_and_is_only_read(mteb, tmp_path, cache):
    before = list_files(mteb)
    benchmark = load_benchmark(mteb)
    assert [item.id for item in benchmark.gallery] == CORPUS_IDS
    assert [item.path.read_bytes() for item in benchmark.gallery] == [encode_image(seed)["bytes"] for seed in range(6)]
    assert [(query.id, query.text, query.targets, query.group) for query in benchmark.queries] == [
        ("8:1", "red", ("A",), "query/8:1"),
        ("q2", "far", ("007", "~x/y"), "query/8:1"),
    ]
    assert benchmark.label == "mteb:cirr (1 with no target left out; the reference stays in the gallery)"
    assert list_files(mteb) == before and all(item.path.resolve().is_relative_to(cache) for item in benchmark.gallery)
    extracted = list_files(cache / "mteb-v1")
    assert load_benchmark(str(mteb)) == benchmark and list_files(cache / "mteb-v1") == extracted


def test_a_changed_shard_or_a_deleted_image_is_extracted_again(mteb):
    load_benchmark(mteb).gallery[0].path.unlink()
    images = [encode_image(20), encode_image(21)]
    write_parquet(mteb / "corpus/corpus-00001-of-00002.parquet", id=CORPUS_IDS[4:], image=images)
    gallery = load_benchmark(mteb).gallery
    assert gallery[0].path.exists() and gallery[5].path.read_bytes() == images[1]["bytes"]


def test_a_copy_of_the_reference_is_ranked_and_labelled_or_else_removed(mteb, settings, caplog):
    run = evaluate(mteb, "image", settings)
    assert run.rankings[0].ids[0] == "8:1" and "reference stays" in run.benchmark.label
    assert "reference=remove" in caplog.text
    run = evaluate(mteb, "image", settings, reference="remove")
    assert sorted(run.rankings[0].ids) == sorted(CORPUS_IDS[1:]) and "reference stays" not in run.benchmark.label


def test_a_reencoded_copy_of_the_reference_counts_too(mteb):
    path = get_sample_image("cat", "colour").path
    Image.open(path).save(jpeg := io.BytesIO(), "JPEG")
    write_parquet(mteb / "corpus/corpus-00002.parquet", id=["cat"], image=[path.read_bytes()])
    write_parquet(mteb / "query/test-00000.parquet", id=["q"], text=["red"], image=[jpeg.getvalue()])
    write_qrels(mteb / "qrels/test-00000.parquet", [("q", "A", 1)])
    assert "reference stays" in load_benchmark(mteb).label
    assert "cat" in load_benchmark(mteb, settings=configure(reference="remove")).queries[0].exclude


def test_the_command_line_a_study_and_scoring_accept_a_directory(mteb, stt, tiny_settings, tmp_path):
    result = stt(
        "evaluate", mteb, "--method", "slerp", "--out", tmp_path / "run", "--set", f"encoder={tiny_settings['encoder']}"
    )
    assert result.code == 0 and not list((tmp_path / "run").glob("submission*"))
    assert score(mteb, tmp_path / "run") == pytest.approx(load_run(tmp_path / "run").metrics)
    assert Study(str(mteb), settings=tiny_settings).benchmark.label in result.out


def test_a_dry_run_writes_nothing_to_the_cache(mteb, cache):
    assert len(load_benchmark(mteb, settings=configure(dry=True)).gallery) == 6 and not cache.exists()


def test_the_other_forms_of_mteb(mteb):
    shutil.rmtree(mteb / "query"), shutil.rmtree(mteb / "qrels")
    write_parquet(mteb / "queries/test-00000.parquet", _id=[1, 2], text=["red", "far"], image=[None, encode_image(9)])
    write_qrels(mteb / "data/test-00000.parquet", [(1, "A", 2), (2, "a", 1)])
    write_qrels(mteb / "data/val-00000.parquet", [(1, "007", 1)])
    write_parquet(mteb / "top_ranked/test-00000.parquet", **{"query-id": [1], "corpus-ids": [["A", "007"]]})
    benchmark = load_benchmark(mteb)
    assert [(query.id, bool(query.reference), query.targets, query.candidates) for query in benchmark.queries] == [
        ("1", False, ("A",), ("007", "A")),
        ("2", True, ("a",), None),
    ]
    assert benchmark.caveats == ("graded relevance read as binary",)
    assert [query.targets for query in load_benchmark(f"{mteb}:val").queries] == [("007",)]
    with pytest.raises(SttError, match="no split 'dev'"):
        load_benchmark(f"{mteb}:dev")


@pytest.mark.parametrize(
    ("file_name", "columns", "message"),
    [
        ("qrels/test-1", {"query-id": ["q9"], "corpus-id": ["a"], "score": [1]}, "does not have: q9"),
        ("qrels/test-1", {"query-id": ["q4"], "corpus-id": ["b"], "score": [1]}, "b .a target that the gallery"),
        ("qrels/test-1", {"query-id": ["q4"], "corpus-id": ["a"]}, "no column 'score'"),
        ("corpus/corpus-2", {"id": ["a"], "image": [encode_image(9)]}, "lists a twice"),
        ("corpus/corpus-2", {"id": ["b"], "text": ["prose"]}, "no column 'image'"),
        ("corpus/corpus-2", {"id": ["b"], "image": [{"bytes": b"junk", "path": "b.jpg"}]}, r"1 of its 8 images: b \("),
        ("query/test-1", {"id": ["q5"], "text": ["x"], "image": [{"bytes": None, "path": "b.jpg"}]}, "its bytes"),
        ("query/test-1", {"id": ["q2"], "text": ["x"]}, "Two queries have the id 'q2'"),
        ("corpus/corpus-2", None, "is damaged"),
    ],
)
def test_invalid_mteb_files_are_refused(mteb, file_name, columns, message):
    path = mteb / f"{file_name}.parquet"
    write_parquet(path, **columns) if columns else path.write_text("a Git LFS pointer")
    with pytest.raises(SttError, match=message):
        load_benchmark(mteb)


def test_an_unsupported_file_is_refused_by_its_format(mteb, tmp_path):
    (tmp_path / "queries.xls").write_bytes(b"")
    for name, message in [
        (tmp_path / "queries.xls", r"unsupported format \(\.xls\)"),
        (mteb / "qrels/test-00000.parquet", r"unsupported format \(\.parquet\)"),
        ("absent/queries.ods", "no file or directory"),
        (mteb / "query", "no parquet files of corpus"),
        ("circo/vall", "Unknown benchmark"),
        (load_benchmark(mteb).name, "Unknown benchmark"),  # `stt compare` looks it up, and must download nothing
    ]:
        with pytest.raises(SttError, match=message):
            load_benchmark(str(name))


def write_json_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_mbeir_task(directory, task, image_path="mbeir_images/0.jpg"):
    pool = [{"did": f"8:{index + 1}", "txt": None, "img_path": f"mbeir_images/{index}.jpg"} for index in range(4)]
    for record in pool:
        write_image(directory / record["img_path"])
    write_json_lines(directory / f"cand_pool/local/mbeir_{task}_cand_pool.jsonl", pool)
    for split, target in (("test", "8:2"), ("val", "8:4")):
        query = {"qid": "8:3", "query_txt": "Red.", "query_img_path": image_path, "pos_cand_list": [target]}
        write_json_lines(directory / f"query/{split}/mbeir_{task}_{split}.jsonl", [query])
    (directory / "qrels/test").mkdir(parents=True, exist_ok=True)
    (directory / f"qrels/test/mbeir_{task}_test_qrels.txt").write_text("8:3 0 8:2 1 7\n8:3 0 8:3 0 7\n")


def test_mbeir(tmp_path):
    write_mbeir_task(tmp_path, "cirr_task7")
    benchmark = load_benchmark(tmp_path)
    [query] = benchmark.queries
    assert (query.id, query.reference.id, query.text, query.targets) == ("8:3", "8:1", "Red.", ("8:2",))
    assert benchmark.label == "m-beir:cirr_task7_test (the reference stays in the gallery)"
    assert load_benchmark(tmp_path, settings=configure(reference="remove")).queries[0].exclude == ("8:1",)
    for name in (f"{tmp_path}:cirr_task7_val", tmp_path / "query/val/mbeir_cirr_task7_val.jsonl"):
        assert load_benchmark(name).queries[0].targets == ("8:4",)
    write_mbeir_task(tmp_path, "fashioniq_task7", image_path="../outside.jpg")
    with pytest.raises(SttError, match=":TASK, one of cirr_task7_test, fashioniq_task7_test"):
        load_benchmark(tmp_path)
    assert load_benchmark(f"{tmp_path}:cirr") == benchmark
    with pytest.raises(SttError, match="inside the data set"):
        load_benchmark(f"{tmp_path}:fashioniq")


def test_a_name_on_the_hub_is_downloaded(mteb, tmp_path, monkeypatch):
    write_mbeir_task(tmp_path / "M-BEIR", "cirr_task7")

    def download_snapshot(name, repo_type, allow_patterns, local_files_only):
        source, snapshot = tmp_path / name.removeprefix("someone/"), tmp_path / "snapshots" / name
        assert repo_type == "dataset"
        if not source.is_dir():
            raise OSError("404 Client Error")
        files = [path.relative_to(source).as_posix() for path in source.rglob("*.*")]
        for file in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            (snapshot / file).symlink_to(source / file)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    assert load_benchmark("someone/cirr") == load_benchmark(mteb)
    assert load_benchmark("someone/M-BEIR:cirr", data_root=tmp_path / "M-BEIR") == load_benchmark(tmp_path / "M-BEIR")
    with pytest.raises(SttError, match="cannot be downloaded from Hugging Face: 404"):
        load_benchmark("someone/absent")
