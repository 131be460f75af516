"""compose on clips, and the video encoder."""

import numpy as np
import pytest
import torch
import transformers as tf
from scipy.linalg import sqrtm
from scipy.special import log_expit
from scipy.stats import zscore

from stt_lib import Index, evaluate, record_usage, search
from stt_lib.inference.models import Models
from stt_lib.media.images import load_frames, load_image
from stt_lib.methods.data import Data
from stt_lib.methods.explain import explain_match
from stt_lib.methods.registry import find_method, retrieve
from stt_lib.methods.words import load_words
from stt_lib.types import Query
from tests.methods.test_compose import normalize_rows


@pytest.mark.parametrize("candidates", [None, ("1.mp4", "4.mp4", "5.mp4")])
def test_scores_follow_the_formula(settings, clips, candidates):
    models = Models(settings.but(frames=6, steady_weight=0.7, mllm="none/none"))
    query = Query(text="jump", reference=clips[0], candidates=candidates)
    with record_usage() as usage:
        [ranking] = retrieve("compose", [query], clips, models, 9)
    assert usage.counts["views embedded"] == 7 * 6, "no regions are needed"
    views = models.features.embed_views(clips, 7).double().numpy()
    means, frames = views[:, 0], views[:, 1:]
    mean_noun = models.features.embed_texts(load_words("subjects")).mean(0)
    text = (models.features.embed_texts(["jump"])[0] - mean_noun).numpy()
    frame_scores = np.sort(normalize_rows(frames) @ text, axis=1)[:, -2:].mean(1)
    motion_covariance = sum(np.cov(clip_frames.T) for clip_frames in frames)
    damping = 3 * motion_covariance.diagonal().mean() * np.eye(len(motion_covariance))
    whitening = np.linalg.inv(sqrtm(motion_covariance + damping))
    projected = normalize_rows((means - means.mean(0)) @ whitening)
    scores = log_expit(zscore(frame_scores)) + 0.7 * log_expit(zscore(projected @ projected[0]))
    expected = {clip.id: score for clip, score in zip(clips, scores, strict=True)}
    assert len(ranking.ids) == len(candidates or clips)
    assert ranking.scores == pytest.approx([expected[name] for name in ranking.ids], abs=0.02)


def test_compose_is_the_default_for_clips_and_its_terms_sum_to_the_score(tiny_settings, settings, clips):
    directory, query = clips[0].path.parent, Query(text="jump", reference=clips[0])
    overrides = {name: value for name, value in tiny_settings.items() if name not in ("k", "m")}
    hits = search(directory, "jump", video=clips[0].path, **overrides)
    assert hits == search(directory, "jump", video=clips[0].path, method="compose", **overrides)
    best = next(clip for clip in clips if clip.path == hits[0].path)
    explanation = explain_match(find_method("compose"), Data([query], Index(clips, Models(settings))), best)
    assert sum(explanation.terms.values()) == pytest.approx(hits[0].score, abs=1e-3)


def test_static_clips_are_ranked(settings, clips):
    [ranking] = retrieve("compose", [Query(text="jump", reference=clips[0])], clips, Models(settings.but(frames=1)), 9)
    assert len(set(ranking.scores)) == 7 and np.isfinite(ranking.scores).all()


def test_the_highest_frame_count_is_ranked(settings, clips):
    query = Query(text="jump", reference=clips[0])
    [ranking] = retrieve("compose", [query], clips[:3], Models(settings.but(frames=100)), 9)
    assert len(ranking.ids) == 3 and np.isfinite(ranking.scores).all()


def test_xclip_gives_the_embeddings_of_transformers(settings, model, clips, items):
    directory, texts = model("XCLIP"), ["a", "a cat"]
    features, oracle = Models(settings.but(encoder=directory)).features, tf.XCLIPModel.from_pretrained(directory)
    videos = [load_frames(clips[0], 4, 64), [load_image(items[0])] * 4, load_frames(clips[1], 4, 64)]
    pixels = tf.VideoMAEImageProcessor.from_pretrained(directory)(videos, return_tensors="pt")["pixel_values"]
    tokenizer = tf.AutoTokenizer.from_pretrained(directory)
    token_ids = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    with torch.no_grad():
        expected_videos = oracle.get_video_features(pixels).pooler_output
        expected_texts = torch.cat([oracle.get_text_features(ids).pooler_output for ids in token_ids])
    actual_videos = features.embed_images([clips[0], items[0], clips[1]])
    assert torch.cosine_similarity(actual_videos, expected_videos).min() > 0.999
    assert torch.cosine_similarity(features.embed_texts(texts), expected_texts).min() > 0.999


@pytest.mark.parametrize("method", ["compose", "stt", "more"])
def test_methods_run_on_xclip(settings, model, root, method):
    run = evaluate("weizmann", method, settings.but(encoder=model("XCLIP"), pool=2), data_root=root)
    assert run.record["counts"]["views embedded"] == 4 * 4 and run.metrics["R@5"] == 100
