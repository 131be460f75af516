"""A paper's claim as a paired difference: its verdict, its evidence, and the sample size that a verdict requires."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Required, TypedDict

import pandas as pd
from IPython.display import HTML

from stt_lib.report import (
    MEAN,
    Estimate,
    Record,
    compute_task_differences,
    difference,
    level,
    log_drawing,
    prose,
    scores,
    select_shared_seeds,
    split_by_task,
    tables,
)

MIN_REFERENCES = 100
POWER_RATIO = 1.96 / (1.96 + 0.84)
"""A 95% interval excludes a point with 80% power if its half-width is this fraction of the true distance."""
HELD, REVERSED, SMALLER = "held", "reversed", "smaller than published"
UNDECIDED, UNTESTABLE = "too little data", "not testable here"
VERDICT_PHRASES = {
    HELD: "held",
    REVERSED: "reversed",
    SMALLER: "came out smaller than published",
    UNDECIDED: "had too little data",
    UNTESTABLE: "could not be tested here",
}
TASK_PHRASES = {
    "objects": "To find a scene with a named object",
    "changes": "To find a scene in which one thing has changed",
    "styles": "To find the same subject in another style",
    "colours": "To find the same product in another colour",
    "sentences": "For a modification text that is a whole sentence",
    "everyday": "For a short, informal modification text",
    "shoes": "To find a shoe from how a person says it differs",
}
BASELINES = {
    "image+text": "the sum of the image's and the text's embeddings (image+text)",
    "slerp": "a spherical interpolation of the image's and the text's embeddings (slerp)",
    "mean-caption": "the mean of its own captions (mean-caption)",
    "compose": "our method with no MLLM (compose)",
}
STEP_CLAIMS = {  # a claim, and the names of its two systems
    "The transition alone helps": ["STT without transport", "STT without transport or transition"],
    "Both beat the transition alone": ["STT", "STT without transport"],
}


class Claim(TypedDict, total=False):
    """That the system `first` of a record scores above `second`. Without a record, the claim is untestable."""

    claim: Required[str]
    source: Required[str]
    published: float
    """The paper's gain, if it gives one in the same unit."""
    paper_values: list[float | str]
    """The paper's own scores of `first` and `second`."""
    paper_heading: str
    """The table and the metric of `paper_values`."""
    record: Record
    first: dict[str, Any]
    second: dict[str, Any]
    metric: str
    unit: str
    percent_of: dict[str, Any]
    """The system whose mean counts as 100."""
    once: bool
    """It is a single measurement, and so has no interval."""


# Verdicts


def compute_gains(claim: Claim) -> dict[str, Estimate]:
    """The quantity that `claim` asserts to be positive, in its unit, for each task and for `MEAN`."""
    record = claim["record"]
    metric, first = claim.get("metric", record.metric), record.select(claim["first"])
    if "second" in claim:
        gains = compute_task_differences(first, record.select(claim["second"]), metric)
    else:
        gains = {MEAN: level(first, metric)}
    if claim.get("once"):
        gains = {task: Estimate(gain.value, math.nan, math.nan) for task, gain in gains.items()}
    scale = 100 / record.select(claim["percent_of"])[metric].mean() if "percent_of" in claim else 1
    return {task: Estimate(*(scale * number for number in gain)) for task, gain in gains.items()}


def decide_verdict(gain: Estimate, reference_count: int, published_gain: float = -math.inf) -> str:
    """
    >>> intervals = [(0.1, 3), (-1, 3), (-1, 1), (0.1, 1), (-3, -1)]
    >>> [decide_verdict(Estimate(0, low, high), 100, 2) for low, high in intervals]
    ['held', 'too little data', 'smaller than published', 'smaller than published', 'reversed']
    >>> decide_verdict(Estimate(5, 4, 6), 99)
    'too little data'
    """
    if reference_count < MIN_REFERENCES:
        return UNDECIDED
    if gain.high < 0:
        return REVERSED
    if gain.high < published_gain:
        return SMALLER
    return HELD if gain.low > 0 else UNDECIDED


