"""CIRR: everyday scenes, ranked in the whole split and within a set of six similar images."""

from pathlib import Path

from stt_lib.datasets.benchmarks.annotations import read_json
from stt_lib.settings import Settings
from stt_lib.types import Benchmark, Item, Query

METRICS = ("R@1", "R@5", "R@10", "R@50", "Rsubset@1", "Rsubset@2", "Rsubset@3")


def load_cirr(split: str, root: Path, settings: Settings) -> Benchmark:
    directory = root / "CIRR"
    raw_directory = directory / "cirr" / "img_raw"
    gallery = {
        name: Item(name, raw_directory / path if (raw_directory / path).exists() else directory / path)
        for name, path in read_json(directory / "cirr" / "image_splits" / f"split.rc2.{split}.json").items()
    }
    queries = tuple(
        Query(
            id=str(record["pairid"]),
            reference=gallery[record["reference"]],
            text=record["caption"].strip() or "the same",  # test1 has a blank caption, which must be ranked too
            targets=(record["target_hard"],) if split == "val" else (),
            exclude=(record["reference"],),
            subset=tuple(name for name in record["img_set"]["members"] if name != record["reference"]),
        )
        for record in read_json(directory / "cirr" / "captions" / f"cap.rc2.{split}.json")
    )
    return Benchmark(queries=queries, gallery=tuple(gallery.values()), metrics=METRICS, defaults={"slerp": 0.9})
