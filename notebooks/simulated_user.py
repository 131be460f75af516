"""A simulated user who pages through results and gives relevance feedback, and the updates that it compares."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from stt_lib import Data, Index, Study
from stt_lib.report import (
    MethodSpec,
    apply_feedback,
    compute_metric,
    compute_normal_scores,
    compute_rocchio_direction,
    describe_query,
    rank_scores,
)

PAGE_SIZE = 10
UNSEEN_MAP, FOUND_TARGETS = "mAP@10/unseen", "Found@pages"

type Update = Callable[..., Tensor]
"""New scores [Q, N] from: data, the initial scores, each query's judged embeddings [L, d], and their relevance [L]."""


def keep_scores(data: Data, scores: Tensor, judged: Sequence[Tensor], is_relevant: Sequence[Tensor]) -> Tensor:
    return scores


def apply_rocchio(
    data: Data,
    scores: Tensor,
    judged: Sequence[Tensor],
    is_relevant: Sequence[Tensor],
    weight: float = 8,
    unlike: float = 0.3,
) -> Tensor:
    """Rocchio's update on centred embeddings: toward the relevant images, and by `unlike` away from the rest."""
    centre = data.typical.mean(0)
    pairs = zip(judged, is_relevant, strict=True)
    directions = torch.stack([compute_rocchio_direction(rows - centre, mask, unlike) for rows, mask in pairs])
    return compute_normal_scores(scores) + weight * directions @ normalize(data.pictures - centre, dim=-1).T


def apply_search_feedback(
    data: Data, scores: Tensor, judged: Sequence[Tensor], is_relevant: Sequence[Tensor], **weights: float
) -> Tensor:
    """What `like` and `unlike` do in a search."""
    return sum(apply_feedback(data, scores, judged, is_relevant, **weights).values())


UPDATES: dict[str, Update] = {"marks": apply_search_feedback, "Rocchio": apply_rocchio, "paging": keep_scores}


class SimulatedUser:
    """For each query of a study, views a page of results, judges it, and requests the next page.

    Without a `judge`, the labels give the relevance of every image on the page. With a `judge`, which is an encoder,
    the user marks only the image that is closest to the target under it. A page is at most a tenth of the gallery.
    """

    def __init__(self, study: Study, method: MethodSpec = "compose", judge: str | None = None) -> None:
        self.benchmark = benchmark = study.benchmark
        self.page_size = max(1, min(PAGE_SIZE, len(benchmark.gallery) // 10))
        with study.toolkit() as models:
            self._data = data = Data(benchmark.queries, Index(benchmark.gallery, models))
            self._initial_scores, self._embeddings = data.scores(method).double(), data.pictures
            self._similarity_to_target = None
            if judge:
                embeddings = data.using(judge).pictures
                target_columns = [data.columns[query.targets[0]] for query in data.queries]
                self._similarity_to_target = embeddings[target_columns] @ embeddings.T

    def compute_values(self, update: str | Update, rounds: int = 5, **parameters: Any) -> pd.DataFrame:
        """A row for each query and each `round` of feedback, from 0. A round is scored on the page that follows it.

        Its mAP@10 counts only unseen images and targets. Found@pages is the percentage of targets shown so far.
        """
        name, function = (update, UPDATES[update]) if isinstance(update, str) else (update.__name__, update)
        data, scores, rows = self._data, self._initial_scores, []
        is_seen = torch.zeros_like(scores, dtype=torch.bool)
        feedback: list[dict[int, bool]] = [{} for _ in data.queries]
        for round_number in range(rounds + 1):
            if round_number:
                judged = [self._embeddings[list(judgements)] for judgements in feedback]
                is_relevant = [torch.tensor(list(judgements.values())) for judgements in feedback]
                scores = function(data, self._initial_scores, judged, is_relevant, **parameters)
            rankings = rank_scores(data, scores.masked_fill(is_seen, -math.inf), PAGE_SIZE, threshold=-math.inf)
            for row, (query, ranking) in enumerate(zip(data.queries, rankings, strict=True)):
                unseen = [target for target in query.targets if not is_seen[row, data.columns[target]]]
                precision = compute_metric("mAP@10", replace(query, targets=unseen), ranking) if unseen else math.nan
                page = [data.columns[item_id] for item_id in ranking.ids[: self.page_size]]
                is_seen[row, page] = True
                recall = is_seen[row, [data.columns[target] for target in query.targets]].double().mean().item()
                labels = describe_query(self.benchmark, query) | {"system": name, "round": round_number}
                rows.append(labels | {UNSEEN_MAP: 100 * precision, FOUND_TARGETS: 100 * recall})
                feedback[row] |= self._judge_page(row, page)
        return pd.DataFrame(rows).assign(**parameters)

    def sweep_parameters(self, update: str | Update, rounds: int, grid: Mapping[str, Sequence[Any]]) -> pd.DataFrame:
        """The values at every combination of the update's parameters, each in a column of its name."""
        points = (dict(zip(grid, point, strict=True)) for point in product(*grid.values()))
        return pd.concat([self.compute_values(update, rounds, **point) for point in points], ignore_index=True)

    def _judge_page(self, row: int, page: list[int]) -> dict[int, bool]:
        if self._similarity_to_target is None:
            return {column: self._data.gallery[column].id in self._data.queries[row].targets for column in page}
        return {page[self._similarity_to_target[row, page].argmax()]: True} if page else {}
