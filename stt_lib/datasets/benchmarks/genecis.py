"""GeneCIS: a bare word to focus on or change to, and a few candidates for each query."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stt_lib.datasets.benchmarks.annotations import read_json
from stt_lib.settings import Settings
from stt_lib.types import Benchmark, Item, Query

INSTRUCTIONS = {
    "focus_attribute": "focus on the {}",
    "change_attribute": "make it {}",
    "focus_object": "focus on the {}",
    "change_object": "add {}",
}
OBJECT_TASKS = ("focus_object", "change_object")


def load_genecis(tasks: Sequence[str], root: Path, settings: Settings) -> Benchmark:
    genome_paths = _find_visual_genome_images(root) if any(task.endswith("attribute") for task in tasks) else {}
    gallery: dict[str, Item] = {}

    def make_item(record: dict[str, Any]) -> Item:
        if "val_image_id" in record:
            image_id = int(record["val_image_id"])
            return Item(str(image_id), root / "coco" / "val2017" / f"{image_id:012d}.jpg")
        name, (x, y, width, height) = f"{record['image_id']}.jpg", record["instance_bbox"]
        path = genome_paths.get(name, root / "visual_genome" / "VG_100K" / name)
        return Item(f"{record['image_id']}:{x},{y},{width},{height}", path, (x, y, width, height))

    queries = []
    for task in tasks:
        for index, record in enumerate(read_json(root / "genecis" / f"{task}.json")):
            target = make_item(record["target"])
            # One record lists its target in its gallery too.
            candidates = {item.id: item for item in [target, *map(make_item, record["gallery"])]}
            gallery |= candidates
            queries.append(
                Query(
                    id=f"{task}/{index}",
                    reference=make_item(record["reference"]),
                    text=record["condition"],
                    instruction=INSTRUCTIONS[task].format(record["condition"]),
                    targets=(target.id,),
                    candidates=tuple(sorted(candidates)),  # the file's order would reveal the target
                    task=task,
                )
            )
    items = tuple(gallery[name] for name in sorted(gallery))
    return Benchmark(queries=tuple(queries), gallery=items, metrics=("R@1", "R@2", "R@3"))


def load_thumbnails(root: Path, settings: Settings) -> Benchmark:
    """The object tasks on resized images. `thumbnails/` has the layout of a data root."""
    return load_genecis(OBJECT_TASKS, root / "thumbnails", settings)


def _find_visual_genome_images(root: Path) -> dict[str, Path]:
    """Return the path of each file name. Users keep its two archives apart, or merge them under various names."""
    parents = [path for path in root.glob("*") if re.fullmatch(r"visual.?genome|vg(_.*)?", path.name, re.IGNORECASE)]
    return {path.name: path for parent in parents for pattern in ("*.jpg", "*/*.jpg") for path in parent.glob(pattern)}
