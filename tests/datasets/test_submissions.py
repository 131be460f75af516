"""`stt score` on a test split reports what the server would reject."""

import json

import pytest

from tests import miniatures

NAMES = [f"test1-{i}-0-img0" for i in range(54)]
LISTS = {str(100 + i): [name for name in NAMES if name != NAMES[i]][:50] for i in (0, 6, 12, 18)}
CIRR = {"version": "rc2", "metric": "recall"} | LISTS
CIRCO = {str(query): list(range(1, 51)) for query in range(4)}
SHORT_LISTS = {query: ids[:10] for query, ids in LISTS.items()}


def dump_with_duplicate_key(content, key):
    return f"{json.dumps(content)[:-1]}, {json.dumps({key: content[key]})[1:]}"


@pytest.mark.parametrize(
    ("name", "content", "rules"),
    [
        ("cirr/test1", CIRR, []),
        ("circo/test", CIRCO, []),
        ("cirr/test1", CIRR | SHORT_LISTS, ["4 queries list fewer than 50"]),
        ("cirr/test1", CIRR | {"100": NAMES[1:]}, ["more than 50"]),
        ("cirr/test1", LISTS, ['no "version"', 'no "metric"']),
        ("cirr/test1", json.dumps(CIRR) + " " * 5_000_000, ["5 MB"]),
        ("cirr/test1", dump_with_duplicate_key(CIRR, "106"), ["keys twice: 106"]),
        ("cirr/test1", CIRR | {"metric": "recall_subset"}, ["do not rank", "more than 3"]),
        ("circo/test", CIRCO | {"version": "rc2"}, ["list of ids", "no queries version"]),
        ("circo/test", CIRCO | {"1": list(map(str, CIRCO["1"]))}, ["whole numbers"]),
        (
            "circo/test",
            dump_with_duplicate_key(CIRCO | {"2": [1] * 10}, "0"),
            ["keys twice", "an id twice", "fewer than 50"],
        ),
        (
            "cirr/test1",
            dump_with_duplicate_key(SHORT_LISTS | {"version": 2, "100": None, "7": []}, "7") + "\n" * 5_000_000,
            ["keys twice", "5 MB", "version 2", 'no "metric"', "list of ids", "no queries 7", "3 queries list fewer"],
        ),
    ],
    ids=lambda value: value if value in ("cirr/test1", "circo/test") else "",
)
def test_each_violated_rule_is_named(stt, tmp_path, name, content, rules):
    (miniatures.create_cirr if "cirr" in name else miniatures.create_circo)(tmp_path)
    (tmp_path / "p.json").write_text(content if isinstance(content, str) else json.dumps(content))
    result = stt("score", name, tmp_path / "p.json", "--data-root", tmp_path)
    output = result.out + result.err
    assert ("is valid" in output) == (not rules) and all(rule in output for rule in rules)
    assert not rules or (result.code == 1 and len(output.splitlines()) == 1 + len(rules))


def test_deeply_nested_predictions_are_refused(stt, tmp_path):
    miniatures.create_circo(tmp_path)
    (tmp_path / "p.json").write_text("[" * 100_000)
    assert "not valid JSON" in stt("score", "circo/test", tmp_path / "p.json", "--data-root", tmp_path).err
