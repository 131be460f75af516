"""compose on images. test_parsing.py has the rules for texts, and test_clips.py the form for clips."""

import csv
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit, log_expit, logsumexp, softmax
from scipy.stats import zscore

import stt_lib
from stt_lib import Data, Index, Models, Query, SttError, record_usage, rerank
from stt_lib.datasets.benchmarks import sample
from stt_lib.inference import text_bank
from stt_lib.methods import intents, subjects
from stt_lib.methods.compose import compute_twin_term
from stt_lib.methods.explain import explain_match
from stt_lib.methods.queries import parse_queries
from stt_lib.methods.registry import find_method, retrieve
from stt_lib.support.files import shipped
from tools.embed_banks import TEXTS


def normalize_rows(vectors):
    vectors = np.asarray(vectors, dtype=float)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def search_sample(text, reference="cat-colour.png", **options):
    return stt_lib.search(sample.get_sample_directory(), text, reference, top=24, **options)


def get_term(hits, name, stem):
    return next(hit.terms[name] for hit in hits if hit.path.stem == stem)


def compute_expected_terms(query, pool, gallery, features):
    """The equations of docs/methods.md in numpy, for a text with no intent and no negative text."""
    images, regions = normalize_rows(features.embed_images(gallery)), normalize_rows(features.embed_regions(pool))
    columns = [gallery.index(item) for item in pool]
    reference = normalize_rows(features.embed_images([query.reference])[0])
    reference_regions = normalize_rows(features.embed_regions([query.reference])[0])
    modifications = intents.EXAMPLES[intents.EXAMPLES.index("at night") :]
    text = normalize_rows(features.embed_texts([query.text])[0]) - normalize_rows(
        features.embed_texts(modifications)
    ).mean(0)
    names = normalize_rows(features.embed_texts(subjects.CAPTIONS))
    names = normalize_rows(names - names.mean(0))

    edit = zscore(images @ text)
    logits = 0.9 * zscore(names @ reference, ddof=1) + list(subjects.NAME_PRIORS.values())
    candidates = np.argsort(-logits)[:6]
    name_scores = zscore(names @ images.T, ddof=1)
    presence = log_expit(1.3 * name_scores[candidates] - 0.35 * name_scores.max(0) - 3.3)
    in_regions = zscore(np.sort(names @ reference_regions.T)[:, -3:].mean(1))[candidates]
    in_gallery = np.sort(2 * presence + edit)[:, -5:].mean(1)
    probabilities = softmax(logits[candidates] + 0.4 * in_regions + 0.6 * np.maximum(in_gallery, in_gallery.max() - 2))
    centered = normalize_rows(reference_regions - reference_regions.mean(0))
    alignment = np.array([np.trace(normalize_rows(image - image.mean(0)) @ centered.T) / 49 for image in regions])
    likeness = zscore(images @ (reference - images.mean(0)))[columns]
    gain = ((images - reference) @ text / np.std(images @ text))[columns]
    twin = np.clip(10 * (1 - alignment), 0, 1) * (np.clip(alignment, 0.2, 0.6) - 0.2) * (5 + likeness)
    return {
        "subject": 1.8 * logsumexp(presence, axis=0, b=probabilities[:, None])[columns],
        "edit": edit[columns],
        "change": 5 * log_expit(zscore(np.sort(regions @ text)[:, -4:].mean(1))),
        "keep": 2 * log_expit(2 + 3 * zscore((regions @ centered.T).max(1).mean(1))),
        "twin": 2 * twin * (1 + expit(gain - 1)),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("first_candidate", [0, 2])
def test_each_term_follows_its_equation(settings, items, first_candidate, device):
    models, pool = Models(settings.but(intent_weight=0, device=device)), items[first_candidate:]
    query = Query(text="red", reference=items[0], candidates=tuple(item.id for item in pool))
    terms = find_method("compose").run(Data([query], Index(items, models))).terms
    expected = compute_expected_terms(query, pool, items, models.features)
    assert terms.keys() == expected.keys()
    for name, values in expected.items():
        assert terms[name][0, first_candidate:].tolist() == pytest.approx(values, abs=0.05), name


def test_the_twin_term_rewards_a_partial_alignment_and_not_a_copy():
    axes = torch.eye(8)
    reference, unrelated = axes[:4], axes[4:]
    regions = torch.stack([reference, 0.5 * reference + 0.75**0.5 * unrelated, unrelated])  # alignments 1, 0.5 and 0
    twin = compute_twin_term(reference, regions, torch.ones(3), torch.ones(3), torch.ones(1))
    assert twin.tolist() == pytest.approx([0, 0.3 * 6 * 1.5, 0], abs=1e-3)


def test_compose_needs_no_mllm_and_one_encoder_pass_per_image(settings, items):
    models = Models(settings.but(mllm="none/none"))
    with record_usage() as usage:
        [ranking] = retrieve("compose", [Query(text="no dog", reference=items[0])], items, models, 9)
    assert len(ranking.ids) == usage.counts["views embedded"] == 8


@pytest.mark.parametrize("method", ["compose", "basic"])
def test_a_tiny_gallery_and_clips_are_ranked(settings, items, clips, method):
    for gallery in (items[:1], items[:2], clips):
        [ranking] = retrieve(method, [Query(text="red", reference=gallery[0])], gallery, Models(settings), 9)
        assert len(ranking.ids) == len(gallery)


@pytest.mark.parametrize("method", ["compose", "stt-plus", "stt", "slerp", "caption-sbert", rerank("compose", "text")])
def test_an_explanation_has_the_score_of_the_ranking(settings, items, method):
    models, query = Models(settings), Query(text="red", reference=items[0], exclude=(items[0].id,))
    [ranking] = retrieve(method, [query], items, models, 3)
    best = next(item for item in items if item.id == ranking.ids[0])
    explanation = explain_match(find_method(method), Data([query], Index(items, models)), best)
    assert f"{ranking.scores[0]:.3f}, which is rank 1." in explanation.summary
    assert bool(explanation.terms) == (method in ("compose", "stt-plus"))
    assert bool(explanation.match) == (method == "stt")
    assert (explanation.heat_map is not None) == (isinstance(method, str) and method != "caption-sbert")
    if terms := explanation.terms:
        assert sum(terms.values()) == pytest.approx(ranking.scores[0], abs=1e-4)
        for label, name in (("highest", max(terms, key=terms.get)), ("lowest", min(terms, key=terms.get))):
            assert f"The {label} is {name} ({terms[name]:.3f})" in explanation.summary


def test_a_ranking_does_not_depend_on_the_other_queries(settings, items):
    texts, models = ("red", "no hat", "closer", "a cat instead"), Models(settings)
    queries = [Query(text=text, reference=item) for text, item in zip(texts, items, strict=False)]
    for query, batched in zip(queries, retrieve("compose", queries, items, models, 9), strict=True):
        [single] = retrieve("compose", [query], items, models, 9)
        assert single.scores == pytest.approx(batched.scores, abs=1e-2)


def test_parse_queries_lists_candidate_subjects_by_probability(settings, items):
    data = Data([Query(text="red, no dog", reference=items[0])], Index(items, Models(settings)))
    [parsed] = parse_queries(data, detect_intents=False)
    probabilities = list(parsed.subjects.values())
    assert len(probabilities) == 6 and probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1) and (parsed.positive_text, parsed.negative_text) == ("red", "dog")
    [corrected] = parse_queries(data, "a harp", negative_text="", detect_intents=False)
    assert corrected == stt_lib.ParsedQuery({"a harp": 1.0}, "red", "")


