"""`Data`, a method's input."""

import json

import pytest
import torch
import transformers
from PIL import Image

from stt_lib import Data, Query, Scored, SttError, evaluate, load_benchmark, record_usage, rescore, search
from stt_lib.index.index import Index
from stt_lib.inference.models import Models
from stt_lib.transport import compute_ct_cost, ct_distance
from tests.tiny import SMALL_SIZES

MODEL_WORK = {"captions generated", "views embedded", "texts embedded"}
PROMPT = "Name the main thing here, for $5 {or less}, given the edit: {text}"
EXAMPLE = """
def mine(data, weight=0.3):
    dino = data.using({dino!r})
    names = [answers[0] for answers in data.ask({prompt!r})]
    return data.scores("compose") + weight * dino.references @ dino.pictures.T + data.embed(names) @ data.pictures.T
"""


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dino")
    config = transformers.Dinov2Config(**SMALL_SIZES, image_size=28, patch_size=14)
    transformers.Dinov2Model(config).save_pretrained(directory)
    transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=28).save_pretrained(directory)
    return str(directory)


@pytest.fixture
def data(items, settings):
    queries = [Query(text=text, reference=item) for text, item in zip(["red", "a {text} $dog"], items, strict=False)]
    return Data(queries, Index(items, Models(settings)))


@pytest.fixture
def example(dino, tmp_path):
    (tmp_path / "mine.py").write_text(EXAMPLE.format(dino=dino, prompt=PROMPT))
    return f"{tmp_path}/mine.py:mine"


def test_the_example_is_cached_recorded_and_replayed(example, dino, settings, stt, flags, tmp_path):
    assert stt("evaluate", "sample", "--limit", 2, "--method", example, "--out", tmp_path / "run", *flags).code == 0
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert list(record["prompts"].values()) == [PROMPT] and list(record["calls"]) == ["compose"]
    assert {"encoder", "encoder 2", "mllm"} <= record["checkpoints"].keys()
    assert record["checkpoints"]["encoder 2"]["model"] in dino
    again = evaluate("sample", example, settings, limit=2)
    assert not again.record["counts"].keys() & MODEL_WORK
    replayed = evaluate("sample", example, settings, limit=2, captions=tmp_path / "run/captions.jsonl", mllm="no/no")
    assert replayed.rankings == again.rankings


def test_the_example_searches_a_directory(example, image_directory, tiny_settings):
    assert len(search(image_directory, "red", image_directory / "0.png", method=example, **tiny_settings)) == 7


def test_scores_are_those_of_the_method_at_its_parameters(data):
    torch.testing.assert_close(data.scores("text"), data.edits @ data.pictures.T)
    torch.testing.assert_close(data.scores("slerp", slerp=0), data.references @ data.pictures.T)
    torch.testing.assert_close(data.scores(lambda data, by: by * data.scores("text"), by=2), 2 * data.scores("text"))
    plain = -ct_distance(data.captions, data.views[:, :2], 0.001)
    torch.testing.assert_close(data.scores("stt", transition=False, m=2), plain, atol=1e-4, rtol=0)
    with pytest.raises(SttError, match="Did you mean 'slerp'"):
        data.scores("slerp", slurp=0)


def test_embed_keeps_the_shape_of_its_texts(data):
    torch.testing.assert_close(data.embed([query.text for query in data.queries]), data.edits)
    torch.testing.assert_close(data.embed([["a", "b"], ["c", "d"]])[1], data.embed(["c", "d"]))
    for bad in ([], [["a"], ["b", "c"]], [1]):
        with pytest.raises(SttError, match="data.embed takes"):
            data.embed(bad)


