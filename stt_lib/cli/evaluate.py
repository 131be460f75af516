"""`stt evaluate`, `stt index` and `stt models`."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

from stt_lib.cli import options as shared
from stt_lib.errors import SttError
from stt_lib.support.files import make_folder
from stt_lib.types import Benchmark, Item, are_all_clips

log = logging.getLogger(__name__)


def add_commands(subparsers: shared.Subparsers) -> None:
    parser = shared.add_command(subparsers, "evaluate", evaluate_benchmark)
    parser.add_argument("benchmark", metavar="BENCHMARK|TABLE", help=shared.BENCHMARK_HELP)
    parser.add_argument("--out", required=True, metavar="DIR", help="the run's directory")
    parser.add_argument("--method", default="stt", metavar="M", help="a name, or FILE.py:NAME (default: stt)")
    shared.add_settings(parser)
    shared.add_data_options(parser, "a table's images (default: the table's directory)")
    parser.add_argument("--missing", choices=["refuse", "drop"], default="refuse", help="if images are missing")
    parser.add_argument("--limit", type=int, metavar="N", help="a seeded subset of N queries")
    shared.add_dry_run(parser)

    parser = shared.add_command(subparsers, "index", index_gallery)
    parser.add_argument("gallery", metavar="GALLERY", help="a directory of images or clips")
    parser.add_argument("--captions", action="store_true", help="caption them instead, for the caption-* methods")
    parser.add_argument("--method", metavar="M", help="only what this method reads (default: compose and stt)")
    shared.add_settings(parser)
    shared.add_dry_run(parser)

    parser = shared.add_command(subparsers, "models", fetch_models)
    parser.add_argument("action", choices=["fetch"])
    shared.add_settings(parser)


def evaluate_benchmark(options: Namespace) -> int:
    """Run one method on a benchmark or a query table."""
    changes, dry = shared.read_changes(options), shared.is_dry_run(options)
    from stt_lib.evaluation import dry_run, evaluator, loading, runs, summaries
    from stt_lib.methods.registry import bind_method, configure
    from stt_lib.report.tables import readable

    method, settings = bind_method(options.method, configure(options.preset, dry=dry), changes)

    def load_benchmark() -> Benchmark:
        arguments = shared.read_data_options(options) | {"missing": options.missing, "limit": options.limit}
        benchmark = loading.load_benchmark(options.benchmark, settings=settings, **arguments)
        runs.check_output_directory(options.out, benchmark, settings.captions)
        return benchmark

    if dry:
        report = dry_run.run_dry(
            f"{method.name} on {options.benchmark}",
            options.benchmark,
            load_benchmark,
            lambda items, models: method.get_requirements(models.settings, are_all_clips(items)),
            settings,
            output_directory=options.out,
        )
        return shared.print_dry_runs([report], options)
    benchmark, directory = load_benchmark(), make_folder(options.out)
    run = evaluator.evaluate(benchmark, method, settings)
    run.save(directory)
    print(run.benchmark.label)
    if benchmark.labelled:
        print(readable(summaries.summarize(run.values)).T.to_string())
    log.info("Wrote %s", directory)
    return 0


def index_gallery(options: Namespace) -> int:
    """Embed the regions and views of a directory's images ahead of a search. It can be interrupted and resumed."""
    settings = shared.read_settings(options).but(dry=shared.is_dry_run(options), transport="ct")  # reads every view
    from stt_lib.evaluation import dry_run, preflight
    from stt_lib.index.gallery import open_gallery
    from stt_lib.index.index import Index
    from stt_lib.index.requirements import Requirements, combine_requirements
    from stt_lib.inference.models import Models
    from stt_lib.media.directories import describe_media, scan_directory
    from stt_lib.methods.registry import find_method
    from stt_lib.searching import create_search_models
    from stt_lib.support.progress import run_with_progress
    from stt_lib.support.usage import record_usage

    def load_gallery() -> Benchmark:
        gallery = open_gallery(options.gallery, Models(settings.but(device="cpu")).file_metadata, settings.media)
        return Benchmark(name=options.gallery, queries=(), gallery=gallery.items)

    def get_requirements(items: Sequence[Item], models: Models) -> Requirements:
        """What the chosen methods read of the gallery, as opposed to the queries."""
        names = [name for name in (options.method, options.captions and "caption-bm25") if name]
        names = names or (["stt", "compose"] if models.features.encoder.has_regions else ["stt"])
        parts = [find_method(name).get_requirements(settings, are_all_clips(items)) for name in names]
        union = combine_requirements(*parts)
        return replace(union, target_captions=False, prompts=False, reference_embedding=False, sentence_encoders=())

    if settings.dry:
        with suppress(SttError):  # the report names any error
            settings = Models(settings).match_index_precision(scan_directory(options.gallery, settings.media)).settings
        name = f"the index of {options.gallery}"
        report = dry_run.run_dry(name, options.gallery, load_gallery, get_requirements, settings)
        return shared.print_dry_runs([report], options)
    models = create_search_models(settings)
    gallery = open_gallery(options.gallery, models.file_metadata, settings.media)
    files = [group[0] for group in gallery.files.values()]
    requirements = get_requirements(files, models)
    description = f"{len(files):,} {describe_media(files).replace('pictures', 'images')}"
    index = Index(gallery.items, models.match_index_precision(files) if requirements.images else models)
    preflight.check_models(requirements, (), index.items, index.models)
    with record_usage() as usage:
        for stage, steps in groupby(index.build(requirements, settings.m), attrgetter("stage")):
            run_with_progress(((step.completed, step.total) for step in steps), f"Indexing {stage}", stage)
    if requirements.gallery_captions:
        print(f"{description} are captioned; {usage.counts['captions generated']:,} captions were new.")
    if requirements.images:
        views = f"{settings.m} views" if requirements.views and settings.m > 1 else "1 view"
        regions = " They have their regions too." if requirements.regions else ""
        print(f"{description} have {views} each; {usage.counts['views embedded']:,} views were new.{regions}")
    return 0


def fetch_models(options: Namespace) -> None:
    """Download the models that a preset and --set name, for use offline."""
    settings = shared.read_settings(options).but(device="cpu", ray=None)  # a login node may have no GPU
    from stt_lib.evaluation.preflight import find_model, get_checkpoints
    from stt_lib.inference.models import Models

    models, roles = Models(settings), {role for role, name in settings.explicit_values.items() if name}
    roles |= {"judge"} if "captioner" in roles else set()  # it labels the benchmarks of caption search
    for role in ("encoder", "mllm", "captioner", "sbert", "t5", "judge"):
        for checkpoint in get_checkpoints(find_model(role, getattr(settings, role), models)) if role in roles else ():
            print(f"{role}: {checkpoint.name} is in {checkpoint.fetch()}")
