"""Report a benchmark's missing and corrupt files, without loading a model."""

from pathlib import Path

from stt_lib.datasets.benchmarks.fetch import describe_mismatch
from stt_lib.datasets.benchmarks.manifests import Source, find_manifest
from stt_lib.datasets.benchmarks.registry import normalize_benchmark_name, read_benchmark
from stt_lib.errors import DataError
from stt_lib.evaluation.loading import DEFAULT_SETTINGS, inspect_images, list_items, open_file_metadata

_NOUNS = {"queries": "queries", "gallery": "gallery images"}


def is_data_missing(name: str, root: Path, source: Source) -> bool:
    """Whether the archive `source` must be downloaded: its annotations or some of its images do not load."""
    try:
        benchmark = read_benchmark(name, root, DEFAULT_SETTINGS)
    except DataError:
        return True
    _, errors = inspect_images(benchmark, open_file_metadata())
    directory = root / (source.unpack_to or "")
    return any(item.id in errors and item.path.is_relative_to(directory) for item in list_items(benchmark))


def check_data(name: str, root: Path, max_names: int | None) -> list[str]:
    """Return a message for each problem. It names up to `max_names` missing images, and as many corrupt ones."""
    name = normalize_benchmark_name(name)
    manifest = find_manifest(name)
    problems = []
    for source in manifest.list_sources(name) if manifest else []:
        path = root / source.path
        if source.unpack_to is None and not path.is_file():
            problems.append(f"Missing: {path}")
        elif source.unpack_to is None and (problem := describe_mismatch(source, path)):
            problems.append(f"Changed or corrupt: {path} {problem}")
    try:
        benchmark = read_benchmark(name, root, DEFAULT_SETTINGS)
    except DataError as error:
        return [*problems, str(error)]
    if official := manifest and manifest.counts.get(name):
        for field, expected in official.model_dump(exclude_none=True).items():
            if (actual := len(getattr(benchmark, field))) != expected:
                problems.append(
                    f"The annotations list {actual:,} {_NOUNS[field]}; the official benchmark has {expected:,}"
                )
    items = list_items(benchmark)
    _, errors = inspect_images(benchmark, open_file_metadata())
    absent = {item.id: str(item.path) for item in items if item.id in errors and not item.path.exists()}
    corrupt = [reason for name, reason in errors.items() if name not in absent]
    for status, names in (("Missing", list(absent.values())), ("Corrupt", corrupt)):
        if names:
            listed = names[:max_names]
            rest = [f"and {len(names) - len(listed):,} more (--all lists them)"] if len(listed) < len(names) else []
            problems.append("\n  ".join([f"{status}: {len(names):,} of {len(items):,} images", *listed, *rest]))
    return problems
