"""The claims of the caption-search paper, and the tuned T5 that its notebooks share."""

from dataclasses import replace

from caption_costs import WITH_VISION, footprints
from stt_lib import SttError, Study
from stt_lib.report import Record, keep, published, quoted, read_record, results_folder, tune
from verdict_report import Claim


def with_t5(study: Study) -> Study:
    """Unless the study's settings name a T5, tune one for it, so that no notebook depends on another's run."""
    if not study.benchmark.descriptions:
        raise SttError(f"{study.benchmark.name} has no human captions. Choose one such as coco-captions/val2017.")
    if not study.settings.t5:
        study.settings = study.settings.but(t5=tune(study).name)
    return study


def caption_search_claims(study: Study, timed_queries: int, quote: bool = False) -> list[Claim]:
    """With `quote`, use the other notebooks' records. Whatever is missing is run here, and recorded."""
    accuracy = quoted("20_caption_search/accuracy", study) if quote else None
    if not accuracy:
        accuracy = keep("caption_runs", study.compare(["caption-t5", "text", "caption-sbert", "caption-bm25"]), study)
    timed_systems = ["caption-t5", "text", WITH_VISION]
    costs = quoted("22_caption_efficiency/efficiency", study) if quote else None
    if not costs or not set(timed_systems) <= set(costs.values["system"]):
        measurements = footprints(study.benchmark, timed_systems, study.settings, timed_queries)
        costs = keep("caption_costs", measurements, study, metrics=["ms", *measurements.filter(like=" MB")])
    return _make_claims(accuracy, costs)


def recorded_caption_claims() -> list[Claim]:
    """The same claims from the other notebooks' records alone, whichever code made them. It loads no model."""

    def read_notebook_record(notebook: str, name: str) -> Record:
        return replace(read_record(results_folder() / notebook, name), notebook=notebook)

    accuracy = read_notebook_record("20_caption_search", "accuracy")
    return _make_claims(accuracy, read_notebook_record("22_caption_efficiency", "efficiency"))


def _make_claims(accuracy: Record, costs: Record) -> list[Claim]:
    t5, dual_encoder, with_vision = ({"system": name} for name in ("caption-t5", "text", WITH_VISION))
    table_3, table_4 = (published(number, "captions").set_index("method") for number in (3, 4))
    claims = [
        Claim(
            claim=f"{first} is ahead of {second} on {metric}",
            source="Table 3",
            published=round(100 * (table_3.at[first, column] - table_3.at[second, column]), 1),
            paper_values=[round(100 * table_3.at[name, column], 1) for name in (first, second)],
            paper_heading="Table 3",
            record=accuracy,
            first={"system": f"caption-{first.lower()}"},
            second={"system": f"caption-{second.lower()}"},
            metric=metric,
        )
        for first, second in (("T5", "SBERT"), ("SBERT", "BM25"))
        for metric, column in (("SAR@5", "captions:SAR@5"), ("SmAP@50", "captions:Semantic mAP"))
    ]
    t5_percent = (100 * table_4.iloc[2] / table_4.iloc[0]).round()  # of the dual encoder's value
    claims.append(
        Claim(
            claim="T5 keeps most of the dual encoder's SAR@5",
            source="Table 4",
            published=t5_percent["SAR@5"],
            paper_values=[round(100 * table_4["SAR@5"].iloc[2], 1)],
            paper_heading="Table 4",
            record=accuracy,
            first=t5,
            percent_of=dual_encoder,
            metric="SAR@5",
            unit="percent of the dual encoder's",
        )
    )
    memory_metric = "GPU MB" if "GPU MB" in costs.values else "peak MB"
    savings = [
        ("is quicker than the dual encoder", "ms a query", dual_encoder, "ms"),
        ("needs less memory than the dual encoder with its vision tower", "GPU GB", with_vision, memory_metric),
        ("needs less memory than the dual encoder's text tower alone", "GPU GB", dual_encoder, memory_metric),
    ]
    return claims + [
        Claim(
            claim=f"T5 {predicate}",
            source="Table 4",
            published=100 - t5_percent[column],
            paper_values=table_4[column].iloc[[0, 2]].tolist(),
            paper_heading=f"Table 4, {column}",
            record=costs,
            first=baseline,
            second=t5,
            percent_of=baseline,
            metric=metric,
            unit="percent saved",
            once=metric != "ms",
        )
        for predicate, column, baseline, metric in savings
    ]
