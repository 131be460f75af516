import json
import shutil
from collections import Counter

import pytest

from stt_lib import configure, load_benchmark
from stt_lib.datasets.benchmarks import suite
from stt_lib.datasets.benchmarks.fetch import describe_mismatch
from stt_lib.datasets.benchmarks.manifests import find_manifest, published
from stt_lib.datasets.benchmarks.registry import BENCHMARKS, read_benchmark
from stt_lib.errors import DataError, NoDataError
from tests.conftest import SHARED
from tests.miniatures import write_json

DATA = SHARED / "data"


@pytest.fixture
def root(root):
    """The miniature data root, with Flickr8K as a copy of Flickr30K, and the thumbnails as one of GeneCIS."""
    for directory in ("genecis", "coco/val2017"):
        shutil.copytree(root / directory, root / "thumbnails" / directory)
    shutil.copytree(root / "flickr30k" / "flickr30k-images", root / "flickr8k" / "images")
    shutil.copy(root / "flickr30k" / "dataset_flickr30k.json", root / "flickr8k" / "dataset_flickr8k.json")
    return root


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "gallery", "counts"),
    [
        ("circo/val", "full", (220, 0)),
        ("circo/test", "full", (800, 0)),
        ("cirr/val", "full", (4181, 2297)),
        ("cirr/test1", "full", (4148, 2315)),
        ("fashioniq/dress", "full", (2017, 3817)),
        ("fashioniq/shirt", "full", (2038, 6346)),
        ("fashioniq/toptee", "full", (1961, 5373)),
        ("fashioniq/dress", "union", (2017, 2628)),
        ("fashioniq/shirt", "union", (2038, 3089)),
        ("fashioniq/toptee", "union", (1961, 2902)),
        ("coco-captions/val2017", "full", (25014, 5000)),
        ("flickr8k/test", "full", (5000, 1000)),
        ("changes", "full", (382, 3033)),
        ("egocvr/global", "full", (2295, 10666)),
        ("webvid-covr/test", "full", (2556, 2556)),
        ("weizmann", "full", (108, 36)),
    ],
)
def test_counts_on_the_real_annotations(name, gallery, counts):
    benchmark = read_benchmark(name, DATA, configure(fashioniq_gallery=gallery), labels_only=True)
    assert (len(benchmark.queries), len(benchmark.gallery)) == counts
    assert benchmark.labelled == (name not in ("circo/test", "cirr/test1"))
    manifest = find_manifest(name)
    assert manifest.counts[name].queries == counts[0]
    root = DATA / "thumbnails" if name == "changes" else DATA
    assert not any(
        describe_mismatch(source, root / source.path) for source in manifest.list_sources(name) if not source.unpack_to
    )


@pytest.mark.shared
def test_the_real_genecis_is_refused_or_labelled_reduced():
    with pytest.raises(DataError, match="--missing drop"):
        load_benchmark("genecis/object", data_root=DATA)
    benchmark = load_benchmark("genecis/object", data_root=DATA, missing="drop")
    assert Counter(query.task for query in benchmark.queries) == {"focus_object": 558, "change_object": 565}
    assert len({query.group for query in benchmark.queries}) == 82 and "reduced: 1,123 of 3,920" in benchmark.label


@pytest.mark.parametrize("name", sorted(BENCHMARKS.keys() - {"suite", "suite/small", *suite.TABLES}))
def test_every_benchmark_loads_from_its_layout(root, name):
    benchmark = load_benchmark(name, data_root=root)
    gallery = {item.id for item in benchmark.gallery}
    assert all({*query.targets, *(query.candidates or ()), *query.subset} <= gallery for query in benchmark.queries)
    assert len({query.id for query in benchmark.queries}) == len(benchmark.queries) > 0
    assert name.startswith("sample") or name == "egocvr/local" or "reduced" in benchmark.label


def test_protocols(root):
    def load_first_query(name, **settings):
        return load_benchmark(name, data_root=root, settings=configure(**settings)).queries[0]

    circo, cirr, dress = (
        load_first_query("circo/val"),
        load_first_query("cirr/val"),
        load_first_query("fashioniq/dress"),
    )
    assert (circo.text, circo.targets, circo.exclude) == ("has 0 dogs", ("10", "20"), ())
    assert load_first_query("circo/val", reference="remove").exclude == ("1",)
    assert cirr.exclude == (cirr.reference.id,) and len(cirr.subset) == 5 and cirr.reference.id not in cirr.subset
    assert (dress.text, dress.exclude) == ("is red and longer", ())
    assert load_first_query("fashioniq/dress", fashioniq_join="reversed").text == "longer and is red"
    assert all("dress" in name for name in load_first_query("fashioniq").candidates)
    assert (load_first_query("genecis/change_object").text, load_first_query("genecis/change_object").instruction) == (
        "car",
        "add car",
    )
    assert load_first_query("genecis/focus_attribute").reference.box == (9, 8, 20, 12)


