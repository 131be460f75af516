"""What the notebooks share on benchmarks: the setup, the comparison with the paper, and the conclusion."""

import pandas as pd
from IPython.display import HTML

from stt_lib import Study
from stt_lib.report import Estimate, Record, comparison, level, prose, published, scores, tables

ENCODER_NAMES = {"openai-b32": "OpenAI CLIP B/32", "laion-b32": "LAION CLIP B/32", "openai-l14": "OpenAI CLIP L/14"}
PUBLISHED_ENCODERS = {  # as Tables 8 and 12 spell them
    "ViT-B/32": "openai-b32",
    "ViT-B/32 (OpenAI)": "openai-b32",
    "ViT-B-32 (LAION)": "laion-b32",
    "ViT-L/14": "openai-l14",
    "ViT-L/14 (OpenAI)": "openai-l14",
    "ViT-L-14 (LAION)": "laion-l14",
    "ViT-G/14": "laion-g14",
}


def get_encoder_name(encoder: object) -> str:
    return ENCODER_NAMES.get(str(encoder)) or prose.short(str(encoder))


def describe_setup(study: Study, names_encoder: bool = True, names_mllm: bool = True) -> str:
    """The models and the images of `study`, with how they differ from the paper's. It goes beside every figure."""
    mllm = prose.short(study.settings.mllm)
    sentences = [f"The encoder is {get_encoder_name(study.settings.encoder)}."] if names_encoder else []
    if names_mllm:
        sentences.append(f"The MLLM is {mllm}{", far smaller than the paper's 7B" * mllm.startswith('Smol')}.")
    if study.benchmark.name == "genecis/thumbnails":
        sentences.append("The images are 256-pixel thumbnails.")
    return " ".join(sentences)


def read_published_recalls() -> pd.DataFrame:
    """Published R@1 on GeneCIS, with a row for each encoder, system and task, under our names for them."""
    rows = pd.concat([published(8), published(12), published(7, "mcl")])
    rows["encoder"] = rows["encoder"].map(PUBLISHED_ENCODERS).map(get_encoder_name)
    rows["system"] = rows["method"].replace({"STT w/OT": "stt with OT"}).str.replace("STT", "stt")
    rows = rows.melt(["encoder", "system"], list(rows.filter(regex="genecis/.*:R@1")), "task", "published")
    rows["task"] = rows["task"].str.extract("/(.*):")[0]
    return rows.dropna().drop_duplicates(["encoder", "system", "task"])


def describe_published_gap(study: Study, values: pd.DataFrame) -> str:
    """Compare STT's R@1 in `values` with the paper's, as the mean of the same GeneCIS tasks with the same encoder.

    The result is empty if `values` has no STT, or the paper has no comparable value.
    """
    stt_values, published_recall = values[values["system"] == "stt"], get_published_means(study, values).get("stt")
    if stt_values.empty or published_recall is None:
        return ""
    recall = level(stt_values, "R@1")
    if recall.low > published_recall:
        relation = "above"
    elif recall.high < published_recall:
        relation = "below"
    else:
        relation = "not significantly different from"
    tasks = prose.listed([task.replace("_", " ") for task in stt_values["task"].unique()])
    return (
        f"**STT's score is {relation} the published one.** On GeneCIS ({tasks}), its mean R@1 is **{recall}**, "
        f"and the paper's is {published_recall:.1f} with the same encoder."
    )


def get_published_means(study: Study, values: pd.DataFrame) -> dict[str, float]:
    """Each system's published R@1 over the tasks of `values`. Empty unless `study` runs GeneCIS with no caveats."""
    if study.benchmark.name.partition("/")[0] != "genecis" or study.benchmark.caveats:
        return {}
    rows = read_published_recalls()
    rows = rows[(rows["encoder"] == get_encoder_name(study.settings.encoder)) & rows["task"].isin(values["task"])]
    return rows.groupby("system")["published"].mean().to_dict()


def beside_published(study: Study, summary: pd.DataFrame, table: int, name: str, record: Record | None = None) -> HTML:
    """One table if the run followed the paper's exact protocol. Otherwise two, with the reason between them.

    Given the summary's `record`, `stt redraw` can draw the measured table again.
    """
    benchmark, paper = study.benchmark, published(table, as_text=True)
    metric_by_column = {column: column.partition(":")[2] for column in paper if column.startswith(f"{benchmark.name}:")}
    metrics = [metric for metric in benchmark.metrics if "/" not in metric]
    if record:
        measured = scores.table(record, summary["baseline"].iloc[0], name, metrics=metrics)
    else:
        measured = tables.show(tables.readable(summary, metrics), tables.measured(summary), name, summary.round(4))
    if benchmark.caveats or not metric_by_column:
        warning = prose.say(
            f"**The two tables are different tests.** Ours is {benchmark.label}. It compares the methods above with "
            "each other, and says nothing of how they would rank below."
        )
        return HTML(
            measured.data + warning.data + comparison.show_published(table, benchmark.name.partition("/")[0]).data
        )
    published_rows = paper[["encoder", "method", *metric_by_column]].rename(columns=metric_by_column)
    measured_rows = tables.readable(summary, list(metric_by_column.values())).rename_axis("method").reset_index()
    measured_rows["encoder"] = "{model} ({revision})".format(**study.checkpoints[0])
    rows = pd.concat(
        [published_rows.assign(source=f"published, Table {table}"), measured_rows.assign(source="measured")]
    )
    return tables.show(
        rows.set_index("source"), f"{tables.measured(summary)} {paper.attrs['note']}", name, summary.round(4)
    )


def conclusion(study: Study | None, summary: pd.DataFrame | None) -> HTML:
    """The first system's score, and its difference from each other system."""
    if study is None:
        return prose.say("Only published values are shown above.")
    if summary is None:
        is_complete = len(study.benchmark.queries) == study.benchmark.coverage["queries_listed"]
        step = (
            "Upload the submission files to its server." if is_complete else "Run all its queries to get a submission."
        )
        return prose.say(f"{study.benchmark.label} has no public labels, so nothing was scored. {step}")
    first, *others = summary[summary["metric"] == study.metric].to_dict("records")
    score = Estimate(first["value"], first["low"], first["high"])
    gains = {row["system"]: Estimate(-row["gain"], -row["gain_high"], -row["gain_low"]) for row in others}
    return prose.say(
        f"{first['system']} scores **{study.metric} {score}**, where a random ranking scores {study.chance:.1f}.",
        *(prose.versus(first["system"], name, gain) for name, gain in gains.items()),
    )
