"""Caption files that hold a hash in place of annotations that may not be republished."""

import pytest

from stt_lib.datasets.benchmarks.manifests import is_republishable
from stt_lib.datasets.caption_files import (
    CaptionKey,
    CaptionRow,
    dump_captions,
    find_caption_row,
    read_captions,
    redact_captions,
)
from stt_lib.types import Benchmark, Item, Query

QUERIES = [
    Query(text="has a higher heel", reference=Item("Shoes/boot.jpg", "boot.jpg"), task="shoes"),
    Query(text="kite", instruction="add kite", reference=Item("coco/7.jpg", "7.jpg"), task="objects"),
    Query(text="as a sketch", reference=Item("styles/dog.jpg", "dog.jpg"), task="styles"),
]
ROWS = [
    CaptionRow(reference=query.reference.id, instruction=query.instruction, captions=["A {photo}.", query.instruction])
    for query in QUERIES
]


def write_redacted(path, rows):
    path.write_text(dump_captions(redact_captions(rows, Benchmark(name="suite/small", queries=QUERIES, gallery=()))))
    return path


def test_redacted_rows_hide_their_query_and_replay_unchanged(tmp_path):
    path = write_redacted(tmp_path / "captions.jsonl", ROWS)
    assert not [text for text in ("heel", "boot.jpg", "kite", "7.jpg") if text in path.read_text()]
    assert path.read_text().endswith(dump_captions(ROWS[2:]))
    stored = read_captions(path)
    assert [find_caption_row(stored, row.key) for row in ROWS] == ROWS
    assert find_caption_row(stored, CaptionKey("target", "Shoes/boot.jpg", "has a lower heel")) is None
    assert find_caption_row(stored, ROWS[0].key._replace(prompt="reference")) is None


def test_a_row_with_the_same_narration_precedes_a_row_with_none(tmp_path):
    narrated = ROWS[0].model_copy(update={"narration": "a boot turns", "captions": ["A boot."]})
    stored = read_captions(write_redacted(tmp_path / "captions.jsonl", [ROWS[0], narrated]))
    assert find_caption_row(stored, narrated.key) == narrated
    assert find_caption_row(stored, narrated.key._replace(narration="another")) == ROWS[0]


def test_the_hash_is_the_sha256_of_the_query_as_a_json_list():
    # printf '["Shoes/boot.jpg", "has a higher heel", ""]' | sha256sum
    key = CaptionKey("target", "sha256:4c8cea4399b5a70ee9bd2a76bb4311d39cdf0c5a0fec15b31c787cae5cde9b11")
    assert find_caption_row({key: ROWS[0]}, ROWS[0].key) == ROWS[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("shoes/test", False), ("genecis/object", False), ("suite", False), ("mteb:cirr", False), ("changes", True)],
)
def test_only_this_projects_annotations_are_republishable(name, expected):
    assert is_republishable(name) is expected
