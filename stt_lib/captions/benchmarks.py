"""Text-to-image benchmarks on COCO, Flickr and the sample: each caption is a query, and its image is the target."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stt_lib.datasets.benchmarks.annotations import read_json
from stt_lib.datasets.benchmarks.sample import CAVEATS, STYLES, SUBJECTS, get_sample_image
from stt_lib.errors import DataError
from stt_lib.settings import Settings
from stt_lib.types import Benchmark, Item, Query

METRICS = ("R@1", "R@5", "R@10", "mAP@50", "SAR@5", "SmAP@50")
_OTHER_SUBJECTS = ("a dog", "a bicycle", "a sailing boat", "a plate of pasta", "a violinist", "a lighthouse")


def load_coco_val2017(root: Path, settings: Settings) -> Benchmark:
    coco = root / "coco"
    captions = _read_coco_captions(coco / "annotations" / "captions_val2017.json")
    gallery = {Item(str(key), coco / "val2017" / f"{key:012d}.jpg"): texts for key, texts in captions.items()}
    train_path = coco / "annotations" / "captions_train2017.json"
    return _build_benchmark(gallery, _read_coco_captions(train_path).values() if train_path.exists() else ())


def load_coco_karpathy(root: Path, settings: Settings) -> Benchmark:
    def make_item(record: dict[str, Any]) -> Item:
        return Item(str(record["cocoid"]), root / "coco" / record["filepath"] / record["filename"])

    return _read_karpathy_split(root / "coco" / "annotations" / "dataset_coco.json", make_item)


def load_flickr(name: str, image_directory: str, root: Path, settings: Settings) -> Benchmark:
    def make_item(record: dict[str, Any]) -> Item:
        return Item(record["filename"].removesuffix(".jpg"), root / name / image_directory / record["filename"])

    return _read_karpathy_split(root / name / f"dataset_{name}.json", make_item)


def load_sample_captions(root: Path, settings: Settings) -> Benchmark:
    """Each subject has one style, since every image must be captioned. Templates replace human captions."""

    def make_captions(subject: str, style: str) -> list[str]:
        return [f"{subject} {STYLES[style][1]}", f"a picture, {STYLES[style][1]}, that shows {subject}"]

    gallery = {
        get_sample_image(name, style, settings.dry): make_captions(SUBJECTS[name][1], style)
        for name, style in zip(SUBJECTS, STYLES, strict=True)
    }
    training_captions = [make_captions(subject, style) for subject in _OTHER_SUBJECTS for style in STYLES]
    return replace(_build_benchmark(gallery, training_captions), caveats=CAVEATS)


def _build_benchmark(gallery: Mapping[Item, Sequence[str]], training_captions: Iterable[Sequence[str]]) -> Benchmark:
    """The captions of one image form a group."""
    descriptions = {item.id: _clean_captions(captions) for item, captions in gallery.items()}
    queries = []
    for item_id, captions in descriptions.items():
        if not captions:
            raise DataError(f"The image {item_id} has no caption.")
        for index, caption in enumerate(captions):
            queries.append(Query(id=f"{item_id}/{index}", text=caption, targets=(item_id,), group=item_id))
    return Benchmark(
        queries=tuple(queries),
        gallery=tuple(gallery),
        metrics=METRICS,
        descriptions=descriptions,
        outside=tuple(map(_clean_captions, training_captions)),
    )


def _read_coco_captions(path: Path) -> dict[int, list[str]]:
    captions = defaultdict(list)
    for record in read_json(path)["annotations"]:
        captions[record["image_id"]].append(record["caption"])
    return dict(sorted(captions.items()))


def _read_karpathy_split(path: Path, make_item: Callable[[dict[str, Any]], Item]) -> Benchmark:
    gallery, training_captions = {}, []
    for record in read_json(path)["images"]:
        captions = [sentence["raw"] for sentence in record["sentences"]]
        if record["split"] == "test":
            gallery[make_item(record)] = captions
        elif record["split"] in ("train", "restval"):
            training_captions.append(captions)
    return _build_benchmark(gallery, training_captions)


def _clean_captions(captions: Sequence[str]) -> tuple[str, ...]:
    return tuple(" ".join(caption.split()) for caption in captions if caption.strip())


BENCHMARKS = {
    "sample/captions": load_sample_captions,
    "coco-captions/val2017": load_coco_val2017,
    "coco-captions/karpathy": load_coco_karpathy,
    "flickr30k/test": partial(load_flickr, "flickr30k", "flickr30k-images"),
    "flickr8k/test": partial(load_flickr, "flickr8k", "images"),
}