@pytest.mark.shared
def test_irregularities_in_the_real_video_annotations():
    ego, webvid = (read_benchmark(name, DATA, configure()) for name in ("egocvr/global", "webvid-covr/test"))
    assert sum(query.reference.id in query.targets for query in ego.queries) == 17
    assert all(
        len(set(query.targets)) == len(query.targets) and not set(query.targets) & set(query.exclude)
        for query in ego.queries
    )
    assert not any("#C" in query.narration for query in ego.queries) and "gallery file" in ego.label
    gallery = {item.id for item in webvid.gallery}
    assert sum(query.exclude[0] in gallery for query in webvid.queries) == 117


def test_egocvr_follows_its_gallery_file(root):
    global_queries, local_queries = (
        load_benchmark(f"egocvr/{scope}", data_root=root).queries for scope in ("global", "local")
    )
    assert [query.exclude for query in global_queries] == [("u0_0_8",), (), ("u1_5_13",)]
    assert [query.candidates for query in local_queries] == [("u0_1_9", "u0_2_10"), ("u1_3_11", "u1_4_12", "u1_5_13")]
    assert (local_queries[0].targets, local_queries[0].narration) == (("u0_1_9",), "The person takes the sieve")
    assert "a repeated clip is ranked once" in load_benchmark("egocvr/local", data_root=root).label
    (root / "egocvr" / "egocvr_annotations_gallery.csv").unlink()
    assert [query.exclude for query in load_benchmark("egocvr/global", data_root=root).queries] == [
        query.exclude for query in global_queries
    ]
    with pytest.raises(NoDataError, match="gallery.csv"):
        load_benchmark("egocvr/local", data_root=root)


@pytest.mark.parametrize(
    ("name", "outside"), [("coco-captions/val2017", 6), ("coco-captions/karpathy", 4), ("flickr30k", 4)]
)
def test_every_caption_is_a_query_and_no_gallery_image_is_trained_on(root, name, outside):
    benchmark = load_benchmark(name, data_root=root)
    assert (len(benchmark.queries), len(benchmark.gallery), len(benchmark.outside)) == (13, 6, outside)
    assert (benchmark.queries[-1].text, benchmark.queries[-1].targets) == ("no cats", ("6",))
    smaller = load_benchmark(name, data_root=root, settings=configure(gallery_limit=2))
    assert {query.group for query in smaller.queries} == {item.id for item in smaller.gallery} and len(
        smaller.gallery
    ) == 2
    assert smaller.outside == benchmark.outside and "subset of 2 gallery pictures" in smaller.label
    benchmark.gallery[0].path.unlink()
    assert load_benchmark(name, data_root=root, missing="drop").outside[-1] == benchmark.descriptions["1"]


def test_a_target_listed_among_its_distractors_counts_once(root):
    path = root / "genecis" / "change_object.json"
    records = json.loads(path.read_text())
    records[0]["gallery"].append(records[0]["target"])
    write_json(path, records)
    assert load_benchmark("genecis/change_object", data_root=root).queries[0].candidates == ("10", "11", "12", "5", "9")


@pytest.mark.parametrize("content", ["{", "[]", '[{"condition": 1}]', '{"a": 1}', "null"])
def test_damaged_annotations_are_explained(root, content):
    (root / "genecis" / "focus_object.json").write_text(content)
    with pytest.raises(DataError, match="stt data fetch") as caught:
        load_benchmark("genecis/focus_object", data_root=root)
    assert not isinstance(caught.value, NoDataError)


def test_every_sample_query_needs_both_inputs():
    queries = load_benchmark("sample").queries
    for shared_input in (lambda query: query.text, lambda query: query.reference):
        for value in map(shared_input, queries):
            assert len({query.targets for query in queries if shared_input(query) == value}) > 1


def test_published_tables_keep_the_papers_inconsistencies():
    in_table_6, in_table_11 = (
        published(table).query("method == 'STT'").iloc[0]["cirr/test1:R@10"] for table in (6, 11)
    )
    assert (in_table_6, in_table_11) == (70.20, 68.22)
    assert all(f"Table {table}," in published(table).attrs["note"] and len(published(table)) for table in range(1, 15))
