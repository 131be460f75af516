"""test_methods.py checks the formula of stt-plus."""

from dataclasses import replace

import pytest
import torch

from stt_lib import Index, Models, Query, record_usage
from stt_lib.methods.data import Data
from stt_lib.methods.queries import embed_text_pairs
from stt_lib.methods.registry import retrieve
from stt_lib.storage.store import Cache


def test_an_empty_text_is_embedded_as_zeros(settings, items):
    models = Models(settings)
    red, dog = models.features.embed_texts(["red", "dog"])
    data = Data([Query(text="red", reference=items[0])], Index(items, models))
    expected = torch.stack([red, dog, 0 * red, dog]).view(2, 2, -1)
    torch.testing.assert_close(embed_text_pairs(data, [("red", "dog"), ("", "dog")]), expected, atol=1e-3, rtol=0)


def test_the_negative_text_is_subtracted_unless_removal_weight_is_zero(settings, items):
    features, query = Models(settings).features, Query(text="red, no dog", reference=items[0])
    red, dog, whole_text = features.embed_texts(["red", "dog", "red, no dog"])
    for weight, embedding in ((0.4, red - 0.4 * dog), (0, whole_text)):
        models = Models(settings.but(alpha=1, change_weight=0, keep_weight=0, removal_weight=weight))
        expected = (features.embed_images(items) @ embedding).argsort(descending=True)
        assert retrieve("stt-plus", [query], items, models, 8)[0].ids == tuple(items[index].id for index in expected)


def test_only_the_shortlist_is_reranked_and_an_excluded_image_has_no_effect(settings, items):
    query = Query(text="red", reference=items[0], exclude=(items[0].id,))

    def rank_gallery(query, gallery=items, **changes):
        return retrieve("stt-plus", [query], gallery, Models(settings.but(**changes)), 8)[0]

    first_stage, reranked = rank_gallery(query, change_weight=0, keep_weight=0), rank_gallery(query, checked=4)
    assert reranked.ids[4:] == first_stage.ids[4:] and len(reranked.ids) == 7
    without_reference = rank_gallery(query, items[:0:-1], checked=4)
    for ranking in (without_reference, rank_gallery(replace(query, candidates=first_stage.ids[:4]))):
        assert ranking.ids[:4] == reranked.ids[:4]
        assert ranking.scores[:4] == pytest.approx(reranked.scores[:4], abs=1e-3)
    assert rank_gallery(query, items[:1]).ids == () and rank_gallery(query, items[:2]).ids == (items[1].id,)


def test_one_encoder_pass_per_image_serves_later_runs_and_other_methods(settings, items):
    for method, expected_count in (("stt-plus", 8), ("stt-plus", 0), ("slerp", 0)):
        with record_usage() as usage:
            retrieve(method, [Query(text="red", reference=items[0])], items, Models(settings), 3)
        assert usage.counts["views embedded"] == expected_count


def test_ranking_clips_does_not_overwrite_their_frame_embeddings(settings, clips, tmp_path):
    models = Models(settings)
    assert len(retrieve("stt-plus", [Query(text="red", reference=clips[0])], clips, models, 9)[0].ids) == 7
    expected = Models(settings, Cache(tmp_path / "other")).features.embed_views(clips, 3)
    assert models.features.embed_views(clips, 3).equal(expected)
