"""Error analysis: where one system beats another, and which queries a method gets most wrong."""

from pathlib import PurePosixPath

import numpy as np
import pandas as pd
from IPython.display import HTML, Image

from stt_lib import Benchmark, Data, Index, Query, Study
from stt_lib.report import (
    MethodSpec,
    Record,
    Run,
    charts,
    find_method,
    is_republishable,
    log_drawing,
    tables,
    worst_queries,
)

OUTCOME_COLOURS = {"win": "#0173b2", "loss": "#de8f05", "both right": "0.6", "both wrong": "0.87"}
REDACTED = "(withheld)"
STYLES = ("art_painting", "cartoon", "photo", "sketch")  # the directories of PACS


def duels(first: pd.DataFrame, second: pd.DataFrame, benchmark: Benchmark) -> pd.DataFrame:
    """A row for each query and seed, with the `outcome` for the system `first`, and the query's list of `condition`s.

    A condition is the query's text where texts repeat, as in GeneCIS, and otherwise each of its tags. With several
    tasks, a condition begins with its task. A task of a suite is also a condition by itself.
    """
    metric, key = benchmark.metrics[0], ["query", "task", "seed"]
    pairs = first.merge(second[[*key, metric]], on=key, suffixes=("", " baseline"))
    score, baseline_score = pairs[metric], pairs[f"{metric} baseline"]
    tests = [score > baseline_score, score < baseline_score, score > 0]
    outcome = np.select(tests, ["win", "loss", "both right"], "both wrong")
    queries = benchmark.queries
    texts_repeat = not benchmark.kinds and len({query.text for query in queries}) <= len(queries) / 2
    has_several_tasks = len({query.task for query in queries}) > 1

    def list_conditions(query: Query) -> list[str]:
        conditions = [query.text] if texts_repeat else list(query.tags)
        if has_several_tasks:
            conditions = [f"{query.task}: {condition}" for condition in conditions]
        return [query.task, *conditions] if benchmark.kinds else conditions or [query.task or "all"]

    condition = pairs["query"].map({query.id: list_conditions(query) for query in queries})
    labels = pairs[["benchmark", "query", "group", "task", "seed"]]
    return labels.assign(outcome=outcome, condition=condition, gain=score - baseline_score)


def join_conditions(outcomes: pd.DataFrame, benchmark: Benchmark) -> pd.DataFrame:
    """Join the conditions of `duels` by "|", for a record. A query that may not be republished keeps only its task."""
    is_public = outcomes["task"].map(lambda task: is_republishable(benchmark.name, task))
    return outcomes.assign(
        condition=outcomes["condition"].str.join("|").where(is_public, outcomes["task"].replace("", "all"))
    )


def tally(outcomes: pd.DataFrame, by: str, most: int = 12) -> pd.DataFrame:
    """Count the queries by outcome, averaged over seeds, for the `most` frequent values of the column `by`."""
    rows = outcomes.explode(by, ignore_index=True)
    counts = pd.crosstab(rows[by], rows["outcome"]) / rows["seed"].nunique()
    counts = counts.reindex(columns=list(OUTCOME_COLOURS), fill_value=0).rename_axis(columns=None)
    frequent = counts.loc[counts.sum(axis=1).nlargest(most).index]
    return frequent.loc[(frequent["win"] - frequent["loss"]).sort_values(ascending=False).index]


@log_drawing
def outcomes(record: Record, xlabel: str, name: str, most: int = 16) -> tuple[Image, HTML]:
    """A chart and a table of a record of `join_conditions`."""
    label, values = record.about["benchmark"], record.values
    counts = tally(values.assign(condition=values["condition"].str.split("|")), "condition", most)
    caption = f"Queries by outcome, averaged over seeds, on {label}."
    table = tables.show(counts.round(1), caption, name, benchmark=label, sources=record.links)
    return charts.stacks(counts, xlabel, label, list(OUTCOME_COLOURS.values()), name), table


def describe_image(item_id: str) -> str:
    """The class and the style of an image of PACS. Otherwise its file's stem, which is its id in the data set.

    >>> describe_image("styles/images/art_painting/dog/1.jpg"), describe_image("colours/images/7.jpg")
    ('dog, art painting', '7')
    """
    *directories, name = PurePosixPath(item_id).with_suffix("").parts or [""]
    if len(directories) > 1 and directories[-2] in STYLES:
        return f"{directories[-1]}, {directories[-2].replace('_', ' ')}"
    return name


def failures(study: Study, run: Run, method: MethodSpec, count: int = 3, redact: bool = True) -> pd.DataFrame:
    """The `worst_queries` of `run`, as text, with how `method` parsed each.

    With `redact`, the texts and image ids of a benchmark whose annotations may not be republished are withheld.
    """
    worst, parsed_queries = worst_queries(run, count), {}
    with study.toolkit() as models:
        for task in study.benchmark.parts:
            if queries := [query for query in task.queries if query.id in set(worst["query"])]:
                scored = find_method(method).run(Data(queries, Index(task.gallery, models)))
                parsed_queries |= zip([query.id for query in queries], scored.parsed_queries, strict=False)
    depths = {query.id: len(ranking.ids) for query, ranking in zip(run.benchmark.queries, run.rankings, strict=True)}
    rows = []
    for task, query_id, text, target, first_result, rank in worst.itertuples(index=False):
        parsed = parsed_queries.get(query_id)
        annotations = {
            "text": text,
            "positive text": parsed.positive_text if parsed else "",
            "negative text": parsed.negative_text if parsed else "",
            "target": describe_image(target),
            "first result": describe_image(first_result),
        }
        if redact and not is_republishable(study.benchmark.name, task):
            annotations = dict.fromkeys(annotations, REDACTED)
        labels = {"task": task, "query": query_id, "subject": parsed.subject if parsed else ""}
        rank_text = f"over {depths[query_id]}" if pd.isna(rank) else str(rank)
        rows.append(labels | annotations | {"rank": rank_text})
    columns = ["task", "query", "text", "subject", "positive text", "negative text", "target", "first result", "rank"]
    return pd.DataFrame(rows, columns=columns)