def detect_disagreement(gains: Sequence[Estimate]) -> bool:
    """Whether one interval lies on one side of zero, and another neither lies on that side nor overlaps the first.

    >>> intervals = [(-9, -3), (-2, 2), (-9, 9), (1, 2)]
    >>> [detect_disagreement([Estimate(9, 6, 12), Estimate(0, low, high)]) for low, high in intervals]
    [True, True, False, False]
    """
    return any(b.high < a.low and (b.low <= 0 < a.low or b.high < 0 <= a.high) for a in gains for b in gains)


def decide_claims(claims: Sequence[Claim]) -> pd.DataFrame:
    """A row for each claim, with its verdict and its gains as numbers."""
    return pd.DataFrame(map(_decide_claim, claims))


def _decide_claim(claim: Claim) -> dict[str, Any]:
    row = {"claim": claim["claim"], "verdict": UNTESTABLE, "kinds disagree": False, "source": claim["source"]}
    row |= {"published": claim.get("published", math.nan), **dict.fromkeys(("gain", "gain_low", "gain_high"), math.nan)}
    if "record" not in claim:
        return row
    task_gains, values = compute_gains(claim), claim["record"].select(claim["first"])
    gain, reference_count = task_gains.pop(MEAN), values["group"].nunique()
    interval = Estimate(gain.value, gain.value, gain.value) if claim.get("once") else gain
    row["verdict"] = decide_verdict(interval, reference_count, claim.get("published", -math.inf))
    row["kinds disagree"] = reference_count >= MIN_REFERENCES and detect_disagreement(list(task_gains.values()))
    row |= {"gain": gain.value, "gain_low": gain.low, "gain_high": gain.high, "unit": claim.get("unit", "points")}
    row |= {"queries": values["query"].nunique(), "references": reference_count}
    for task, task_gain in task_gains.items():
        row |= {task: task_gain.value, f"{task}_low": task_gain.low, f"{task}_high": task_gain.high}
    return row


# Sample sizes


def queries_for_width(pilot: Estimate, queries: int, width: float) -> float:
    """The number of queries that gives an interval of `width`, if `queries` gave the interval `pilot`.

    An interval's width is proportional to the inverse square root of that number.

    >>> queries_for_width(Estimate(1, -3, 5), 100, 2)
    1600
    """
    count = queries * ((pilot.high - pilot.low) / width) ** 2 if width > 0 else math.inf
    return math.ceil(count) if math.isfinite(count) else math.nan


def compute_sample_sizes(claims: Sequence[Claim]) -> pd.DataFrame:
    """For each undecided claim, the number of queries to run next, with its record as the pilot.

    A verdict is `certain` once the interval is narrower than the published gain, since it then cannot contain both
    that and zero. It is `likely`, with 80% power, at the width that suffices if the true gain is the measured one.
    """
    rows = []
    for row in decide_claims(claims).to_dict("records"):
        if row["verdict"] != UNDECIDED:
            continue
        pilot, published_gain = Estimate(row["gain"], row["gain_low"], row["gain_high"]), row["published"]
        distance = max(abs(pilot.value), 0 if math.isnan(published_gain) else published_gain - pilot.value)
        minimum = math.ceil(row["queries"] * MIN_REFERENCES / row["references"])
        likely = max(queries_for_width(pilot, row["queries"], 2 * distance * POWER_RATIO), minimum)
        certain = max(queries_for_width(pilot, row["queries"], published_gain), minimum)
        rows.append((row["claim"], row["queries"], pilot.high - pilot.low, min(likely, certain), certain))
    table = pd.DataFrame(rows, columns=["claim", "queries", "width", "likely", "certain"])
    return table.astype(dict.fromkeys(("queries", "likely", "certain"), "Int64"))


# Tables


