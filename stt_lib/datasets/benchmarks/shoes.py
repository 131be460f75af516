"""Shoes: product photos, and what people wrote about how one pair differs from another."""

from pathlib import Path

from stt_lib.datasets.benchmarks.annotations import read_json
from stt_lib.errors import NoDataError
from stt_lib.settings import Settings
from stt_lib.types import Benchmark, Item, Query

IMAGE_LISTS = {"test": "eval_im_names.txt", "train": "train_im_names.txt"}
METRICS = ("R@10", "R@1", "R@50")


def load_shoes(split: str, root: Path, settings: Settings) -> Benchmark:
    """One file holds the records of both splits. A split's queries are those whose images it lists."""
    directory = root / "Shoes"
    records = read_json(directory / "relative_captions_shoes.json")
    try:
        names = (directory / IMAGE_LISTS[split]).read_text(encoding="utf-8-sig").split()
    except OSError as error:
        raise NoDataError(f"Cannot read {directory / IMAGE_LISTS[split]}: {error.strerror}.") from None
    paths = {path.name: path for path in directory.glob("womens_*/*/*.jpg")}
    gallery = {name: Item(name, paths.get(name, directory / name)) for name in names}
    queries = tuple(
        Query(
            id=str(index),
            reference=gallery[record["ReferenceImageName"]],
            text=record["RelativeCaption"].strip(),
            targets=(record["ImageName"],),
            exclude=(record["ReferenceImageName"],),  # even where it is the target, which then counts as a miss
        )
        for index, record in enumerate(records)
        if record["ReferenceImageName"] in gallery and record["ImageName"] in gallery
    )
    return Benchmark(queries=queries, gallery=tuple(gallery.values()), metrics=METRICS)
