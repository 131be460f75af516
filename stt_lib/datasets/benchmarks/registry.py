"""The built-in benchmarks, by name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from stt_lib.datasets.benchmarks import circo, cirr, fashioniq, genecis, sample, shoes, suite
from stt_lib.errors import DataError, SttError
from stt_lib.settings import Settings
from stt_lib.support.files import import_companions
from stt_lib.types import Benchmark

BENCHMARKS: dict[str, Callable[..., Benchmark]] = {
    "sample": sample.load_sample,
    "suite": suite.load_suite,
    "suite/small": suite.load_small_suite,
    **{name: partial(suite.load_table_task, name) for name in suite.TABLES},
    "genecis": partial(genecis.load_genecis, tuple(genecis.INSTRUCTIONS)),
    "genecis/object": partial(genecis.load_genecis, genecis.OBJECT_TASKS),
    "genecis/thumbnails": genecis.load_thumbnails,
    **{f"genecis/{task}": partial(genecis.load_genecis, (task,)) for task in genecis.INSTRUCTIONS},
    **{f"circo/{split}": partial(circo.load_circo, split) for split in ("val", "test")},
    **{f"cirr/{split}": partial(cirr.load_cirr, split) for split in ("val", "test1")},
    **{f"shoes/{split}": partial(shoes.load_shoes, split) for split in shoes.IMAGE_LISTS},
    "fashioniq": partial(fashioniq.load_fashioniq, fashioniq.CATEGORIES),
    **{f"fashioniq/{category}": partial(fashioniq.load_fashioniq, (category,)) for category in fashioniq.CATEGORIES},
    **{name: loader for module in import_companions("benchmarks") for name, loader in module.BENCHMARKS.items()},
}
"""Each loader takes the data root and the settings. `read_benchmark` names its result."""
_ALIASES = {
    "colors": "colours",
    "cirr/test": "cirr/test1",
    "flickr30k": "flickr30k/test",
    "flickr8k": "flickr8k/test",
    "shoes": "shoes/test",
    "webvid-covr": "webvid-covr/test",
}
_FAMILIES = {name.partition("/")[0] for name in BENCHMARKS}
_LABELS_ONLY_FAMILIES = {"circo", "suite", *suite.TABLES}  # whose loaders take `labels_only`


def normalize_benchmark_name(name: str) -> str:
    key = name.strip().lower()
    key = _ALIASES.get(key, key)
    if key not in BENCHMARKS:
        raise SttError(f"Unknown benchmark {name!r}. Choose from: {', '.join(BENCHMARKS)}.")
    return key


def is_registered(name: object) -> bool:
    """Whether `name` is a built-in benchmark's name or a misspelling of one, and not a path or a Hugging Face name."""
    if not isinstance(name, str | Path) or Path(name).suffix:
        return False
    key = str(name).strip().lower()
    if isinstance(name, str) and _ALIASES.get(key, key) in BENCHMARKS:
        return True
    is_path = Path(str(name).partition(":")[0]).exists()
    return not is_path and ("/" not in key or key.partition("/")[0] in _FAMILIES)


def read_benchmark(name: str, root: Path, settings: Settings, labels_only: bool = False) -> Benchmark:
    """Read the annotations under `root`. With `labels_only`, files that come with the images may be absent."""
    name = normalize_benchmark_name(name)
    options = {"labels_only": labels_only} if name.partition("/")[0] in _LABELS_ONLY_FAMILIES else {}
    advice = f"Check the data root (--data-root or STT_DATA); `stt data fetch {name}` gets the files or says how."
    try:
        benchmark = replace(BENCHMARKS[name](root, settings, **options), name=name)
        if not benchmark.queries:
            raise DataError(f"The annotations of {name} hold no queries.")
    except DataError as error:
        raise type(error)(f"{error} {advice}") from None
    except (LookupError, TypeError, ValueError, AttributeError, SyntaxError) as error:  # a record of another shape
        raise DataError(f"The annotations of {name} are not in the official format ({error!r}). {advice}") from None
    return benchmark
