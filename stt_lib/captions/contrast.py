"""One query's lexical and semantic results, side by side: the paper's Figure 4."""

from collections.abc import Sequence

import pandas as pd

from stt_lib.inference.models import Models
from stt_lib.methods.registry import retrieve
from stt_lib.types import Item, Query


def words_against_meaning(
    query: Query, gallery: Sequence[Item], models: Models, semantic: str, top: int
) -> pd.DataFrame:
    """The `top` images of BM25 and of the method `semantic`, with their ranks, scores and captions."""
    columns = {}
    for label, method in (("semantic", semantic), ("lexical", "caption-bm25")):
        [ranking] = retrieve(method, [query], gallery, models, len(gallery))
        scores = pd.Series(ranking.scores, ranking.ids)
        columns[f"{label} rank"] = scores.rank(ascending=False, method="max").astype(int)
        columns[f"{label} score"] = scores
    table = pd.concat(columns, axis=1)
    table["captions"] = pd.Series(models.querying.gallery_captions(gallery), [item.id for item in gallery])
    lexical_matches = columns["lexical score"].index[columns["lexical score"] > 0]
    return table[(table["semantic rank"] <= top) | table.index.isin(lexical_matches[:top])]
