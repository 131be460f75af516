"""Published tables, which stay distinct from measured ones, and a notebook's provenance."""

import logging
import shlex
from collections.abc import Sequence

import pandas as pd
from IPython.display import HTML

from stt_lib.datasets.benchmarks.manifests import find_manifest, published
from stt_lib.datasets.benchmarks.registry import normalize_benchmark_name
from stt_lib.errors import NoDataError
from stt_lib.evaluation.study import Study
from stt_lib.models.hardware import select_hardware
from stt_lib.report import prose, tables
from stt_lib.support.files import UNMEASURED

log = logging.getLogger(__name__)


def show_published(table: int, columns: Sequence[str] | str = "", paper: str = "stt", **where: object) -> HTML:
    """Show a paper's table. `columns` lists its metric columns, or is their prefix. `where` selects rows by value."""
    rows = full_table = published(table, paper, as_text=True)
    for column, value in where.items():
        rows = rows[rows[column] == value]
    metrics = [column for column in rows if column.startswith(columns)] if isinstance(columns, str) else columns
    excerpt = rows[[column for column in rows if ":" not in column or column in metrics]]
    cells = excerpt.rename(columns=lambda column: column.replace("genecis/", "").replace("fashioniq/", ""))
    cells = cells.rename(columns=lambda column: column.replace(":", " ").replace("_", " "))
    if {"encoder", "method"} <= set(cells):
        cells = cells.set_index(["encoder", "method"])
    caption = f"Published, not measured here. {full_table.attrs['note']}{_describe_excerpt(excerpt, full_table)}"
    numbers = excerpt.copy()
    for column in excerpt:
        if (is_bound := excerpt[column].str.startswith("<")).any():
            numbers[f"{column} is an upper bound"] = is_bound
            numbers[column] = excerpt[column].str.removeprefix("<")
    return tables.show(cells, caption, f"published_{paper}_{table}", numbers.assign(note=caption))


def how_to_get(benchmark: str, error: NoDataError, data_root: str | None) -> HTML:
    """Download instructions, in place of results. `error` holds local paths, so it is only logged."""
    log.info("%s", error)
    name = normalize_benchmark_name(benchmark)
    manifest = find_manifest(name)
    assert manifest is not None
    option = f" --data-root {shlex.quote(str(data_root))}" if data_root else ""
    steps = f"stt data fetch {name}{option}\nstt data check {name}{option}\n\n{manifest.steps}".strip()
    text = prose.say(
        f"**Nothing was measured**, because this run did not have the data of {name}.",
        f"Source: {manifest.source}. {manifest.terms}",
        "The first command below fetches what may be downloaded, and the second says what is still missing.",
    )
    layout = prose.preformatted(f"{steps}\n\nThe layout under the data root:\n{manifest.layout}")
    return HTML(f"{UNMEASURED}{text.data}{layout.data}</div>")


def provenance(*studies: Study | None) -> HTML:
    """The last cell of a notebook: the data, checkpoints, hardware and commit of `studies`."""
    used = [study for study in studies if study]
    data = [f"{study.benchmark.label}, {prose.seeds(study.seeds)}" for study in used]
    for index, study in enumerate(used):
        if study.settings.encoder_precision:
            data[index] += f", with the encoders in {study.settings.encoder_precision}"
    devices = [select_hardware(study.settings.device, study.settings.precision) for study in used]
    if len({device.precision for device in devices}) > 1:
        data = [f"{label}, in {device.precision}" for label, device in zip(data, devices, strict=True)]
    return prose.show_provenance(
        data, [model for study in used for model in study.checkpoints], next(iter(devices), None)
    )


def _describe_excerpt(excerpt: pd.DataFrame, full_table: pd.DataFrame) -> str:
    counts = {
        "rows": (len(excerpt), len(full_table)),
        "columns of metrics": (excerpt.filter(like=":").shape[1], full_table.filter(like=":").shape[1]),
    }
    clauses = [f"{count} of its {total} {unit}" for unit, (count, total) in counts.items() if count < total]
    return f" This is an excerpt, with {' and '.join(clauses)}." if clauses else ""