@log_drawing
def claims_table(claims: Sequence[Claim], caption: str, name: str, note: str = "") -> HTML:
    """Each claim's verdict, with a link to a table of its evidence. The CSV file has every gain, by task too.

    `note` ends the caption of every table.
    """
    rows = decide_claims(claims)
    cells = format_verdicts(rows)
    if tasks := [column.removesuffix("_low") for column in rows if column.endswith("_low") and column != "gain_low"]:
        cells["significant by task"] = [_format_significant_tasks(row, tasks) for row in rows.to_dict("records")]
    cells["references"] = rows["references"].astype("Int64")
    row_links, evidence = [], ""
    for number, claim in enumerate(claims, 1):
        row_links.append({})
        if record := claim.get("record"):
            row_links[-1] = {"table": f"#table-{name}_{number}", "settings": record.links["settings"]}
            row_links[-1]["queries"] = record.links["per-query values"]
            evidence += _show_evidence(claim, f"{name}_{number}", note).data
    table = tables.show(cells, f"{caption} {note}".strip(), name, rows.round(4), row_links=row_links)
    return HTML(f"{table.data}<details><summary>The evidence for each verdict</summary>{evidence}</details>")


@log_drawing
def sizes_table(claims: Sequence[Claim], name: str) -> HTML:
    """The result of `compute_sample_sizes`."""
    sizes = compute_sample_sizes(claims).round({"width": 1})
    if sizes.empty:
        return prose.say("No claim had too little data.")
    headings = {"width": "interval's width", "likely": "for a likely verdict", "certain": "for a certain one"}
    caption = (
        "The number of queries that each undecided claim had, and the number that it needs. A verdict is likely (80% "
        "power) if the true gain is the one measured here, and certain once the interval is narrower than the "
        "published gain. A cell is empty where there is no interval or no published gain to compute it from."
    )
    cells = sizes.copy()
    for column in ("queries", "likely", "certain"):
        cells[column] = ["" if pd.isna(count) else f"{count:,}" for count in sizes[column]]
    numbers = sizes.rename(columns=headings).assign(note=caption)
    return tables.show(cells.rename(columns=headings), caption, name, numbers)


