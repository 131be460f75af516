import json
from dataclasses import replace

import pytest
import torch

from stt_lib import evaluate, load_benchmark
from stt_lib.datasets.caption_files import dump_captions
from stt_lib.index.index import Index
from stt_lib.inference.models import Models
from stt_lib.methods.data import Data
from stt_lib.methods.ranking import retrieve
from stt_lib.models.mllms.base import Choice, PromptImage
from stt_lib.models.mllms.local import LocalMllm
from stt_lib.support.usage import record_usage
from stt_lib.types import Query
from stt_lib.video.narration import narrate_targets
from tests.miniatures import write_image


@pytest.fixture
def settings(settings):
    """MoRe as published, without the calibration."""
    return settings.but(trust="full")


@pytest.fixture
def query(clips):
    return Query(text="jump", narration="A man waves.", reference=clips[0], exclude=(clips[0].id,))


def install_judge(monkeypatch, get_probabilities):
    """Replace the MLLM's choices by `get_probabilities(*ids of the candidates)`."""

    def choose(self, prompts, *_):
        clip_ids = [[part.item.id for part in prompt if isinstance(part, PromptImage)][1:] for prompt in prompts]
        yield [Choice(index, get_probabilities(*ids)) for index, ids in enumerate(clip_ids)]

    monkeypatch.setattr(LocalMllm, "choose", choose)


def rank_clips(method, query, clips, settings, **changes):
    return list(retrieve(method, [query], clips, Models(settings.but(**changes)), 99)[0].ids)


def make_data(queries, settings):
    return Data(queries, Index((), Models(settings)))


@pytest.mark.parametrize("candidates", [None, ("0.mp4", "1.mp4", "2.mp4", "4.mp4", "5.mp4", "6.mp4")])
def test_an_oracle_judge_sorts_the_pool_and_leaves_the_rest(settings, clips, query, monkeypatch, candidates):
    install_judge(monkeypatch, lambda first, second: [first > second, first < second, 0, 0])
    query = replace(query, candidates=candidates)
    unjudged = rank_clips("more", query, clips, settings, pool=4, tournament="none")
    assert rank_clips("more", query, clips, settings, pool=4) == sorted(unjudged[:4], reverse=True) + unjudged[4:]
    assert rank_clips("more", query, clips, settings, pool=4, tournament="swiss")[0] == max(unjudged[:4])
    assert rank_clips("more", query, clips, settings, pool=50) == sorted(unjudged, reverse=True)
    assert "0.mp4" not in unjudged


def test_both_orders_cancel_a_position_bias_and_the_run_reports_it(settings, root, monkeypatch):
    install_judge(monkeypatch, lambda *_: [0.1, 0.9, 0, 0])
    benchmark, settings = load_benchmark("weizmann", data_root=root), settings.but(pool=3)
    unjudged = evaluate(benchmark, "more", settings.but(tournament="none"))
    both_orders, one_order = (evaluate(benchmark, "more", settings.but(orders=orders)) for orders in ("both", "one"))
    expected_ids = [ranking.ids for ranking in unjudged.rankings]
    assert [ranking.ids for ranking in both_orders.rankings] == expected_ids
    assert [ranking.ids[::-1] for ranking in one_order.rankings] == expected_ids
    counts = both_orders.record["counts"]
    assert counts["judgements for the second"] == counts["judgements"] == 4 * 6
    assert both_orders.metrics["Rpool@3"] == 100


@pytest.mark.parametrize(("layout", "images_per_clip"), [("grid", 1), ("frames", 2)])
def test_each_clip_is_encoded_once_and_a_rerun_calls_no_model(
    settings, clips, query, monkeypatch, layout, images_per_clip
):
    loaded_digests, load = [], PromptImage.load
    monkeypatch.setattr(PromptImage, "load", lambda self: loaded_digests.append(self.digest) or load(self))
    settings = settings.but(pool=4, clip_layout=layout, mllm_frames=2)
    Models(settings).querying.mllm.clear_image_cache()
    expected = rank_clips("more", query, clips, settings)
    assert len(loaded_digests) == len(set(loaded_digests)) == 5 * images_per_clip
    monkeypatch.setattr(LocalMllm, "load", lambda _: pytest.fail("the model was loaded"))
    assert rank_clips("more", query, clips, settings) == expected


