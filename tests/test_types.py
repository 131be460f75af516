import os
from dataclasses import replace
from pathlib import Path

import pytest

from stt_lib.errors import SttError
from stt_lib.types import Benchmark, Ids, Item, Query


def test_hand_built_queries_have_ids_and_groups_of_their_own_in_any_order():
    red, blue = Query(text="red"), Query(text="blue")
    assert red.id != blue.id and red.group != blue.group and Query(text="red").id == red.id
    ids = [query.id for query in Benchmark(queries=[red, blue, red], gallery=[]).queries]
    assert ids[:2] == [red.id, blue.id] and len(set(ids)) == 3
    with pytest.raises(SttError, match="Two queries have the id '7'"):
        Benchmark(queries=[replace(red, id=7), replace(blue, id="7")], gallery=[])


def test_ids_may_be_given_as_a_person_would_type_them():
    query = Query(text="x", targets="a.png", exclude=[Item(7, "7.png")], candidates={"a.png"}, extra={"kind": "k"})
    assert (query.targets, query.exclude, query.candidates) == (("a.png",), ("7",), ("a.png",))
    assert query in {query} and Item("a", "a.mp4").is_clip
    with pytest.raises(SttError, match="not an Item"):
        Query(text="x", reference="a.png")


@pytest.mark.parametrize("field", ["text", "instruction", "narration"])
def test_a_lone_surrogate_in_a_text_is_named(field):
    with pytest.raises(SttError, match=r"\\ud83d.*not a character"):
        Query(**{"text": "x", field: "half an emoji \ud83d"})


def test_a_latin_1_name_has_an_id_that_can_be_written_and_keeps_its_path():
    names = [os.fsdecode(name) for name in (b"caf\xe9.jpg", b"caf\xe8.jpg")]
    first, second = (Item(name, Path(name)) for name in names)
    assert first.id.encode() != second.id.encode() and first.path.name == names[0]
    assert Query(text="x", targets=(names[0],)).targets == (first.id,)


@pytest.mark.parametrize("field", ["targets", "exclude", "candidates", "subset"])
def test_a_tuple_of_items_is_read_as_a_list_of_them_is(field):
    assert getattr(Query(text="x", **{field: (Item("a.png", "a.png"), "b.png")}), field) == ("a.png", "b.png")


@pytest.mark.parametrize("empty", [[], (), set()])
def test_an_empty_list_of_candidates_is_refused(empty):
    with pytest.raises(SttError, match="no candidates"):
        Query(text="x", candidates=empty)


def test_a_group_yields_its_benchmarks_each_with_its_own_gallery_and_headline():
    gallery, candidates = [Item(name, name) for name in "abcd"], Ids("ab")
    queries = [Query(text=text, task="near", candidates=candidates) for text in "xy"]
    queries.insert(1, Query(text="z", task="far", candidates=["d", "b"]))
    group = Benchmark(queries=queries, gallery=gallery, kinds={"near": "R@1", "far": "mAP@5"}, metrics=("All@", "R@1"))
    parts = [(p.name, [q.text for q in p.queries], [item.id for item in p.gallery], p.metrics) for p in group.parts]
    assert parts == [("near", ["x", "y"], ["a", "b"], ("R@1",)), ("far", ["z"], ["b", "d"], ("mAP@5", "R@1"))]
    near = group.parts[0]
    assert near.parts == (near,) and all(query.candidates is candidates for query in near.queries)
