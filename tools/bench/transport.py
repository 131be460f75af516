"""Conditional transport on random unit vectors: exact against the bare product, and a shortlist against exact."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import normalize

from stt_lib import Item, Query
from stt_lib.index.index import Index
from stt_lib.inference.image_features import Views
from stt_lib.methods.data import Data
from stt_lib.methods.stt import score_in_two_stages
from stt_lib.transport import compute_ct_cost, ct_distance
from tools.bench.measurement import Job, Row, measure_seconds


def measure_transport(job: Job) -> Iterator[Row]:
    """Both jobs are below the size from which the loop is compiled."""
    for query_count, image_count in (256, job.scale_count(4_000)), (256, job.scale_count(20_000)):
        yield _measure_job(query_count, image_count)


def _measure_job(query_count: int, image_count: int) -> Row:
    captions, views = _create_embeddings(query_count, image_count)
    rows, columns = captions.flatten(0, 1), views.flatten(0, 1).float()

    def multiply_tiles() -> None:
        for tile in columns.split(2048):
            rows @ tile.T

    seconds = measure_seconds(multiply_tiles, lambda: ct_distance(captions, views, 0.001), repeats=2)
    baseline, ours = (1000 * value / query_count for value in seconds)
    return Row(f"Exact CT, {query_count} queries x {image_count:,} images", baseline, ours, "ms a query", None, 1.5)


def measure_shortlist(job: Job) -> Iterator[Row]:
    """The gallery's views and their means are in memory already."""
    image_count, depth = job.scale_count(100_000), job.scale_count(1_000)
    captions, views = _create_embeddings(1, image_count)
    index = Index([Item(str(column), Path(f"{column}.jpg")) for column in range(image_count)], job.create_models(m=10))
    index.memoize("views", lambda: Views(views))
    index.memoize(("mean views", 10), lambda: normalize(views.mean(1, keepdim=True), dim=-1))
    run_query = partial(
        score_in_two_stages, Data([Query(text="any")], index), captions, partial(compute_ct_cost, tau=0.001)
    )
    baseline, ours = measure_seconds(partial(run_query, image_count), partial(run_query, depth), repeats=3)
    yield Row(f"One query on {image_count:,} images, by a shortlist of {depth:,}", baseline, ours, "s", 20)


def _create_embeddings(query_count: int, image_count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return captions [query_count, 5, 768] in float32, and views [image_count, 10, 768] in float16."""
    torch.manual_seed(0)
    views = torch.empty(image_count, 10, 768, dtype=torch.float16)
    for block in views.split(1024):
        block.copy_(normalize(torch.randn(block.shape), dim=-1))
    return normalize(torch.randn(query_count, 5, 768), dim=-1), views
