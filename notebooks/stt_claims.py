"""The STT paper's claims, each with its published gain and the two runs that test it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from object_focus import HEAT_METRIC, focus_maps, shares_on_object
from stt_lib import Study
from stt_lib.report import Record, check_agreement, keep, published, quoted, read_record, results_folder
from timing import time_queries
from verdict_report import Claim

RIVALS = {"cirevl": "CIReVL", "osrcir": "OSrCIR", "ldre": "LDRE", "seize": "SEIZE"}
PUBLISHED_COLUMNS = {  # a claim cites the mean of the first group that its table has
    "GeneCIS objects, R@1": ["genecis/focus_object:R@1", "genecis/change_object:R@1"],
    "CIRCO, mAP@5": ["circo/test:mAP@5"],
}
RIVAL_ROWS = {"cirevl": (8, "ViT-B/32"), "osrcir": (8, "ViT-B/32"), "ldre": (1, "ViT-L/14"), "seize": (8, "ViT-L/14")}
"""For each rival, the table and the encoder that are closest to GeneCIS with B/32."""


class Experiment(NamedTuple):
    """Two runs, each given as its changes to STT's defaults. The claim is that `first` beats `second`."""

    claim: Claim
    record_path: str
    """The record that holds both runs, if their notebook has been run."""
    first: Mapping[str, Any]
    second: Mapping[str, Any]
    is_costly: bool = False
    """It requires new captions, so it runs on the subset and at one seed."""


def stt_claims(study: Study, part: Study, smaller_mllm: str | None, timed_groups: int, quote: bool) -> list[Claim]:
    """`part` is the subset of `study` for costly runs.

    With `quote`, use the other notebooks' records. Whatever they lack is run here, on `part`, and recorded.
    """
    experiments = list(list_experiments(smaller_mllm))
    records = _quote_records(experiments, study) if quote else [None] * len(experiments)
    missing = [experiment for experiment, record in zip(experiments, records, strict=True) if not record]
    new_records = {
        is_costly: _run_experiments(part if is_costly or quote else study, missing, is_costly)
        for is_costly in {experiment.is_costly for experiment in missing}
    }
    claims: list[Claim] = []
    for experiment, quoted_record in zip(experiments, records, strict=True):
        record = quoted_record or new_records[experiment.is_costly]
        first, second = record.find(**experiment.first), record.find(**experiment.second)
        claims.append({**experiment.claim, "first": first, "second": second, "record": record})
    claims += [_make_heat_claim(study, quote), _make_speed_claim(study, part, timed_groups, quote)]

    # These require weights that a study with one encoder and no trained rival does not have.
    if not smaller_mllm:
        claims.append(_make_mllm_claim())
    larger, smaller = {"encoder": "ViT-G/14"}, {"encoder": "ViT-L/14"}
    claims.append(_make_claim("A larger encoder helps", 8, larger, smaller, method="STT"))
    stt, trained = {"method": "STT"}, {"method": "Context-I2W"}
    return [*claims, _make_claim("STT beats methods with trained weights", 8, stt, trained, encoder="ViT-L/14")]


def list_experiments(smaller_mllm: str | None) -> Iterator[Experiment]:
    for method, name in RIVALS.items():
        table, encoder = RIVAL_ROWS[method]
        claim = _make_claim(f"STT beats {name}", table, {"method": "STT"}, {"method": name}, encoder=encoder)
        yield Experiment(claim, "09_rivals/all_methods", {}, {"method": method}, is_costly=True)

    # For each system of the ablation: its row in Table 4, and our settings.
    neither = {"transition": "off", "transport": "off"}, {"transition": False, "transport": "none"}
    transition = {"transition": "on", "transport": "off"}, {"transport": "none"}
    transport = {"transition": "off", "transport": "on"}, {"transition": False}
    both = {"transition": "on", "transport": "on"}, {}
    for text, (first_row, first), (second_row, second) in [
        ("The transition alone helps", transition, neither),
        ("Transport alone helps", transport, neither),
        ("Both beat the transition alone", both, transition),
        ("Both beat transport alone", both, transport),
    ]:
        yield Experiment(_make_claim(text, 4, first_row, second_row), "08_ablation/ablation", first, second)
    claim = _make_claim("The transition helps more than transport", 4, transition[0], transport[0])
    del claim["published"]  # Table 4 shows the opposite in CIRCO's mAP@5, which the other claims cite
    claim["source"] = "in 6 of the 10 columns of Table 4"
    yield Experiment(claim, "08_ablation/ablation", transition[1], transport[1])

    claim = _make_claim("CT beats OT", 12, {"method": "STT"}, {"method": "STT w/OT"}, encoder="ViT-B/32 (OpenAI)")
    yield Experiment(claim, "08_ablation/ct_and_ot", {}, {"transport": "ot"})
    sweep_path = "10_sweeps/captions_and_views"
    yield Experiment(Claim(claim="Five captions beat one", source="Figure 3"), sweep_path, {"k": 5}, {"k": 1})
    yield Experiment(_make_claim("Ten views beat one", 13, {"m": 10}, {"m": 1}), sweep_path, {"m": 10}, {"m": 1})
    for size, alpha in (("small", 0.1), ("large", 0.7)):
        claim = _make_claim(f"Too {size} an alpha hurts: 0.45 beats {alpha}", 14, {"alpha": 0.45}, {"alpha": alpha})
        yield Experiment(claim, "10_sweeps/alpha", {"alpha": 0.45}, {"alpha": alpha})
    if smaller_mllm:
        yield Experiment(_make_mllm_claim(smaller_mllm), "11_models/mllms", {}, {"mllm": smaller_mllm}, is_costly=True)


