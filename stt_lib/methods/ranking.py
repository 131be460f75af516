"""From scores to rankings. Candidates, exclusions, ties and shortlists are handled here, once for every method."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from stt_lib.errors import SttError
from stt_lib.index.index import Index
from stt_lib.inference.models import Models
from stt_lib.methods.data import Data
from stt_lib.methods.method import Method, MethodSpec, Scored, find_method
from stt_lib.support.progress import make_progress_bar
from stt_lib.support.usage import get_usage
from stt_lib.types import Item, Query, Ranking

_PAIRS_PER_BLOCK = 20_000_000  # pairs of a query and an item
_CUSTOM_PAIRS_PER_BLOCK = 4_000_000  # fewer for a user's function, which may hold K x M numbers for each


def retrieve(
    method: MethodSpec, queries: Sequence[Query], gallery: Sequence[Item], models: Models, top: int
) -> list[Ranking]:
    """The best `top` items of `gallery` for each query."""
    return rank_queries(find_method(method), Data(queries, Index(gallery, models)), top)


def rank_queries(method: Method, data: Data, top: int, threshold: float | None = None) -> list[Ranking]:
    """Each query's best `top` items, without those that score no more than `threshold`."""
    blocks = score_queries(method, data)
    return [ranking for block, scored in blocks for ranking in rank_scores(block, scored.scores, top, threshold)]


