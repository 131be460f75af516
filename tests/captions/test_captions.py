import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from scipy.stats import rankdata, zscore
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity

from stt_lib import SttError, configure, evaluate, load_benchmark, record_usage, search
from stt_lib.captions import t5_tuning
from stt_lib.datasets.caption_files import CaptionRow, dump_captions
from stt_lib.evaluation.evaluator import add_semantic_labels
from stt_lib.evaluation.metrics import compute_metric
from stt_lib.inference.models import Models
from stt_lib.methods.registry import retrieve
from stt_lib.models.mllms.local import LocalMllm
from stt_lib.querying import clean_caption
from stt_lib.types import Query, Ranking

CAPTION_LISTS = [
    ["2 dogs", "a dog"],
    ["3 dogs"],
    ["no dog"],
    ["a cat", "a kitten"],
    ["a red bus"],
    ["a bus"],
    ["rain"],
    ["snow"],
]


@pytest.fixture
def replay_settings(settings, items, model, tmp_path):
    """Settings under which the gallery has the captions above."""
    rows = (
        CaptionRow(prompt="gallery", reference=i.id, instruction="", captions=c)
        for i, c in zip(items, CAPTION_LISTS, strict=True)
    )
    (tmp_path / "captions.jsonl").write_text(dump_captions(rows))
    return settings.but(captions=tmp_path / "captions.jsonl", t5=model("T5"))


def get_scores(method, text, items, settings):
    [ranking] = retrieve(method, [Query(text=text)], items, Models(settings), 99)
    return np.array([dict(zip(ranking.ids, ranking.scores, strict=True))[item.id] for item in items])


@pytest.mark.portable
def test_bm25_follows_lucenes_formula_and_keeps_small_words(replay_settings, items):
    documents = [" ".join(captions).replace("dogs", "dog").split() for captions in CAPTION_LISTS]
    mean = np.mean([len(words) for words in documents])

    def compute_weight(word, words):
        n, count = sum(word in other for other in documents), words.count(word)
        return math.log(1 + (8 - n + 0.5) / (n + 0.5)) * count / (count + 1.5 * (0.25 + 0.75 * len(words) / mean))

    for small, best in (("2", 0), ("no", 2)):
        actual = get_scores("caption-bm25", f"{small.upper()} Dogs, zyxx!", items, replay_settings)
        assert actual == pytest.approx(
            [compute_weight(small, words) + compute_weight("dog", words) for words in documents], abs=1e-5
        )
        assert actual.argmax() == best


@pytest.mark.parametrize(
    ("method", "architecture", "loader"),
    [("caption-sbert", "Bert", tf.BertModel), ("caption-t5", "T5", tf.T5EncoderModel)],
)
def test_dense_scores_are_cosines_with_the_mean_caption(replay_settings, items, model, method, architecture, loader):
    encoder, tokenizer = (
        loader.from_pretrained(model(architecture)),
        tf.AutoTokenizer.from_pretrained(model(architecture)),
    )

    def normalize(vector):
        return vector / vector.norm()

    def embed(text):
        return normalize(encoder(tokenizer(text, return_tensors="pt").input_ids).last_hidden_state[0].mean(0).detach())

    expected = [float(embed("a puppy") @ normalize(sum(map(embed, captions)))) for captions in CAPTION_LISTS]
    assert get_scores(method, "a puppy", items, replay_settings) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("fusion", "rescale"), [("scores", zscore), ("ranks", lambda values: 1 / (60 + rankdata(-values, "max")))]
)
def test_the_hybrid_adds_weighted_scores(replay_settings, items, fusion, rescale):
    text, sbert, bm25 = (
        rescale(get_scores(method, "a dog", items, replay_settings))
        for method in ("text", "caption-sbert", "caption-bm25")
    )
    actual = get_scores("caption-hybrid", "a dog", items, replay_settings.but(fusion=fusion, caption_weight=0.4))
    assert actual == pytest.approx(0.6 * text + 0.2 * sbert + 0.2 * bm25, rel=1e-3, abs=1e-6)


def test_caption_plus_matches_a_ridge_regression_and_its_hybrid_adds_the_dual_encoder(replay_settings, items):
    replay_settings = replay_settings.but(ridge=0.01, words_weight=0.3, plus_weight=0.5)
    models = Models(replay_settings)
    sentences = models.get_sentence_features("sbert", replay_settings.sbert)
    images = models.features.embed_images(items).numpy()
    fitted = Ridge(0.01).fit(images, sentences.embed_text_means(CAPTION_LISTS).numpy()).predict(images)
    semantic = cosine_similarity(sentences.embed_texts(["a dog"]).numpy(), fitted)[0]
    expected = zscore(semantic) + 0.3 * zscore(get_scores("caption-bm25", "a dog", items, replay_settings))
    assert get_scores("caption-plus", "a dog", items, replay_settings) == pytest.approx(expected, abs=0.01)
    expected_hybrid = zscore(get_scores("text", "a dog", items, replay_settings)) + 0.5 * expected
    assert get_scores("hybrid-plus", "a dog", items, replay_settings) == pytest.approx(expected_hybrid, abs=0.01)


def test_once_indexed_caption_plus_loads_neither_tower(
    stt, flags, tiny_settings, image_directory, adapter, monkeypatch
):
    assert stt("index", image_directory, "--method", "caption-plus", *flags).code == 0
    for owner, name in ((LocalMllm, "load"), (adapter, "load_text"), (adapter, "load_vision")):
        monkeypatch.setattr(owner, name, lambda _: pytest.fail("a large model was loaded"))
    assert len(search(image_directory, "a new text", method="caption-plus", **tiny_settings)) == 8


