"""A suite of seven tasks, since methods that lead on one trail on another. Five are query tables of our own."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from stt_lib.datasets.benchmarks.genecis import OBJECT_TASKS, load_genecis
from stt_lib.datasets.benchmarks.manifests import find_manifest
from stt_lib.datasets.benchmarks.shoes import load_shoes
from stt_lib.datasets.tables import read_table
from stt_lib.errors import DataError, NoDataError
from stt_lib.settings import Settings
from stt_lib.support.files import shipped
from stt_lib.types import Benchmark, Ids, Item, Query, get_references, make_shuffle_key

TABLES = {  # by task: the query table, the image directory under the data root, and the metrics
    "styles": ("styles.csv", "styles/images", ("mAP@10", "R@1", "R@10")),
    "colours": ("colours.csv", "colours/images", ("R@1", "R@5", "R@10")),
    "sentences": ("coco-model-labelled.csv", "coco/val2017", ("R@1", "R@5", "R@10")),
    "everyday": ("everyday.csv", "coco/val2017", ("mAP@10", "R@1", "R@10")),
    "changes": ("changes.csv", "thumbnails/coco/val2017", ("mAP@10", "R@1", "R@10")),
}
_MODEL_LABELLED = {"sentences": "sentences", "everyday": "everyday edits", "changes": "changes"}
SMALL_SHOES_QUERY_COUNT = 300


def load_table_task(name: str, root: Path, settings: Settings, labels_only: bool = False) -> Benchmark:
    """The whole directory is the gallery, so the label gives its size unless the manifest has the same."""
    table, directory, metrics = TABLES[name]
    uses_coco = name == "changes" and not (root / directory).is_dir()
    image_directory = root / ("coco/val2017" if uses_coco else directory)
    try:
        benchmark = read_table(shipped("data_manifests") / "edits" / table, image_directory, labels_only=labels_only)
    except DataError as error:
        raise NoDataError(str(error)) from None
    gallery = benchmark.gallery
    if uses_coco and gallery:  # the targets were chosen among the images of GeneCIS's object tasks only
        objects = load_genecis(OBJECT_TASKS, root, settings)
        file_names = {item.path.name for item in (*objects.gallery, *get_references(objects.queries))}
        file_names.update(target for query in benchmark.queries for target in query.targets)
        gallery = tuple(Item(file_name, image_directory / file_name) for file_name in sorted(file_names))
    caveats = [f"model-labelled {_MODEL_LABELLED[name]}"] if name in _MODEL_LABELLED else []
    manifest = find_manifest(name)
    if manifest and gallery and manifest.counts[name].gallery != len(gallery):
        caveats.append(f"{name} among {len(gallery):,} pictures")
    return replace(benchmark, gallery=gallery, metrics=metrics, caveats=tuple(caveats), source="")


def load_suite(root: Path, settings: Settings, labels_only: bool = False) -> Benchmark:
    """Each task keeps its gallery and its headline metric."""
    tasks = {"objects": load_genecis(OBJECT_TASKS, root, settings)}
    tasks |= {name: load_table_task(name, root, settings, labels_only) for name in TABLES}
    tasks["shoes"] = load_shoes("test", root, settings)
    parts = [_add_prefixes(task, benchmark) for task, benchmark in tasks.items()]
    gallery = {item.id: item for part in parts for item in part.gallery}
    return Benchmark(
        queries=tuple(query for part in parts for query in part.queries),
        gallery=tuple(gallery.values()) if all(part.gallery for part in parts) else (),  # empty with labels_only
        kinds={task: benchmark.metrics[0] for task, benchmark in tasks.items()},
        metrics=("Score@kind", "R@1", "mAP@10"),
        caveats=tuple(caveat for part in parts for caveat in part.caveats),
    )


def load_small_suite(root: Path, settings: Settings, labels_only: bool = False) -> Benchmark:
    """For methods that embed many views. Shoes has the most images, so it is cut to some queries and their targets."""
    suite = load_suite(root, settings, labels_only)
    shoes: dict[str, Query] = {}  # one query for each reference
    for query in sorted(suite.queries, key=lambda query: (make_shuffle_key(query.group), make_shuffle_key(query.id))):
        if query.task == "shoes" and len(shoes) < SMALL_SHOES_QUERY_COUNT:
            shoes.setdefault(query.group, query)
    candidates = Ids(sorted({target for query in shoes.values() for target in query.targets}))
    queries = [query for query in suite.queries if query.task != "shoes"]
    queries += [replace(query, candidates=candidates) for query in shoes.values()]
    caveat = f"{len(shoes)} seeded shoes queries among their {len(candidates)} targets"
    return replace(suite.only(queries), caveats=(*suite.caveats, caveat))


def _add_prefixes(task: str, benchmark: Benchmark) -> Benchmark:
    """Prefix query ids with the task and image ids with their directory, so that equal ids mean the same image."""

    @cache
    def add_prefix(item_id: str) -> str:
        if task == "objects":
            return f"coco/val2017/{int(item_id):012d}.jpg"
        return f"Shoes/{item_id}" if task == "shoes" else f"{TABLES[task][1]}/{item_id}"

    gallery = tuple(Item(add_prefix(item.id), item.path) for item in benchmark.gallery)
    gallery_ids = Ids(item.id for item in gallery) or None
    queries = tuple(
        replace(
            query,
            id=f"{task}/{query.id}",
            reference=Item(add_prefix(reference.id), reference.path),
            targets=Ids(map(add_prefix, query.targets)),
            exclude=Ids(map(add_prefix, query.exclude)),
            candidates=Ids(map(add_prefix, query.candidates)) if query.candidates else gallery_ids,
            group="",
            task=task,
            extra={**query.extra, "kind": task},
        )
        for query, reference in zip(benchmark.queries, get_references(benchmark.queries), strict=True)
    )
    return replace(benchmark, queries=queries, gallery=gallery)