def test_a_query_without_a_reference_is_parsed_as_a_description(settings, items):
    data = Data([Query(text="a man removing his hat")], Index(items, Models(settings)))
    assert parse_queries(data) == [stt_lib.ParsedQuery({}, "a man removing his hat", "")]


@pytest.mark.parametrize("method", ["compose", "text+not"])
def test_corrected_texts_rank_as_if_they_had_been_parsed(tiny_settings, image_directory, method):
    options = (
        tiny_settings
        | {"method": method}
        | ({"image": image_directory / "0.png", "intent_weight": 0} if method == "compose" else {})
    )
    expected = stt_lib.search(image_directory, "red, no dog", **options)
    assert (
        stt_lib.search(image_directory, "blue, no cat", positive_text="red", negative_text="dog", **options) == expected
    )
    assert stt_lib.search(image_directory, "red, no dog", negative_text="", **options) == stt_lib.search(
        image_directory, "red", **options
    )
    assert stt_lib.search(image_directory, "red", **options) != expected


def test_a_text_search_refuses_two_empty_texts(tiny_settings, image_directory):
    with pytest.raises(SttError, match="both empty"):
        stt_lib.search(image_directory, "red", positive_text="", **tiny_settings)


def test_the_text_bank_has_every_word_and_no_benchmark_text_is_an_example():
    assert text_bank.contains_texts(stt_lib.configure().encoder, TEXTS), "run tools/embed_banks.py"
    with (shipped("data_manifests") / "edits/everyday.csv").open(encoding="utf-8") as table:
        assert not {row["text"] for row in csv.DictReader(table)} & set(intents.EXAMPLES)


