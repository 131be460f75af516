"""FashionIQ's validation split: three categories of garment, each with its own gallery."""

from collections.abc import Sequence
from pathlib import Path

from stt_lib.datasets.benchmarks.annotations import read_json
from stt_lib.settings import Settings
from stt_lib.types import Benchmark, Ids, Item, Query

CATEGORIES = ("dress", "shirt", "toptee")


def load_fashioniq(categories: Sequence[str], root: Path, settings: Settings) -> Benchmark:
    directory = root / "FashionIQ"
    gallery: dict[str, Item] = {}
    queries = []

    def make_item(asin: str) -> Item:
        png = directory / "images" / f"{asin}.png"
        return Item(asin, png if png.exists() else png.with_suffix(".jpg"))

    for category in categories:
        records = read_json(directory / "captions" / f"cap.{category}.val.json")
        if settings.fashioniq_gallery == "full":
            candidates = Ids(dict.fromkeys(read_json(directory / "image_splits" / f"split.{category}.val.json")))
        else:
            candidates = Ids(sorted({record[role] for record in records for role in ("candidate", "target")}))
        gallery |= {asin: make_item(asin) for asin in candidates}
        queries += [
            Query(
                id=f"{category}/{index}",
                reference=make_item(record["candidate"]),
                text=join_captions(record["captions"], settings.fashioniq_join),
                targets=(record["target"],),
                candidates=candidates if len(categories) > 1 else None,
                task=category,
            )
            for index, record in enumerate(records)
        ]
    caveats = ("gallery of references and targets only",) if settings.fashioniq_gallery == "union" else ()
    return Benchmark(queries=tuple(queries), gallery=tuple(gallery.values()), metrics=("R@10", "R@50"), caveats=caveats)


def join_captions(captions: Sequence[str], style: str) -> str:
    """Join a record's two captions, of which one may be empty, into one modification text.

    >>> join_captions(["is red. ", "has sleeves?"], "and"), join_captions(["is red", ""], "and")
    ('is red and has sleeves', 'is red')
    """
    parts = [part for caption in captions if (part := caption.strip(".?, "))]
    return (", " if style == "comma" else " and ").join(parts[::-1] if style == "reversed" else parts)
