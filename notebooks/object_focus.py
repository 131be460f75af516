"""The object that a modification text names: how much of a heat map falls on it, and how large it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from stt_lib import Benchmark, Item, Query, Study
from stt_lib.report import ask_sample, compute_heat_maps, data_folder, make_shuffle_key, normalize_heat_map, shipped

HEAT_METRIC = "heat on object (%)"
SIZE_BINS, SIZE_LABELS = [0, 0.03, 0.15, 1], ["under 3%", "3% to 15%", "over 15%"]

type Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of an image's width and height."""

# The sample's subject, an object in it, and the object's model-labelled box.
SAMPLE_OBJECTS = (
    ("astronaut", "flag", (0.0, 0.0, 0.18, 0.6)),
    ("astronaut", "helmet", (0.54, 0.67, 1.0, 1.0)),
    ("astronaut", "space shuttle", (0.69, 0.0, 0.91, 0.56)),
    ("cat", "eyes", (0.3, 0.28, 0.77, 0.55)),
    ("cat", "nose", (0.51, 0.74, 0.66, 0.9)),
    ("coffee", "spoon", (0.53, 0.16, 0.71, 0.82)),
    ("coffee", "cup", (0.29, 0.04, 0.68, 0.77)),
    ("motorcycle", "bench", (0.06, 0.21, 0.39, 0.61)),
    ("motorcycle", "shelves", (0.45, 0.0, 0.97, 0.58)),
    ("motorcycle", "engine", (0.43, 0.48, 0.65, 0.74)),
    ("rocket", "rocket", (0.46, 0.29, 0.55, 0.96)),
    ("rocket", "lights", (0.1, 0.79, 0.75, 1.0)),
)


@dataclass(frozen=True)
class ObjectMaps:
    """One named object, and the heat maps before and after the transition. Each map sums to 1."""

    name: str
    item: Item
    box: Box
    seed: int
    before: Tensor
    after: Tensor


def focus_maps(study: Study, **changes: Any) -> list[ObjectMaps]:
    """For each sample object, the heat maps of the query "focus on the OBJECT" on its own reference image."""
    objects = [
        (ask_sample(f"{subject}-colour.png", name).reference, name, box) for subject, name, box in SAMPLE_OBJECTS
    ]
    return _compute_maps(study, objects, **changes)


def boxed_maps(study: Study, count: int, data_root: str | None = None) -> list[ObjectMaps]:
    """As `focus_maps`, for one object in each of a seeded sample of `count` COCO images."""
    directory, rows = data_folder(data_root) / "coco" / "val2017", _read_boxes().itertuples(index=False)
    shuffled = sorted(rows, key=lambda row: make_shuffle_key(row.photo + row.object))
    objects = {
        file_name: (Item(file_name, directory / file_name), name, tuple(box)) for file_name, name, *box in shuffled
    }
    return _compute_maps(study, list(objects.values())[:count])


def shares_on_object(maps: Sequence[ObjectMaps], where: str = "the sample") -> pd.DataFrame:
    """Values for `summarize`: the percentage of the heat inside each box. The system "uniform" is a flat map."""
    rows = []
    for maps_of_object in maps:
        item_id, before, after = maps_of_object.item.id, maps_of_object.before.numpy(), maps_of_object.after.numpy()
        coverage = compute_coverage(maps_of_object.box, len(before))
        fractions = {"uniform": coverage.mean(), "before": (coverage * before).sum(), "after": (coverage * after).sum()}
        labels = {"query": f"{item_id}/{maps_of_object.name}", "group": item_id, "seed": maps_of_object.seed}
        rows += [labels | {"system": system, HEAT_METRIC: 100 * fraction} for system, fraction in fractions.items()]
    values = pd.DataFrame(rows)
    return values.assign(
        task="", benchmark=f"{values['query'].nunique()} objects in {where}, with model-labelled boxes"
    )


def with_sizes(values: pd.DataFrame, benchmark: Benchmark) -> pd.DataFrame:
    """The values of the GeneCIS queries whose object has a box, with its `size` as a fraction of the target image."""
    boxes, file_names = _read_boxes().set_index(["photo", "object"]), {i.id: i.path.name for i in benchmark.gallery}
    areas = ((boxes["right"] - boxes["left"]) * (boxes["bottom"] - boxes["top"])).to_dict()
    area_by_query = {query.id: areas.get((file_names[query.targets[0]], query.text)) for query in benchmark.queries}
    sizes = pd.cut(values["query"].map(area_by_query).astype(float), SIZE_BINS, labels=SIZE_LABELS)
    boxed = values.assign(size=sizes).dropna(subset="size").sort_values("size", kind="stable")
    return boxed.astype({"size": str}).assign(benchmark=f"{benchmark.label}, where a model boxed the object")


def compute_coverage(box: Box, side: int) -> np.ndarray:
    """The fraction of each patch of a `side` x `side` grid that lies inside `box`.

    >>> compute_coverage((0, 0, 0.75, 0.5), 2).tolist()
    [[1.0, 0.5], [0.0, 0.0]]
    """
    left, top, right, bottom = np.array(box) * side
    starts = np.arange(side)

    def compute_overlap(low: float, high: float) -> np.ndarray:
        return (np.minimum(starts + 1, high) - np.maximum(starts, low)).clip(0)

    return np.outer(compute_overlap(top, bottom), compute_overlap(left, right))


def _read_boxes() -> pd.DataFrame:
    return pd.read_csv(shipped("data_manifests") / "edits" / "object-boxes.csv")


def _compute_maps(study: Study, objects: Sequence[tuple[Item, str, Box]], **changes: Any) -> list[ObjectMaps]:
    queries = [Query(text=name, instruction=f"focus on the {name}", reference=item) for item, name, _ in objects]
    maps = []
    for seed in study.seeds:
        with study.toolkit(seed=seed, **changes) as models:
            models.querying.captions("target", queries, models.settings.k)  # one batch fills the cache faster
            for query, (item, name, box) in zip(queries, objects, strict=True):
                before, after = map(normalize_heat_map, compute_heat_maps(query, item, models))
                maps.append(ObjectMaps(name, item, box, seed, before, after))
    return maps