@pytest.mark.real_models
def test_a_first_search_embeds_only_its_text_and_the_bank_matches_the_encoder(tmp_path, monkeypatch):
    monkeypatch.setenv("STT_CACHE", str(tmp_path))
    models = Models(stt_lib.configure())
    gallery = [sample.get_sample_image(name, "colour") for name in ("cat", "rocket")]
    with record_usage() as usage:
        retrieve("compose", [Query(text="at dawn", reference=gallery[0])], gallery, models, 2)
    assert usage.counts["texts embedded"] == 1
    texts = TEXTS[::150]
    assert torch.cosine_similarity(models.features.embed_bank(texts), models.features.embed_texts(texts)).min() > 0.99


@pytest.mark.real_models
def test_the_reference_ranks_below_its_near_duplicate_that_shows_the_text():
    settings, names = stt_lib.configure(), ("cat", "rocket")
    gallery = stt_lib.load_benchmark("sample", settings=settings).gallery
    queries = [Query(text="as a pencil sketch", reference=sample.get_sample_image(name, "colour")) for name in names]
    best = [ranking.ids[0] for ranking in retrieve("compose", queries, gallery, Models(settings), 1)]
    assert best == [sample.get_sample_image(name, "sketch").id for name in names]


@pytest.mark.real_models
@pytest.mark.parametrize(
    ("text", "keeps_subject"),
    [
        ("as a sketch", True),
        ("make it a sketch", True),
        ("On a bed instead", True),
        ("Don't remove the cat", True),
        ("a rocket instead", False),
        ("swap the cat for a rocket", False),
    ],
)
def test_the_subject_is_required_unless_the_text_replaces_it(text, keeps_subject):
    assert (get_term(search_sample(text), "subject", "rocket-colour") < -2) == keeps_subject


@pytest.mark.real_models
@pytest.mark.parametrize(
    ("text", "positive", "negative"),
    [
        ("I only want a lone one", "a single one", ""),
        ("a whole bunch of them", "a group of them", ""),
        ("very very close", "a close-up", ""),
        ("much further out", "in the distance", ""),
        ("lose the humans", "", "people"),
        ("put somebody on it", "with a person", ""),
        ("let a lady do this", "a woman", ""),
        ("several of them, yellow", "a group of them; yellow", ""),
        ("with a little girl riding it", "a child; with a little girl riding it", ""),
        ("a fluffy one", "a fluffy one", ""),
        ("on a sunny beach, without the collar", "on a sunny beach", "the collar"),
        ("a rocket instead", "a rocket instead", "a cat"),
    ],
)
def test_an_intent_is_found_by_meaning_and_keeps_the_rest_of_the_text(text, positive, negative):
    assert text not in intents.EXAMPLES
    hits = search_sample(text)
    assert hits.reading == ("a cat", positive, negative)
    assert search_sample("anything", positive_text=positive, negative_text=negative) == hits


@pytest.mark.real_models
def test_a_given_subject_replaces_the_candidates():
    hits = search_sample("closer", subject="a space rocket")
    best = max(hits, key=lambda hit: hit.terms["subject"])
    assert hits.subjects == {"a space rocket": 1} and best.path.name.startswith("rocket")


@pytest.mark.real_models
def test_the_visual_sentence_of_a_long_text_outweighs_its_preamble():
    preamble = "I have been looking for this for ages. My sister sent it to me last year. Can you help me find it? "
    for name in ("rocket", "cat"):
        hits = search_sample(f"{preamble}It shows a {name}.", None)
        assert all(hit.path.stem.startswith(name) for hit in hits[:3])


@pytest.mark.real_models
@pytest.mark.parametrize(
    ("text", "expected"),
    [("a cat", False), ("a pencil sketch", False), ("coffee together with a spoon", False), ("a kangaroo", True)],
)
def test_a_text_search_is_weak_if_no_image_matches(text, expected):
    assert search_sample(text, None).weak is expected


@pytest.mark.real_models
def test_a_composed_search_is_weak_if_only_the_reference_shows_the_subject(tmp_path):
    for name in ("cat-colour", "rocket-colour", "coffee-colour"):
        shutil.copy(sample.get_sample_directory() / f"{name}.png", tmp_path)
    assert stt_lib.search(tmp_path, "at night", "cat-colour.png").weak is True
    assert search_sample("at night").weak is False


def test_weak_is_unknown_for_an_encoder_whose_names_are_not_shipped(tiny_settings, image_directory):
    assert stt_lib.search(image_directory, "red", **tiny_settings).weak is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("image_count", [0, 3])
def test_name_scores_are_z_scores_even_for_no_images(image_count):
    """A query whose feedback has no liked image has none to name."""
    generator = torch.Generator().manual_seed(0)
    names, images = torch.randn(9, 4, generator=generator), torch.randn(3, 4, generator=generator)
    scores = subjects.score_names(SimpleNamespace(once=lambda _: names), images[:image_count])
    np.testing.assert_allclose(scores, zscore((images @ names.T).numpy(), axis=1, ddof=1)[:image_count], atol=1e-5)
