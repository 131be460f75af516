"""Diagnostics of MoRe's narrations and judge, and of a video encoder."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from itertools import combinations, permutations
from pathlib import Path

import numpy as np
import pandas as pd
import snowballstemmer
import torch
from torch.nn.functional import normalize

from stt_lib import Benchmark, Data, Index, Models, SttError, record_usage
from stt_lib.report import (
    Comparison,
    Request,
    Run,
    Sampling,
    get_narrations,
    judge_comparisons,
    load_frames,
    make_prompt_fields,
    narrate_targets,
    parse_parameter,
    scan_directory,
)
from timing import use_empty_cache

STOP_WORDS = set("a an the same but with of to in on and it is make do doing person instead".split())
FRAME_SIDE = 1024
TIE_TOLERANCE = 1e-6  # the mean of the same frames in another order differs by rounding


def narration_record(benchmark: Benchmark, models: Models, pool: int) -> pd.DataFrame:
    """A row for each query, with its texts, and with a column for each check that is 100 if it passes and else 0.

    A text or a clip *finds* a clip if that is among its `pool` nearest neighbours.
    """
    data, rows = Data(benchmark.queries, Index(benchmark.gallery, models)), []
    ids = pd.Index([item.id for item in benchmark.gallery])
    for row, (query, narrations) in enumerate(
        zip(data.queries, narrate_targets(data, data.settings.aspects), strict=True)
    ):
        query_data = data.only([row])
        narration_embeddings = query_data.embed([narrations.reference, narrations.target], whole=True)
        embeddings = torch.cat([narration_embeddings, query_data.references, query_data.edits])
        names = ["the reference's narration", "the target's narration", "the reference", "the text"]
        cosines = pd.DataFrame(query_data.cosine(embeddings).T.numpy(), ids, names)
        checks = {
            "the target's narration keeps the text's words": _stem_words(query.text) <= _stem_words(narrations.target),
            "the reference's narration finds the reference": query.reference.id in cosines[names[0]].nlargest(pool),
        }
        for name in ("the reference", "the text", "the target's narration"):
            neighbours = cosines.loc[query_data.allowed[0].numpy(), name].nlargest(pool)
            checks[f"{name} finds the target"] = neighbours.index.isin(query.targets).any()
        texts = {"edit": query.text, "narration": narrations.reference, "target's narration": narrations.target}
        percentages = {name: 100.0 * passed for name, passed in checks.items()}
        rows.append({"query": query.id, "group": query.group} | texts | percentages)
    return pd.DataFrame(rows).assign(benchmark=benchmark.label, system="more", task="")


def judge_record(run: Run, models: Models) -> pd.DataFrame:
    """A row for each pair of clips in a pool, judged in both orders. A random judge scores 50 in every column.

    `right` is whether the two orders together prefer the target. It is NaN unless exactly one of the two is a target.
    """
    data, comparisons, labels = Data(run.benchmark.queries, Index(run.benchmark.gallery, models)), [], []
    items = {item.id: item for item in data.gallery}
    for query, narration, ranking in zip(data.queries, get_narrations(data), run.rankings, strict=True):
        for first, second in combinations(sorted(ranking.ids[: models.settings.pool]), 2):
            comparisons.append(Comparison(query, narration, items[first], items[second]))
            truth = (first in query.targets) - (second in query.targets)
            labels.append({"query": f"{query.id} {first} {second}", "group": query.group, "truth": truth})
    if not comparisons:
        raise SttError(f"With pool={models.settings.pool}, there are no pairs to judge. Raise it.")

    def compute_margins(ordered: Sequence[Comparison]) -> np.ndarray:
        probabilities = judge_comparisons(ordered, data, orders="one")
        return probabilities[:, 0] - probabilities[:, 1]

    margins, swapped_margins = compute_margins(comparisons), compute_margins([pair.swap() for pair in comparisons])
    values = pd.DataFrame(labels).assign(benchmark=run.benchmark.label, system="judge", task="")
    truth = values.pop("truth")
    values["right"] = np.where(truth, 50 + 50 * truth * np.sign(margins - swapped_margins), np.nan)
    values["prefers the first position"] = 50 + 25 * (np.sign(margins) + np.sign(swapped_margins))
    values["orders agree"] = 100.0 * (margins * swapped_margins < 0)
    return values


def time_judging(run: Run, models: Models, pool: int, plain_pairs: int) -> pd.DataFrame:
    """Seconds per pair for the first query's top `pool` clips in both orders, on an empty cache.

    The baseline is one `generate` call of one token for each pair. Those calls share no work, so `plain_pairs` of them
    are timed.
    """
    mllm, query, index = models.querying.mllm, run.benchmark.queries[0], Index(run.benchmark.gallery, models)
    if not hasattr(mllm, "generate_with_transformers"):
        raise SttError("Only a local MLLM can be timed against `generate`. Set timed_pool to 0 for a server.")
    if pool < 2 or plain_pairs < 1:
        raise SttError(f"timed_pool must be at least 2 and plain_pairs at least 1, not {pool} and {plain_pairs}.")
    [narration] = get_narrations(Data([query], index))
    clips = [index.items[index.columns[item_id]] for item_id in run.rankings[0].ids[:pool]]
    comparisons = [Comparison(query, narration, first, second) for first, second in permutations(clips, 2)]
    prompts = models.querying.build_prompts("judge", **make_prompt_fields(comparisons[:plain_pairs]))
    mllm.load()
    mllm.clear_image_cache()
    with use_empty_cache(index) as cold_index, record_usage() as usage:
        judge_comparisons(comparisons, Data([query], cold_index), orders="one")
        with usage.time_stage("baseline"):
            list(
                mllm.generate_with_transformers(
                    [Request(prompt, (0,)) for prompt in prompts], Sampling(0, 1, 1, max_tokens=1)
                )
            )
    rows = [
        ("one generate call a pair", len(prompts), usage.seconds["baseline"] / len(prompts)),
        ("shared frames and prefixes", len(comparisons), usage.seconds["judging"] / len(comparisons)),
    ]
    return pd.DataFrame(rows, columns=["way", "pairs timed", "seconds a pair"])


def direction_record(directory: str | Path, actions: Mapping[str, Sequence[str]] | str, models: Models) -> pd.DataFrame:
    """Embed each clip forward and reversed. `actions` maps a file name pattern to the texts of those two directions.

    `right` is 100 if the two directions match their own texts better than each other's, and 50 for a tie.
    """
    actions = parse_parameter("directions", actions, dict[str, tuple[str, str]])
    encoder, rows = models.features.encoder, []
    for item in scan_directory(directory, "clips"):
        if texts := next((texts for pattern, texts in actions.items() if fnmatch(item.path.name, pattern)), None):
            [digest] = models.file_metadata.get_digests([item])
            frames = load_frames(item, models.features.frames, FRAME_SIDE)
            inputs = [encoder.prepare_views(frame, digest, [0])[0] for frame in frames]
            embeddings = torch.stack([encoder.embed_clip(order).double().cpu() for order in (inputs, inputs[::-1])])
            forward, backward = normalize(normalize(embeddings, dim=-1).mean(1), dim=-1)
            forward_text, backward_text = models.features.embed_texts(texts).double()
            margin = float((forward - backward) @ (forward_text - backward_text))
            right = 50.0 if abs(margin) < TIE_TOLERANCE else 100.0 * (margin > 0)
            rows.append({"query": item.id, "group": item.id, "right": right, "cosine": float(forward @ backward)})
    if not rows:
        raise SttError(f"No clip in {directory} has a name like {' or '.join(actions)}. Change the patterns.")
    return pd.DataFrame(rows).assign(benchmark=Path(directory).name, system=encoder.get_identity()["model"], task="")


def _stem_words(text: str) -> set[str]:
    return set(snowballstemmer.stemmer("english").stemWords(set(re.findall(r"\w+", text.lower())) - STOP_WORDS))
