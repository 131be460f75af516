"""Regression tests for results that were wrong without any error."""

import os
from dataclasses import replace

import pytest
import torch

from stt_lib import Benchmark, Item, Query, SttError, evaluate, record_usage
from stt_lib.datasets.caption_files import CaptionRow, dump_captions
from stt_lib.inference.models import Models
from stt_lib.methods.registry import retrieve
from stt_lib.querying import load_prompts
from stt_lib.transport import compute_ot_cost, ot_distance


def write_replay_settings(settings, path, rows):
    """Write `rows` to `path`, and return settings that replay them."""
    path.write_text(dump_captions(rows))
    return settings.but(captions=path)


def test_ldre_is_the_same_with_the_reference_excluded_or_absent(settings, items):
    for item in items:
        query, models = Query(text="red", reference=item, exclude=(item.id,)), Models(settings.but(rewrites=4))
        [excluded] = retrieve("ldre", [query], items, models, 9)
        [absent] = retrieve("ldre", [query], [other for other in items if other != item], models, 9)
        assert excluded.scores == pytest.approx(absent.scores, abs=1e-5)


def test_sinkhorn_warns_once_when_it_has_not_converged(caplog):
    captions, views = torch.randn(2, 5, 8), torch.randn(4, 7, 8)
    ot_distance(captions, views, 0.5)
    assert not caplog.text
    ot_distance(captions, views, 1e-4)
    assert caplog.text.count("did not converge") == 1


def test_sinkhorn_does_not_warn_of_a_slow_pair_whose_cost_is_exact(caplog):
    cosines = torch.tensor([[0.3, 0.1], [0.3, 0.3]]).reshape(2, 1, 2, 1)  # the optimal plan is the diagonal
    assert compute_ot_cost(cosines, 0.01).item() == pytest.approx(0.7, abs=1e-4) and not caplog.text


def test_replay_distinguishes_queries_that_differ_in_narration(settings, items, tmp_path, caplog):
    queries = [
        Query(id=narration, text="red", reference=items[0], narration=narration)
        for narration in ("a dog", "the sea at night")
    ]
    benchmark = Benchmark(name="two", queries=tuple(queries), gallery=tuple(items))
    rows = evaluate(benchmark, "tfr-cvr", settings).captions
    rows = [row.model_copy(update={"captions": [row.narration]}) for row in rows]
    run = evaluate(benchmark, "tfr-cvr", write_replay_settings(settings, tmp_path / "c.jsonl", rows))
    texts = replace(benchmark, queries=tuple(replace(query, text=query.narration) for query in queries))
    assert [r.ids for r in run.rankings] == [r.ids for r in evaluate(texts, "text", settings).rankings]
    legacy_settings = write_replay_settings(
        settings, tmp_path / "old.jsonl", [rows[0].model_copy(update={"narration": ""})]
    )
    assert len(evaluate(benchmark, "tfr-cvr", legacy_settings).rankings) == 2 and "several narrations" in caplog.text


def test_bm25_lists_only_images_that_match(settings, items, tmp_path):
    captions = {item.id: "a dog" if item is items[3] else "the sea" for item in items}
    rows = [
        CaptionRow(prompt="gallery", reference=name, instruction="", captions=[captions[name]]) for name in captions
    ]
    benchmark = Benchmark(name="one", queries=(Query(text="dogs", targets=("0.png",)),), gallery=tuple(items))
    run = evaluate(benchmark, "caption-bm25", write_replay_settings(settings, tmp_path / "c.jsonl", rows))
    assert run.rankings[0].ids == ("3.png",) and run.metrics["R@10"] == 0


def test_a_latin_1_file_name_is_captioned_and_replayed(settings, items, tmp_path):
    name = os.fsdecode(b"caf\xe9.png")
    gallery, models = [Item(name, items[0].path.rename(tmp_path / name))], Models(settings)
    with record_usage() as usage:
        expected = models.querying.gallery_captions(gallery)
    replay_models = Models(write_replay_settings(settings, tmp_path / "c.jsonl", usage.captions.values()))
    assert replay_models.querying.gallery_captions(gallery) == expected


def test_deeply_nested_prompts_are_refused(tmp_path):
    (tmp_path / "p.toml").write_text("a = " + "[" * 5000)
    with pytest.raises(SttError, match="Cannot read the prompts"):
        load_prompts(tmp_path / "p.toml")