@pytest.mark.parametrize(("weights", "method"), [([1, 0, 0], "image"), ([0, 1, 0], "text")])
def test_one_hot_weights_rank_by_that_similarity(settings, clips, query, monkeypatch, weights, method):
    install_judge(monkeypatch, lambda: weights)
    [narrations] = narrate_targets(make_data([query], settings), "action")
    expected = rank_clips(method, replace(query, text=narrations.target), clips, settings)
    changes = {"selection": "weights", "tournament": "none", "aspects": "action"}
    assert rank_clips("more", query, clips, settings, **changes) == expected


def test_tfr_cvr_reranks_the_closest_clips_by_the_rewritten_narration(settings, clips, query):
    [[rewritten]] = Models(settings).querying.rewrites("rewrite", [query], [[query.narration]])
    by_image = rank_clips("image", query, clips, settings)
    by_text = rank_clips("text", replace(query, text=rewritten), clips, settings)
    expected = sorted(by_image[:3], key=by_text.index) + by_image[3:]
    assert rank_clips("tfr-cvr", query, clips, settings, pool=3) == expected


def test_only_the_named_aspects_and_missing_narrations_are_generated_and_all_replay(settings, query, tmp_path):
    aspects = settings.but(aspects="Entity, scene").aspects
    queries = [query, replace(query, text="sit", instruction="", narration="")]
    with record_usage() as usage:
        narrations = narrate_targets(make_data(queries, settings), aspects)
    assert narrations[0].reference == "A man waves."
    assert [key.instruction for key in usage.captions if key.prompt == "narrate"] == ["sit"]
    expected_prompts = {"narrate", "scene", "entity", "edit_scene", "edit_entity", "fuse:scene+entity"}
    assert {key.prompt for key in usage.captions} == expected_prompts
    (tmp_path / "captions.jsonl").write_text(dump_captions(usage.captions.values()))
    replay_settings = settings.but(captions=tmp_path / "captions.jsonl", mllm="absent/model")
    assert narrate_targets(make_data(queries, replay_settings), aspects) == narrations


def test_compose_selects_the_pool_without_the_mllm(settings, clips, query):
    settings = settings.but(selection="compose", tournament="none", pool=3, mllm="absent/model")
    assert rank_clips("more", query, clips, settings) == rank_clips("compose", query, clips, settings)


def test_the_end_of_a_long_narration_counts(settings):
    features, start = Models(settings).features, "The kitchen is small and has a stove with a pot on it."
    with record_usage() as usage:
        texts = [f"{start} A cook shakes the sieve.", f"{start} A cook drops the lid.", "x" * 500]
        embeddings = features.embed_long_texts(texts)
    expected = features.embed_texts([start, "A cook shakes the sieve."]).sum(0)
    torch.testing.assert_close(embeddings[0], expected / expected.norm())
    assert not torch.equal(embeddings[0], embeddings[1])
    assert not usage.truncated_texts and usage.counts["texts split"] == 3


def test_search_and_tables_take_clips_and_name_a_corrupt_one(stt, flags, clips, tmp_path):
    directory = clips[0].path.parent
    write_image(directory / "cover.jpg")
    (directory / "broken.mov").write_bytes(b"junk")
    command = ["search", directory, "--text", "jump", *flags]
    result = stt(*command, "--video", clips[0].path, "--method", "more", "--set", "pool=2", "--json")
    assert sorted(hit["path"] for hit in json.loads(result.out)) == [str(clip.path) for clip in clips[1:]]
    assert "Skipped broken.mov" in result.err
    assert "is not a clip" in stt(*command, "--video", directory / "cover.jpg").err
    table = tmp_path / "q.csv"
    table.write_text("reference,text,targets,narration\n0.mp4,jump,1.mp4,A man waves.\n")
    assert len(load_benchmark(table, gallery=directory, missing="drop").gallery) == 7
    assert stt("evaluate", table, "--gallery", directory, "--missing", "drop", "--out", tmp_path, *flags).code == 0
