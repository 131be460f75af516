"""Runs and per-query values that need no model."""

import json
import os

import numpy as np
import pandas as pd

from stt_lib.evaluation.runs import make_run
from stt_lib.types import Ranking
from tests.miniatures import write_image

IMAGE_NAMES = [f"my {number}%.png" for number in range(11)] + [os.fsdecode(b"caf\xe9.png")]


def make_values(recalls, **columns):
    """Per-query values with one query in each group."""
    ids = [str(index) for index in range(len(recalls))]
    return pd.DataFrame({"benchmark": "b", "query": ids, "group": ids, "task": "", "seed": 0, "R@1": recalls} | columns)


def make_run_from(benchmark, rankings, seed=0, **settings):
    record = {"method": "random", "settings": {"seed": seed} | settings, "checkpoints": {}}
    return make_run(benchmark, rankings, [], record)


def make_random_run(benchmark, seed=0, **settings):
    """A run in a random order, with every score tied."""
    rng, rankings = np.random.default_rng(seed), []
    for query in benchmark.queries:
        pool = query.candidates or [item.id for item in benchmark.gallery]
        ids = tuple(rng.permutation([item_id for item_id in pool if item_id not in query.exclude]).tolist())
        subset = tuple(item_id for item_id in ids if item_id in query.subset)
        rankings.append(Ranking(ids[:50], (0.5,) * len(ids[:50]), subset))
    return make_run_from(benchmark, rankings, seed, **settings)


def write_awkward_table(directory):
    """Write 12 images and a table of 20 queries, with names and cells that need escaping. Return the table's path."""
    for seed, name in enumerate(IMAGE_NAMES):
        write_image(directory / name, seed=seed)
    rows = [
        {
            "id": f"edit {index}",
            "reference": IMAGE_NAMES[index % 12],
            "text": f"<script>edit {index}",
            "task": "xxy"[index % 3],
            "targets": [IMAGE_NAMES[(index + step) % 12] for step in range(1, 2 + index % 3)],
            "Kind": "=[a]" if index < 12 else "b",
            "method": "by hand",
            "by@": "me",
        }
        for index in range(20)
    ]
    (directory / "q.json").write_text(json.dumps(rows))
    return directory / "q.json"
