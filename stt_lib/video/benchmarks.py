"""The video benchmarks: EgoCVR, WebVid-CoVR, and queries of our own on the Weizmann clips."""

import ast
import re
from functools import partial
from itertools import permutations
from pathlib import Path

from stt_lib.datasets.benchmarks.annotations import read_csv
from stt_lib.errors import DataError
from stt_lib.settings import Settings
from stt_lib.types import Benchmark, Item, Query
from stt_lib.video.sample_clips import load_sample_clips

EGOCVR_METRICS = {"global": ("R@1", "R@5", "R@10"), "local": ("R@1", "R@2", "R@3")}
_COLUMNS = ("video_clip_id", "target_clip_ids", "video_clip_narration", "instruction")
_ACTIONS = {
    "bend": "bending down",
    "jack": "doing jumping jacks",
    "wave1": "waving one hand",
    "wave2": "waving both hands",
}


def load_egocvr(scope: str, root: Path, settings: Settings) -> Benchmark:
    """Modifications of the action in first-person clips, ranked among all clips or among those of the same video.

    The gallery file lists each query's candidates, as row numbers of the clip table.
    Without it, the global test ranks every clip but the reference, and is labelled so. The local one needs it.
    """
    directory = root / "egocvr"
    table = read_csv(directory / "egocvr_data.csv", ("clip_name", "video_uid"))
    video_ids = {row["clip_name"]: row["video_uid"] for row in table}
    clips = {name: Item(name, directory / "clips" / video / f"{name}.mp4") for name, video in video_ids.items()}
    gallery_file, query_file = directory / "egocvr_annotations_gallery.csv", directory / "egocvr_annotations.csv"
    is_official, column = scope == "local" or gallery_file.exists(), f"{scope}_idx"
    records = read_csv(gallery_file, (*_COLUMNS, column)) if is_official else read_csv(query_file, _COLUMNS)
    queries = []
    for index, record in enumerate(records):
        reference, targets = clips[record["video_clip_id"]], ast.literal_eval(record["target_clip_ids"])
        listed = {table[int(row)]["clip_name"] for row in re.findall(r"\d+", record[column])} if is_official else None
        if listed is not None and len(listed) < 2:
            continue
        # A global list is nearly the whole gallery, so it is stored as its complement.
        excluded = {reference.id} - set(targets) if listed is None else clips.keys() - listed
        queries.append(
            Query(
                id=str(index),
                reference=reference,
                text=record["instruction"],
                narration=strip_narration_tags(record["video_clip_narration"]),
                targets=tuple(dict.fromkeys(targets)),
                exclude=tuple(sorted(excluded)) if scope == "global" else (),
                candidates=tuple(sorted(listed)) if listed and scope == "local" else None,
            )
        )
    ranked_targets = (
        set(query.targets).intersection(query.candidates or query.targets) - set(query.exclude) for query in queries
    )
    if sum(not targets for targets in ranked_targets) > len(queries) / 50:
        raise DataError(f"The rows in {gallery_file.name} are not those of egocvr_data.csv: they miss the targets.")
    caveats = [] if is_official else ["without the official gallery file"]
    if len(clips) < len(table):  # the authors' code ranks rows, so a repeated distractor counts again
        caveats.append("a repeated clip is ranked once, unlike in the authors' code")
    gallery, metrics = tuple(clips.values()), EGOCVR_METRICS[scope]
    return Benchmark(name="egocvr", queries=tuple(queries), gallery=gallery, metrics=metrics, caveats=tuple(caveats))


def strip_narration_tags(narration: str) -> str:
    """Remove Ego4D's tags, and spell out C, its name for the camera's wearer.

    >>> list(map(strip_narration_tags, ["#C C takes the sieve", "# c c walks #unsure", "#O A man waves at C."]))
    ['The person takes the sieve', 'The person walks', 'A man waves at the person.']
    """
    text = " ".join(re.sub(r"#\s?(?:[cox]|unsure|summary)\b", " ", narration, flags=re.IGNORECASE).split())
    return re.sub(r"\bC\b", "the person", re.sub(r"^(?:[cC] )?[cC]\b", "The person", text))


def load_webvid(root: Path, settings: Settings) -> Benchmark:
    """Stock videos, ranked among all targets. The columns `txt2` and `scores` describe these, and are never read."""
    directory = root / "webvid-covr"
    records = read_csv(directory / "webvid8m-covr_test.csv", ("txt1", "pth1", "pth2", "edit"))

    def make_item(name: str) -> Item:
        return Item(name, directory / "videos" / f"{name}.mp4")

    queries = tuple(
        Query(
            id=str(index),
            reference=make_item(record["pth1"]),
            text=record["edit"],
            narration=record["txt1"],
            targets=(record["pth2"],),
            exclude=(record["pth1"],),
        )
        for index, record in enumerate(records)
    )
    gallery = tuple(map(make_item, sorted({record["pth2"] for record in records})))
    return Benchmark(name="webvid-covr", queries=queries, gallery=gallery, metrics=("R@1", "R@5", "R@10", "R@50"))


def load_weizmann(root: Path, settings: Settings) -> Benchmark:
    """The same person, doing each other action. A person's clips look alike, so their queries are one group."""
    directory = root / "clips" / "weizmann"
    rows = read_csv(directory / "labels.csv", ("file", "person", "action"))
    clips = {row["file"]: Item(Path(row["file"]).stem, directory / row["file"]) for row in rows}
    queries = tuple(
        Query(
            id=f"{clips[reference['file']].id}/{target['action']}",
            reference=clips[reference["file"]],
            text=f"the same person, {_ACTIONS[target['action']]}",
            targets=(clips[target["file"]].id,),
            exclude=(clips[reference["file"]].id,),
            group=reference["person"],
        )
        for reference, target in permutations(rows, 2)
        if reference["person"] == target["person"] and reference["action"] != target["action"]
    )
    gallery, metrics = tuple(clips.values()), ("R@1", "R@2", "R@5", "R@10")
    caveats = ("our own queries; person ids and action names are model-labelled",)
    return Benchmark(name="weizmann", queries=queries, gallery=gallery, metrics=metrics, caveats=caveats)


BENCHMARKS = {
    "sample/clips": load_sample_clips,
    **{f"egocvr/{scope}": partial(load_egocvr, scope) for scope in EGOCVR_METRICS},
    "webvid-covr/test": load_webvid,
    "weizmann": load_weizmann,
}