def test_ask_shows_the_reference_and_leaves_the_text_as_it_is(data, monkeypatch):
    mllm, requests = type(data.mllm.mllm), []
    generate = mllm.generate
    monkeypatch.setattr(mllm, "generate", lambda *arguments: requests.extend(arguments[1]) or generate(*arguments))
    samples = data.ask(PROMPT, k=3)
    assert list(map(len, samples)) == [3, 3] and data.ask(PROMPT) == [answers[:1] for answers in samples]
    prompts = {(image.item.id, text) for image, text in (request.prompt for request in requests)}
    assert len(requests) == 2 and prompts == {(q.reference.id, PROMPT.replace("{text}", q.text)) for q in data.queries}


def test_a_second_encoder_gives_its_own_class_token_and_no_edits(data, dino):
    pixels = transformers.AutoImageProcessor.from_pretrained(dino)(
        Image.open(data.gallery[3].path), return_tensors="pt"
    )
    expected = transformers.AutoModel.from_pretrained(dino)(**pixels).pooler_output[0].detach()
    torch.testing.assert_close(data.using(dino).pictures[3], expected / expected.norm(), atol=2e-3, rtol=0)
    assert not data.using(dino).pictures.equal(data.pictures)
    with pytest.raises(SttError, match="images alone|pictures alone"):
        _ = data.using(dino).edits


@pytest.mark.real_models
def test_real_dinov2_finds_the_same_subject_in_another_style():
    benchmark = load_benchmark("sample")
    run = evaluate(benchmark, lambda data: data.using("facebook/dinov2-small").scores("image"))
    pairs = zip(benchmark.queries, run.rankings, strict=True)
    assert all(ranking.ids[0].split("-")[0] == query.reference.id.split("-")[0] for query, ranking in pairs)


def test_match_is_exact_for_candidates_of_any_number(items, settings, monkeypatch):
    monkeypatch.setattr("stt_lib.methods.candidates._MAX_GATHERED_CANDIDATES", 3)
    pools = [items[:2], items[4:6], items[1:7], None]
    data = Data([Query(text="x", candidates=pool) for pool in pools], Index(items, Models(settings)))
    embeddings = torch.randn(4, 2, data.views.shape[-1])
    actual, exact = (
        data.match(embeddings, lambda cosines: compute_ct_cost(cosines, 0.1)),
        ct_distance(embeddings, data.views, 0.1),
    )
    assert data.candidates.sum(1).tolist() == [2, 2, 6, 8]
    torch.testing.assert_close(actual[data.candidates], exact[data.candidates])
    assert actual[0, 7] == actual[0, :2].max()


def test_a_function_may_return_its_terms(data):
    def score_sum(data):
        def score_shortlist(shortlist, row, columns):
            return {"text": shortlist.scores("text")[0], "image": shortlist.scores("image")[0]}

        return rescore(data, data.scores("text"), 3, score_shortlist)

    actual = score_sum(data.only([1]))
    best = data.scores("text")[1].topk(3).indices
    assert isinstance(actual, Scored) and actual.terms["text"][0].isnan().sum() == 5
    torch.testing.assert_close(actual.scores[0, best].float(), (data.scores("text") + data.scores("image"))[1, best])
    torch.testing.assert_close(data.scores(score_sum)[1], actual.scores[0])


def test_once_is_computed_again_only_if_it_read_settings_that_have_changed(data):
    calls = []

    def count_views(data):
        return data.views.shape[1]

    def count_images(data):
        calls.append(1)
        return len(data.pictures)

    def count_views_indirectly(data):
        return data.once(count_views)

    for m in (2, 3, 1):
        other = data.under(m=m, alpha=m / 10)
        assert (other.once(count_views), other.once(count_views_indirectly), other.once(count_images)) == (m, m, 8)
    assert len(calls) == 1


def test_a_run_records_the_models_behind_a_memoized_value(data):
    def embed_word(data):
        return data.embed(["word"], model=data.settings.judge, role="sbert")

    for _ in range(2):
        with record_usage() as usage:
            data.once(embed_word)
        assert list(usage.describe_models()) == ["sbert"]
