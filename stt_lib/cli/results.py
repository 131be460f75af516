"""`stt score`, `stt compare`, `stt export` and `stt redraw`."""

import json
import logging
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stt_lib.cli import options as shared
from stt_lib.errors import SttError
from stt_lib.support.outputs import check_writable, write_files
from stt_lib.types import Item

if TYPE_CHECKING:
    import pandas as pd

    from stt_lib.evaluation.runs import Run

log = logging.getLogger(__name__)

_COMPARISON_FILES = ("comparison.csv", "comparison.tex", "differences.html")
_MAP_NOTE = "Our mAP@10 is CIRCO's: it divides by min(10, targets), and AP@10 in ir_measures by all targets."


def add_commands(subparsers: shared.Subparsers) -> None:
    parser = shared.add_command(subparsers, "score", score_predictions)
    parser.add_argument("benchmark", metavar="BENCHMARK|TABLE", help=shared.BENCHMARK_HELP)
    parser.add_argument("predictions", metavar="PREDICTIONS", help="a run's directory, a TREC run, or a server's JSON")
    shared.add_data_options(parser, "a table's images, to check the names against")
    parser.add_argument("--per-query", action="store_true", help="print each query's values instead of the means")

    parser = shared.add_command(subparsers, "compare", compare_runs)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="directories or TREC runs; the first is the baseline")
    parser.add_argument("--by", action="append", default=[], metavar="COLUMN", help="task, or a column of your table")
    parser.add_argument("--out", metavar="DIR", help=f"write {', '.join(_COMPARISON_FILES)}")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    parser.add_argument("--benchmark", metavar="BENCHMARK|TABLE", help="for TREC runs (default: a saved run's queries)")
    shared.add_data_options(parser, "a table's images, if they have moved since the runs")

    parser = shared.add_command(subparsers, "export", export_run)
    parser.epilog = _MAP_NOTE
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--trec", required=True, metavar="DIR", help="the directory for run.txt and qrels.txt")

    parser = shared.add_command(subparsers, "redraw", redraw_results)
    parser.add_argument("results", metavar="RESULTS", help="the --out of stt run, or one notebook's directory in it")
    parser.add_argument("--out", default="runs/redrawn", metavar="DIR", help="default: runs/redrawn")


def score_predictions(options: Namespace) -> None:
    """Score a file of predictions, or a saved run. No images are needed."""
    from stt_lib.evaluation.scoring import score

    scores = score(options.benchmark, options.predictions, **shared.read_data_options(options))
    print(_dump_rows(scores.per_query) if options.per_query else json.dumps(scores, indent=2))


def compare_runs(options: Namespace) -> None:
    """Compare saved runs, paired by query."""
    from stt_lib.datasets.spreadsheet import format_csv
    from stt_lib.evaluation import comparing
    from stt_lib.report import differences, tables

    if options.out:
        check_writable(directory := Path(options.out).expanduser(), _COMPARISON_FILES)
    runs = comparing.load_comparable_runs(options.runs, options.benchmark, **shared.read_data_options(options))
    summary = comparing.compare_runs(runs, options.by)
    table, caption = tables.format_paired(summary), tables.measured(summary)
    print(_dump_rows(summary) if options.json else f"{tables.to_single_line(caption)}\n{table.to_string(index=False)}")
    if options.out:
        table_html = table.to_html(index=False, border=0)
        page, missing_count = differences.render_differences(runs, _find_items(runs, options), caption, table_html)
        texts = (
            format_csv(tables.to_csv_rows(summary.round(4))),
            tables.format_paired_latex(summary, "comparison"),
            page,
        )
        write_files(directory, dict(zip(_COMPARISON_FILES, texts, strict=True)))
        if missing_count:
            log.warning("The page lacks %d images. Say where they are with --data-root or --gallery.", missing_count)
        log.info("Wrote %s in %s", ", ".join(_COMPARISON_FILES), directory)


def export_run(options: Namespace) -> None:
    """Write a saved run in the format of trec_eval and ir_measures."""
    from stt_lib.evaluation.runs import load_run
    from stt_lib.evaluation.trec import format_trec_files

    files = format_trec_files(load_run(options.run))
    write_files(Path(options.trec).expanduser(), files, ["qrels.txt"])
    log.info("Wrote %s in %s", " and ".join(files), options.trec)
    log.info(_MAP_NOTE)


def redraw_results(options: Namespace) -> None:
    """Draw every table and chart of scores again from the saved records. No images or models are needed."""
    from stt_lib.report import redrawing

    directory = Path(options.out).expanduser()
    files_by_notebook = redrawing.redraw_results(Path(options.results).expanduser())
    for notebook, files in files_by_notebook.items():
        check_writable(directory / notebook, files)
    for notebook, files in files_by_notebook.items():
        write_files(directory / notebook, files)
    log.info("Wrote %d files in %s", sum(map(len, files_by_notebook.values())), directory)


def _find_items(runs: dict[str, Run], options: Namespace) -> dict[str, Item]:
    """Return the runs' images by id. Those that have moved are looked up in --gallery or --data-root."""
    from stt_lib.evaluation.loading import DEFAULT_SETTINGS, list_items, load_unchecked
    from stt_lib.media.directories import scan_directory

    items = {item.id: item for run in runs.values() for item in list_items(run.benchmark) if item.path.is_file()}
    if options.gallery:
        return items | {item.id: item for item in scan_directory(options.gallery, "both")}
    if any(item_id not in items for run in runs.values() for ranking in run.rankings for item_id in ranking.ids[:1]):
        with suppress(SttError):  # the page then counts the images that it lacks
            benchmark = load_unchecked(next(iter(runs.values())).benchmark.name, DEFAULT_SETTINGS, options.data_root)
            return {item.id: item for item in list_items(benchmark)} | items
    return items


def _dump_rows(frame: pd.DataFrame) -> str:
    return json.dumps(frame.astype(object).where(frame.notna(), None).to_dict("records"), indent=2)