def score_queries(method: Method, data: Data) -> Iterator[tuple[Data, Scored]]:
    """Run `method` on one block of queries at a time, so that memory stays bounded."""
    pair_count = _CUSTOM_PAIRS_PER_BLOCK if method.source_hash else _PAIRS_PER_BLOCK
    block_size = max(1, pair_count // len(data.gallery))
    with get_usage().time_stage("ranking"), make_progress_bar("Ranking", len(data.queries), "queries") as bar:
        for start in range(0, len(data.queries), block_size):
            rows = range(len(data.queries))[start : start + block_size]
            try:
                scored = method.run(data.only(rows))
            except torch.OutOfMemoryError:
                raise SttError("The GPU has too little memory for a batch of one. Choose smaller models.") from None
            yield data.only(rows), scored
            bar.update(len(rows))


def rank_scores(data: Data, scores: Tensor, top: int, threshold: float | None = None) -> list[Ranking]:
    """Scores [Q, N] as rankings of length `top`, without the items that score no more than `threshold`."""
    check_no_nan(scores)
    rankings, gallery, columns = [], data.gallery, data.columns
    top_columns = select_top_columns(data, scores, top, threshold)
    for query, row, best in zip(data.queries, scores.numpy(), top_columns, strict=True):
        subset = [columns[name] for name in query.subset if name in columns and name in (query.candidates or columns)]
        subset = _sort_columns(query, np.array(subset, int), row, columns).tolist() if subset else []
        ids = tuple([gallery[column].id for column in best.tolist()])
        rankings.append(Ranking(ids, tuple(row[best.numpy()].tolist()), tuple(gallery[column].id for column in subset)))
    return rankings


def check_no_nan(scores: Tensor) -> None:
    if scores.isnan().any():
        raise SttError("Some scores are NaN. Try precision=float32 and the default tau.")


def select_top_columns(data: Data, scores: Tensor, top: int, threshold: float | None = None) -> list[Tensor]:
    """The columns of each query's best `top` items, in order, among those that it ranks."""
    top_columns, all_columns = [], np.arange(len(data.gallery))
    for query, candidates, row in zip(data.queries, data.candidate_columns, scores.numpy(), strict=True):
        columns, values = (all_columns, row) if candidates is None else (candidates.numpy(), row[candidates.numpy()])
        depth = top + len(query.exclude)
        if len(columns) > depth:
            columns = columns[values >= np.partition(values, -depth)[-depth]]
        if len(columns) > 2 * depth + len(query.targets):  # a large tie, such as BM25's zeros, is truncated
            tied = np.sort(columns[row[columns] == row[columns].min()])
            columns = columns[~np.isin(columns, tied[depth + len(query.targets) :])]
        best = _sort_columns(query, columns, row, data.columns)[:top]
        top_columns.append(torch.from_numpy(best if threshold is None else best[row[best] > threshold]))
    return top_columns


def _sort_columns(query: Query, columns: np.ndarray, scores: np.ndarray, column_by_id: dict[str, int]) -> np.ndarray:
    """Best first, without the exclusions. A tie never favours a target, and least of all the main one."""

    def make_mask(ids: Sequence[str]) -> np.ndarray:
        if not ids:
            return np.zeros(len(columns), bool)
        return np.isin(columns, [column_by_id.get(item_id, -1) for item_id in ids])

    order = np.lexsort((columns, make_mask(query.targets[:1]), make_mask(query.targets), -scores[columns]))
    return columns[order[~make_mask(query.exclude)[order]]]


def rescore(
    data: Data,
    first: Tensor,
    top: int,
    second: Callable[[Data, int, Tensor], Tensor | dict[str, Tensor]],
    threshold: float | None = None,
) -> Scored:
    """Each query's best `top` by the scores `first` get the scores of `second`. The rest follow in their first order.

    `second` is given the data of one query with its shortlist as the gallery, the query's row, and the shortlist's
    columns [n]. It returns scores [n], or a dict of the terms that add up to them.
    """
    if threshold is not None:  # what does not match at all stays unranked
        first = first.masked_fill(first <= threshold, -math.inf)
    shortlists, second_scores, terms = select_top_columns(data, first, top, threshold), [], {}
    for row, shortlist in enumerate(shortlists):
        result = second(data.only([row], shortlist), row, shortlist) if len(shortlist) else torch.zeros(0)
        second_scores.append(result if isinstance(result, Tensor) else sum(result.values(), torch.zeros(())))
        if isinstance(result, dict) and len(shortlists) == 1:  # terms are large, and only one query is ever explained
            blank = torch.full(first.shape, torch.nan)
            terms = {name: blank.index_copy(1, shortlist, term[None].float()) for name, term in result.items()}
    return Scored(merge_reranked(data, first, shortlists, second_scores), terms)


def merge_reranked(
    data: Data, first_scores: Tensor, shortlists: Sequence[Tensor], second_scores: Sequence[Tensor]
) -> Tensor:
    """Scores [Q, N] in which each query's shortlist leads, with its second scores. The rest keep their order.

    The first scores break a tie in a shortlist. A second score of minus infinity ranks last of all.
    """
    scores = first_scores.to(torch.float64, copy=True)
    rows = zip(scores.numpy(), data.allowed.numpy(), shortlists, second_scores, strict=True)
    for row, allowed, shortlist, shortlist_scores in rows:
        columns, second = shortlist.numpy(), shortlist_scores.double().numpy()
        order = np.lexsort((-row[columns], -second))
        columns, second, first = columns[order], second[order], row[columns[order]]
        is_finite, is_rest = second > -math.inf, allowed & (row > -math.inf)
        is_rest[columns] = False
        if is_finite.any() and is_rest.any():
            lowest = second[is_finite][-1]
            scale = max(1, abs(lowest) * 1e-4)  # beside huge scores, small differences would be rounded away
            row[:] = lowest + scale * (row - row.max(where=is_rest, initial=-math.inf) - 1)
        if not is_finite.all():
            second[~is_finite] = min(row.min(where=is_rest, initial=0), second.min(where=is_finite, initial=0)) * 2 - 1
        row[columns] = _break_ties(second, first)
    return scores


def _break_ties(scores: np.ndarray, tie_breakers: np.ndarray) -> np.ndarray:
    """Make sorted `scores` strictly decreasing where `tie_breakers` differ, by the smallest representable steps."""
    is_equal = scores[1:] == scores[:-1]
    if is_equal.any():
        stays_tied = is_equal & (tie_breakers[1:] == tie_breakers[:-1])
        for rank in range(1, len(scores)):
            previous = scores[rank - 1]
            scores[rank] = previous if stays_tied[rank - 1] else min(scores[rank], np.nextafter(previous, -math.inf))
    return scores


def standardised(scores: Tensor, allowed: Tensor | None = None) -> Tensor:
    """Each row as z-scores over its `allowed` columns, so that scores on different scales can be added.

    Minus infinity stays minus infinity, and counts for neither the mean nor the deviation.

    >>> standardised(torch.tensor([[1.0, 3.0, -torch.inf]]))
    tensor([[-1.,  1., -inf]])
    """
    counted = scores.masked_fill(~scores.isfinite() if allowed is None else ~(scores.isfinite() & allowed), torch.nan)
    mean = counted.nanmean(1, keepdim=True).nan_to_num()
    deviation = (counted - mean).square().nanmean(1, keepdim=True).nan_to_num().sqrt()
    return (scores - mean) / deviation.clamp_min(1e-6)


def standardise_by_sample(scores: Tensor, sample_scores: Tensor) -> Tensor:
    """Each row of `scores` as z-scores, by the mean and the standard deviation of that row of `sample_scores`."""
    deviation, mean = torch.std_mean(sample_scores, dim=1, correction=0, keepdim=True)
    return (scores - mean) / deviation.clamp_min(1e-4)
