"""`stt data` and `stt cache`."""

import logging
from argparse import Namespace

from stt_lib.cli.options import Subparsers, add_command, add_data_root
from stt_lib.errors import SttError
from stt_lib.settings import data_folder, get_cache_directory

log = logging.getLogger(__name__)


def add_commands(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "data", manage_data)
    parser.add_argument("action", choices=["check", "fetch"])
    parser.add_argument("benchmark", metavar="BENCHMARK")
    add_data_root(parser)
    parser.add_argument("--all", action="store_true", help="for check: name every missing or corrupt image")
    parser = add_command(subparsers, "cache", manage_cache)
    parser.add_argument("action", nargs="?", choices=["show", "prune"], default="show")
    parser.add_argument("models", nargs="*", metavar="MODEL", help="for prune: names as `stt cache` lists them")


def manage_data(options: Namespace) -> None:
    """Check a benchmark's files, or download those that are open."""
    from stt_lib.datasets.benchmarks.fetch import fetch_source
    from stt_lib.datasets.benchmarks.manifests import find_manifest
    from stt_lib.datasets.benchmarks.registry import normalize_benchmark_name
    from stt_lib.evaluation.data_check import check_data, is_data_missing

    name, root = normalize_benchmark_name(options.benchmark), data_folder(options.data_root)
    if options.action == "check":
        problems = check_data(name, root, None if options.all else 10)
        print("\n".join(problems) or f"{name} is complete.")
        if problems:
            raise SttError(f"{name} is incomplete. `stt data fetch {name}` gets what is open and explains the rest.")
    elif (manifest := find_manifest(name)) is None:
        print(f"{name} needs no download.")
    else:
        print(f"{manifest.title}: {manifest.source}\nTerms: {manifest.terms}\n\nUnder {root}:\n{manifest.layout}")
        print(f"To do by hand:\n{manifest.steps}" if manifest.steps else "Nothing needs doing by hand.", flush=True)
        for source in manifest.list_sources(name):
            if source.unpack_to is None or is_data_missing(name, root, source):
                log.info("Fetching %s", source.path)
                fetch_source(source, root)
        print(f"The open files are in place. `stt data check {name}` checks all of the data.")


def manage_cache(options: Namespace) -> None:
    """Show what the cache holds, or prune a model's entries."""
    from stt_lib.storage.maintenance import UNLABELLED, measure_entries, measure_files, prune_cache
    from stt_lib.storage.store import Cache
    from stt_lib.storage.user_data import get_user_data_directory

    directory, user_directory = get_cache_directory(), get_user_data_directory()
    if bool(options.models) != (options.action == "prune"):
        raise SttError("Write `stt cache` to see the models, and `stt cache prune MODEL` to delete one's entries.")
    if options.models:
        size_before = sum(measure_files(directory).values())
        prune_cache(directory, options.models)
        print(f"Freed {(size_before - sum(measure_files(directory).values())) / 1e6:,.1f} MB.")
    file_sizes, entries = measure_files(directory), measure_entries(Cache(directory, readonly=True))
    print(f"{sum(file_sizes.values()) / 1e6:10,.1f} MB  {directory}")
    for name, size in file_sizes.items():
        if size:
            print(f"{size / 1e6:10,.1f} MB    {name}")
        for model, (count, model_size) in entries.items() if name == "cache.sqlite" else ():
            print(f"{model_size / 1e6:10,.1f} MB      {model} ({count:,} entries)")
    if user_sizes := measure_files(user_directory):
        print(f"{sum(user_sizes.values()) / 1e6:10,.1f} MB  {user_directory}, never pruned: {', '.join(user_sizes)}")
    if UNLABELLED in entries:
        print(f"An earlier release wrote the {UNLABELLED} entries. Each moves under its model when it is next used.")