def stt_race(study: Study, trial: int, groups: int) -> pd.DataFrame:
    """Cold timings, on `groups` groups, of STT and of the rival that was fastest on the first `trial` groups."""
    trial_timings = time_queries(study.benchmark, list(RIVALS), study.settings, trial).query("state == 'cold'")
    fastest_rival = str(trial_timings.groupby("system")["seconds"].mean().idxmin())
    return time_queries(study.benchmark, ["stt", fastest_rival], study.settings, groups).query("state == 'cold'")


def _make_heat_claim(study: Study, quote: bool) -> Claim:
    record = quoted("12_heat_maps/heat_on_objects", study, any_data=True) if quote else None
    return Claim(
        claim="The transition puts more of the heat map inside the named object's box",
        source="Figures 5 and 6",
        record=record or keep("heat", shares_on_object(focus_maps(study)), study, metrics=[HEAT_METRIC]),
        first={"system": "after"},
        second={"system": "before"},
        unit="points of the heat map",
    )


def _make_speed_claim(study: Study, subset: Study, timed_groups: int, quote: bool) -> Claim:
    """It has no published gain, since seconds on other hardware and models do not predict ours."""
    record = _quote_any_subset("14_efficiency/race", study) if quote else None
    record = record or keep("race", stt_race(subset, timed_groups, timed_groups), subset, metrics=["seconds"])
    [rival] = set(record.values["system"]) - {"stt"}
    published_seconds = published(5).set_index("method")["seconds"]
    return Claim(
        claim=f"STT is quicker than the quickest rival with an MLLM, here {RIVALS[rival]}",
        source=f"{published_seconds['STT']} s against {published_seconds[RIVALS[rival]]} s (Table 5)",
        paper_values=[published_seconds[RIVALS[rival]], published_seconds["STT"]],
        paper_heading="Table 5, seconds",
        record=record,
        first={"system": rival},
        second={"system": "stt"},
        unit="seconds saved",
    )


def _make_mllm_claim(smaller_mllm: str = "") -> Claim:
    note = f" (against {smaller_mllm.rpartition('/')[2]})" if smaller_mllm else ""
    return _make_claim(f"A larger MLLM helps{note}", 9, {"mllm": "Qwen-7B"}, {"mllm": "Qwen-2B"})


def _make_claim(text: str, table: int, first: dict[str, Any], second: dict[str, Any], **shared: Any) -> Claim:
    """The published gain is the difference between the rows of `table` that `first` and `second` select."""
    rows = published(table)
    metric, columns = next((name, group) for name, group in PUBLISHED_COLUMNS.items() if group[0] in rows)

    def get_published_value(where: dict[str, Any]) -> float:
        is_selected = (rows[list(where)] == pd.Series(where)).all(axis=1)
        return round(rows.loc[is_selected, columns].astype(float).mean(axis=1).item(), 2)

    values, source = [get_published_value(side | shared) for side in (first, second)], f"Table {table}, {metric}"
    gain = round(values[0] - values[1], 2)
    return Claim(claim=text, source=source, published=gain, paper_values=values, paper_heading=source)


def _quote_records(experiments: Sequence[Experiment], study: Study) -> list[Record | None]:
    """For each experiment, another notebook's record that holds both of its runs, or None."""
    is_costly_by_path = {experiment.record_path: experiment.is_costly for experiment in experiments}
    records = {
        path: _quote_any_subset(path, study) if is_costly else quoted(path, study)
        for path, is_costly in is_costly_by_path.items()
    }
    check_agreement([record for record in records.values() if record])
    complete_records = []
    for experiment in experiments:
        record = records[experiment.record_path]
        has_both_runs = record and record.find(**experiment.first) and record.find(**experiment.second)
        complete_records.append(record if has_both_runs else None)
    return complete_records


def _quote_any_subset(record_path: str, study: Study) -> Record | None:
    """A record of any seeded subset of the study's queries, since each claim has its own sample size."""
    notebook, _, name = record_path.partition("/")
    if not (results_folder() / f"{record_path}.settings.json").exists():
        return None
    query_count = read_record(results_folder() / notebook, name).about["data"]["queries"]
    return quoted(record_path, study.split(query_count)[1])


def _run_experiments(study: Study, experiments: Sequence[Experiment], is_costly: bool) -> Record:
    systems = {}
    for experiment in experiments:
        if experiment.is_costly == is_costly:
            for changes in (experiment.first, experiment.second):
                name = ", ".join(f"{setting}={value}" for setting, value in changes.items()) or "stt"
                systems[name] = {**changes, "seed": study.seeds[0]} if is_costly else dict(changes)
    return keep("costly_runs" if is_costly else "runs", study.compare(systems), study)
