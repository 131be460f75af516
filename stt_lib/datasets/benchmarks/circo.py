"""CIRCO: open-domain modifications with several targets, in a gallery of 123,403 COCO images."""

from pathlib import Path
from typing import Any

from stt_lib.datasets.benchmarks.annotations import read_json
from stt_lib.settings import Settings
from stt_lib.types import Benchmark, Item, Query

DEPTHS = (5, 10, 25, 50)
ASPECTS = """cardinality addition negation direct_addressing compare_change comparative_statement
statement_with_conjunction spatial_relations_background viewpoint""".split()
METRICS = (*(f"{metric}@{k}" for metric in ("mAP", "R") for k in DEPTHS), *(f"mAP@10/{aspect}" for aspect in ASPECTS))


def load_circo(split: str, root: Path, settings: Settings, labels_only: bool = False) -> Benchmark:
    """The list of the gallery comes with its images, so `labels_only` omits the gallery."""
    coco = root / "CIRCO" / "COCO2017_unlabeled"

    def make_item(image_id: int) -> Item:
        return Item(str(image_id), coco / "unlabeled2017" / f"{image_id:012d}.jpg")

    def list_targets(record: dict[str, Any]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(str, [record["target_img_id"], *record["gt_img_ids"]])))

    queries = tuple(
        Query(
            id=str(record["id"]),
            reference=make_item(record["reference_img_id"]),
            text=record["relative_caption"],
            targets=list_targets(record) if split == "val" else (),
            tags=tuple(record.get("semantic_aspects", ())),
        )
        for record in read_json(root / "CIRCO" / "annotations" / f"{split}.json")
    )
    images = [] if labels_only else read_json(coco / "annotations" / "image_info_unlabeled2017.json")["images"]
    gallery = tuple(make_item(image["id"]) for image in images)
    return Benchmark(queries=queries, gallery=gallery, metrics=METRICS, main_target_only=True)
