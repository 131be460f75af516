"""Set-to-set costs for queries that each rank their own candidates, as in GeneCIS."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from stt_lib.support.tiling import Cost, compute_paired_distance, compute_set_distance

_MAX_GATHERED_CANDIDATES = 64  # up to here, gathering each query's candidates beats scoring a shared list
_PAIRS_PER_BATCH = 512


def compute_candidate_costs(
    embeddings: Tensor,
    views: Tensor,
    candidate_columns: Sequence[Tensor | None],
    cost: Cost,
    products: torch.dtype | None,
) -> Tensor:
    """Costs [Q, N] between `embeddings` [Q, K, d] and `views` [N, M, d].

    A query's `candidate_columns` of None stand for all N. A column that is not a candidate gets the row's maximum.
    """
    if all(columns is None for columns in candidate_columns):
        return compute_set_distance(embeddings, views, cost, products).cpu()
    all_columns, costs = torch.arange(len(views)), torch.empty(len(embeddings), len(views))
    column_lists = [all_columns if columns is None else columns for columns in candidate_columns]

    def store_costs(rows: Tensor, columns: Tensor, values: Tensor) -> None:
        values = values.cpu()
        costs[rows] = values.amax(1, keepdim=True).repeat(1, len(views)).scatter_(1, columns, values)

    rows_by_count, rows_by_list = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for row, columns in enumerate(column_lists):
        if columns is not all_columns and len(columns) <= _MAX_GATHERED_CANDIDATES:
            rows_by_count[len(columns)].append(row)
        else:
            rows_by_list[id(columns)].append(row)
    for count, group in rows_by_count.items():
        for rows in torch.tensor(group).split(_PAIRS_PER_BATCH // count):
            columns = torch.stack([column_lists[row] for row in rows])
            store_costs(rows, columns, compute_paired_distance(embeddings[rows], views[columns], cost))
    for group in rows_by_list.values():
        rows, columns = torch.tensor(group), column_lists[group[0]]
        values = compute_set_distance(embeddings[rows], views[columns], cost, products)
        store_costs(rows, columns.expand(len(rows), -1), values)
    return costs