def test_a_search_handles_unknown_words_empty_texts_and_a_large_top(stt, flags, image_directory, replay_settings):
    options = ["--method", "caption-bm25", "--json", *flags, "--set", f"captions={replay_settings.captions}"]

    def run_search(text, *arguments):
        return stt("search", image_directory, "--text", text, *options, *arguments)

    unmatched = run_search("zyxx ?!")
    assert (unmatched.code, json.loads(unmatched.out)) == (0, []) and "No caption has" in run_search("?").err
    assert run_search("  ").code == 1 and "empty" in run_search("").err
    assert len(json.loads(run_search("bus", "--top", "500").out)) == 2, "BM25 lists only the images that match"
    assert len(json.loads(run_search("bus", "--top", "500", "--method", "caption-sbert").out)) == 8
    untuned = run_search("bus", "--method", "caption-t5")
    assert untuned.code == 1 and "stt run tune_t5" in untuned.err


def test_once_captioned_a_search_loads_no_vision_model(
    stt, flags, tiny_settings, image_directory, adapter, monkeypatch
):
    assert "24 captions were new" in stt("index", image_directory, "--captions", *flags).out
    paths = sorted(image_directory.iterdir())
    paths[0].rename(image_directory / "moved.png")
    monkeypatch.setattr(LocalMllm, "load", lambda _: pytest.fail("the captioner was loaded"))
    monkeypatch.setattr(adapter, "load_vision", lambda _: pytest.fail("the vision tower was loaded"))
    assert len(search(image_directory, "a dog", method="caption-sbert", **tiny_settings | {"gallery_captions": 2})) == 8


def test_blip_captions_by_beam_search_and_is_refused_as_the_mllm(settings, items, model):
    blip, processor = (
        tf.BlipForConditionalGeneration.from_pretrained(model("Blip")),
        tf.AutoProcessor.from_pretrained(model("Blip")),
    )
    models = Models(settings.but(captioner=model("Blip"), max_tokens=24))
    with record_usage() as usage:
        caption_lists = models.querying.gallery_captions(items[:5])
    for item, captions in zip(items[:5], caption_lists, strict=True):
        pixels = processor(images=Image.open(item.path), return_tensors="pt")
        [tokens] = blip.generate(**pixels, num_beams=5, min_new_tokens=20, max_new_tokens=24)
        assert len(tokens) > 20 and captions == [
            clean_caption(processor.decode(tokens, skip_special_tokens=True)) or "a picture"
        ]
    assert usage.describe_models()["captioner"]["model"] == "Blip"
    with pytest.raises(SttError, match="Set it as the captioner"):
        Models(settings.but(mllm=model("Blip"))).querying.captions("target", [Query(text="a", reference=items[0])], 1)


def test_tuning_learns_is_seeded_and_becomes_the_default_only_when_asked(model, monkeypatch, tmp_path):
    caption_lists = [[letter * 3, f"{letter} {letter}"] for letter in "abcdefgh"]
    recipe = t5_tuning.Recipe(base=model("T5"), epochs=25, batch=8, learning_rate=0.01)
    directory = t5_tuning.train_t5(caption_lists, recipe, "cpu")
    losses = t5_tuning.tuning_losses(directory)
    assert len(losses) == 25 and losses[-1] < losses[0] / 2
    with pytest.raises(SttError, match="needs tuned weights"):
        t5_tuning.find_t5(None)
    t5_tuning.make_default_t5(directory)
    assert t5_tuning.find_t5(None) == t5_tuning.find_t5(directory.name) == str(directory)
    saved, raw = (tf.T5EncoderModel.from_pretrained(path).encoder.block[0] for path in (directory, model("T5")))
    assert not torch.equal(next(saved.parameters()), next(raw.parameters()))
    monkeypatch.setenv("STT_CACHE", str(tmp_path / "other"))
    assert t5_tuning.tuning_losses(t5_tuning.train_t5(caption_lists, recipe, "cpu")) == pytest.approx(losses, abs=1e-4)


def test_the_semantic_metrics_count_related_images_and_the_others_do_not():
    query, ranking = Query(text="q", targets=("t",), related=("a", "t", "z")), Ranking(("a", "x", "t"))
    actual = [compute_metric(metric, query, ranking) for metric in ("R@1", "mAP@50", "SAR@2", "SAR@5", "SmAP@50")]
    assert actual == pytest.approx([0, 1 / 3, 1 / 2, 2 / 3, (1 + 2 / 3) / 3])


def test_a_run_is_judged_and_records_its_judge(settings, root):
    benchmark = load_benchmark("flickr30k", data_root=root)
    strict, lenient = (evaluate(benchmark, "text", settings.but(judge_threshold=limit)) for limit in (1, -1))
    assert (strict.metrics["SAR@5"], strict.metrics["SmAP@50"]) == (strict.metrics["R@5"], strict.metrics["mAP@50"])
    assert lenient.metrics["SAR@5"] == 100 and lenient.record["checkpoints"]["judge"]["model"] == "Bert"


@pytest.mark.real_models
def test_the_real_judge_relates_paraphrases_only(root):
    benchmark = load_benchmark("flickr30k", data_root=root)
    descriptions = dict.fromkeys(benchmark.descriptions, ("A plate of pasta on a table.",)) | {
        "2": ("A man is riding a wave on a surfboard.",)
    }
    benchmark = replace(benchmark, descriptions=descriptions, queries=(Query(text="A surfer rides a big wave."),))
    assert add_semantic_labels(benchmark, Models(configure())).queries[0].related == ("2",)
