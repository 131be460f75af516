"""Each method against its formula, written out in numpy from the same embeddings."""

import re

import numpy as np
import pytest
from scipy.spatial import geometric_slerp
from scipy.special import log_expit, softmax
from scipy.stats import zscore

from stt_lib.datasets.caption_files import make_caption_key
from stt_lib.inference.models import Models
from stt_lib.methods.registry import METHODS, retrieve
from stt_lib.methods.words import load_words
from stt_lib.support.usage import get_usage, record_usage
from stt_lib.types import Query
from tests.methods.test_compose import normalize_rows
from tests.test_transport import compute_reference_costs


def embed_query(query, features):
    return normalize_rows([features.embed_images([query.reference])[0], features.embed_texts([query.text])[0]])


def compute_basic_scores(query, pool, gallery, models):
    features = models.features
    y, all_images = normalize_rows(features.embed_images(pool)), normalize_rows(features.embed_images(gallery))
    v, t = embed_query(query, features)
    subjects = normalize_rows(features.embed_texts(load_words("subjects")))
    styles = normalize_rows(features.embed_texts(load_words("styles")))
    a, b, centre = subjects - subjects.mean(0), styles - subjects.mean(0), all_images.mean(0)
    values, vectors = np.linalg.eigh(0.8 * a.T @ a / len(a) - 0.2 * b.T @ b / len(b))
    space = vectors[:, values > 1e-6 * values.max()]
    image, text = (
        np.maximum(0, 1 - (y - centre) @ query_embedding / min((all_images - centre) @ query_embedding))
        for query_embedding in (space @ space.T @ (v - centre), t - subjects.mean(0))
    )
    return image * text - 0.1 * (image + text) ** 2


def compute_expected_scores(method, query, pool, gallery, models):
    if method == "basic":
        return compute_basic_scores(query, pool, gallery, models)
    features, settings = models.features, models.settings
    views = normalize_rows(features.embed_views(pool, settings.m))
    y, (v, t) = views[:, 0], embed_query(query, features)

    def embed_captions(prompt):
        return normalize_rows(features.embed_texts(get_usage().captions[make_caption_key(prompt, query)].captions))

    if method == "stt":
        alpha = settings.alpha * settings.transition
        captions = normalize_rows((1 - alpha) * embed_captions("target") + alpha * t)
        if settings.transport == "none":
            return y @ normalize_rows(captions.mean(0))
        directions = {"ct": (1, 1), "forward": (1, 0), "backward": (0, 1)}[settings.transport]
        weights = np.divide(directions, 1 if settings.reduction == "sum" else (settings.k, settings.m))
        return [-weights @ compute_reference_costs(captions, item_views, settings.tau) for item_views in views]
    if method == "stt-plus":
        regions = normalize_rows(features.embed_regions(pool))
        [reference_regions] = normalize_rows(features.embed_regions([query.reference]))
        centred = normalize_rows(reference_regions - reference_regions.mean(0))
        match = zscore(y @ normalize_rows(0.55 * embed_captions("target") + 0.45 * t).mean(0))
        change = zscore(np.sort(regions @ t)[:, -2:].mean(1))
        keep = zscore((regions @ centred.T).max(1).mean(1))
        return match + 5 * log_expit(change) + 2 * log_expit(keep)
    if method == "product":
        return np.maximum(y @ v, 0) * np.maximum(y @ t, 0)
    if method == "ldre":
        c, e = embed_captions("describe"), embed_captions("rewrite")
        d = np.sort(np.maximum(0, c @ y.T - e @ y.T))[:, -5:].sum(1)
        return y @ normalize_rows(softmax(d / max(d.max(), 1e-12) / 0.04) @ e)
    if method == "seize":
        c, e = normalize_rows(embed_captions("describe").mean(0)), normalize_rows(embed_captions("rewrite").mean(0))
        return y @ e + 0.13 * np.maximum(y @ e - y @ c, 0) + 2.1 * np.minimum(y @ e - y @ c, 0)
    if prompt := {"mean-caption": "target", "cirevl": "rewrite", "osrcir": "osrcir"}.get(method):
        return y @ normalize_rows(embed_captions(prompt).mean(0))
    query_embeddings = {"image": v, "text": t, "text+not": t, "image+text": v + t, "slerp": geometric_slerp(v, t, 0.8)}
    return y @ normalize_rows(query_embeddings[method])


OTHER_TESTS = ("compose", "joint", "verify")
ONE_STAGE = [
    name
    for name, method in METHODS.items()
    if name not in OTHER_TESTS and not re.search("captions|video", method.function.__module__)
]
SWITCHES = [
    {"transition": False},
    {"reduction": "sum"},
    *({"transport": value} for value in ("none", "forward", "backward")),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("method", "change"), [*((name, {}) for name in ONE_STAGE), *(("stt", value) for value in SWITCHES)]
)
def test_scores_follow_the_formula(settings, items, method, change, device):
    models = Models(settings.but(rewrites=3, device=device, **change))
    queries = [
        Query(text="red", reference=items[0]),
        Query(text="dog", instruction="add dog", reference=items[1], candidates=tuple(item.id for item in items[2:])),
    ]
    pools = [items, items[2:]]
    with record_usage():
        rankings = retrieve(method, queries, items, models, 99)
        expected_scores = [
            compute_expected_scores(method, query, pool, items, models)
            for query, pool in zip(queries, pools, strict=True)
        ]
    for pool, ranking, scores in zip(pools, rankings, expected_scores, strict=True):
        expected = dict(zip((item.id for item in pool), scores, strict=True))
        tolerance = 0.1 if method in ("stt-plus", "basic") else 1e-3  # standardising magnifies it
        assert dict(zip(ranking.ids, ranking.scores, strict=True)) == pytest.approx(expected, abs=tolerance)