def format_verdicts(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of `decide_claims`, as text."""
    cells = []
    for row in rows.to_dict("records"):
        verdict = f"{row['verdict']}; the tasks disagree" if row["kinds disagree"] else row["verdict"]
        gain = Estimate(row["gain"], row["gain_low"], row["gain_high"])
        sign = "" if str(row["unit"]).startswith("percent of") else "+"  # an untestable claim has no unit
        measured = "" if pd.isna(gain.value) else f"{gain:{sign}.{_get_decimals(row['unit'])}f} {row['unit']}"
        published = row["source"] if pd.isna(row["published"]) else f"{row['published']:{sign}.4g} ({row['source']})"
        cells.append((row["claim"], verdict, measured, published))
    return pd.DataFrame(cells, columns=["claim", "verdict", "ours", "published"])


def _format_significant_tasks(row: Mapping[str, Any], tasks: Sequence[str]) -> str:
    return ", ".join(f"{task} {row[task]:+.0f}" for task in tasks if row[f"{task}_low"] > 0 or row[f"{task}_high"] < 0)


def _show_evidence(claim: Claim, name: str, note: str) -> HTML:
    """A table of the claim's two systems, and of the gain on which its verdict rests."""
    record, unit = claim["record"], claim.get("unit", "points")
    metric, systems = claim.get("metric", record.metric), [claim[side] for side in ("first", "second") if side in claim]
    estimates = {}
    for system, values in zip(systems, select_shared_seeds(*map(record.select, systems)), strict=True):
        label = ", ".join(str(value) if key == "system" else f"{key} = {value}" for key, value in system.items())
        estimates[label] = {task: level(task_values, metric) for task, task_values in split_by_task(values).items()}
        if claim.get("once"):
            estimates[label] = {MEAN: Estimate(estimates[label][MEAN].value, math.nan, math.nan)}
    gain_label = f"{'difference' if 'second' in claim else 'ratio'}, in {unit}"
    estimates[gain_label] = compute_gains(claim)

    texts, numbers = {}, []
    for label, by_task in estimates.items():
        spec = f"{'+' if label == gain_label else ''}.{_get_decimals(unit)}f"
        texts[label] = {task: format(estimate, spec) for task, estimate in by_task.items()}
        numbers += [{"system": label, "kind": task, **estimate._asdict()} for task, estimate in by_task.items()]
    headings = {task: f"{task}, {task_metric}" for task, task_metric in record.kinds.items()} or {MEAN: metric}
    cells = pd.DataFrame.from_dict(texts, orient="index").rename(columns=headings).rename_axis("system")
    if paper_values := claim.get("paper_values"):
        paper_gain = format(claim["published"], "+.4g") if "published" in claim else ""
        cells[f"published: {claim['paper_heading']}"] = [*map(str, paper_values), paper_gain]
    sources, benchmark = dict(record.links), record.about["benchmark"]
    if record.notebook:
        sources["its notebook"] = f"{sources['settings'].rpartition('/')[0]}.ipynb#table-{record.name}"
    caption = f"{claim['claim']}. Measured on {benchmark}. Brackets hold 95% intervals. {note}".strip()
    options = {"benchmark": benchmark, "sources": sources, "bold_scores": pd.DataFrame()}
    return tables.show(cells, caption, name, pd.DataFrame(numbers).round(4), **options)


def _get_decimals(unit: str) -> int:
    return 2 if "second" in unit else 1


# Sentences


def advice(record: Record) -> Iterator[str]:
    """Sentences that name the best method on the mean, and then on each task."""
    metric, values_by_task = record.metric, split_by_task(record.values)
    tasks = [task for task in values_by_task if task != MEAN]
    overall_best, tasks_lost, sentences = "", [], []
    for task in [MEAN, *tasks]:
        systems = {str(name): values for name, values in values_by_task[task].groupby("system", sort=False)}
        levels = {name: level(values, metric) for name, values in systems.items()}
        best, *others = sorted(systems, key=lambda name: -levels[name].value)
        if task == MEAN:
            overall_best, scope = best, "Over all tasks" if tasks else "Here"
        else:
            scope = f"{TASK_PHRASES[task]} ({task})" if task in TASK_PHRASES else f"On {task}"
        sentence = f"{scope}, **{best}** scores highest, with {levels[best]}."
        if others:
            rival = others[0] if best == overall_best else overall_best
            gain = difference(systems[best], systems[rival], metric)
            sentence += f" It is {'clearly' if gain.low > 0 else 'not clearly'} ahead of {rival}: {gain:+.1f}."
            if rival == overall_best and gain.low > 0:
                tasks_lost.append(task)
        sentences.append(sentence)
    if tasks_lost:
        yield f"**If you use one method, use {overall_best}.** Another is clearly better on {prose.listed(tasks_lost)}."
    elif tasks:
        yield f"**If you use one method, use {overall_best}.** None clearly beats it on any task."
    yield from sentences


def findings(record: Record, claims: Sequence[Claim]) -> Iterator[str]:
    """Sentences on STT against the baselines, on each of its steps, and on the verdicts."""
    for name, description in BASELINES.items():
        if {"stt", name} <= set(record.values["system"]):
            yield scores.versus(record, "stt", name, ["STT", description])
    for claim in claims:
        if names := STEP_CLAIMS.get(claim["claim"]):
            yield scores.versus(claim["record"], claim["first"], claim["second"], names)
    yield counted(claims)


def counted(claims: Sequence[Claim]) -> str:
    """A sentence that counts the claims by verdict."""
    rows = decide_claims(claims)
    counts, disagreement_count = rows["verdict"].value_counts(), rows["kinds disagree"].sum()
    clauses = [f"**{counts[verdict]}** {phrase}" for verdict, phrase in VERDICT_PHRASES.items() if verdict in counts]
    note = f" The tasks disagree on {disagreement_count}." if disagreement_count else ""
    return f"Of the paper's {len(rows)} claims, {prose.listed(clauses)}.{note}"
