import os
import shutil
from dataclasses import asdict

import pytest
import torch

from stt_lib.datasets.caption_files import read_captions
from stt_lib.errors import SttError
from stt_lib.inference.cached_mllm import CachedMllm
from stt_lib.inference.models import Models
from stt_lib.models.mllms.base import Answer, Mllm
from stt_lib.querying import Sampling, load_prompts
from stt_lib.storage.store import Cache, make_key
from stt_lib.types import Query
from tests.miniatures import write_image

TEMPLATE = load_prompts(None)["target"]


class SeedEchoMllm(Mllm):
    """Answers with its seeds."""

    def __init__(self, identity, suffix=""):
        self._identity, self._suffix = {"model": "teller"} | identity, suffix

    def get_identity(self):
        return self._identity

    def load(self):
        pass

    def generate(self, requests, sampling):
        for index, request in enumerate(requests):
            yield [Answer(index, sample, f"{seed}{self._suffix}") for sample, seed in enumerate(request.seeds)]


def create_cached_mllm(mllm, settings, cache):
    answers = CachedMllm("mllm", settings, None, Cache(cache))
    answers.mllm = mllm
    return answers


@pytest.mark.parametrize("precision", [{"precision": name} for name in ("float32", "bfloat16", "int8")])
def test_a_hub_models_seeds_are_those_that_the_first_release_gave_in_float32(settings, cache, precision):
    identity = {"model": "teller", "precision": "float32"}
    sampling = Sampling(0.7, 50, 0.8, TEMPLATE.max_tokens or 8, one_line=not TEMPLATE.answer_after)
    key = make_key("answer", make_key(identity, asdict(sampling), 0, 1).hex(), [("text", "hello")])
    seeds = [str(int.from_bytes(make_key(key.hex(), sample)[:4]) >> 1) for sample in range(3)]
    answers = create_cached_mllm(SeedEchoMllm(precision), settings, cache)
    for count, missing_count in ((1, 1), (3, 2), (2, 0)):
        assert answers.count_missing(TEMPLATE, [("hello",)] * 2, count, False) == missing_count
        assert answers.generate(TEMPLATE, [("hello",)], count, False) == [seeds[:count]]


def test_a_lone_surrogate_is_read_as_a_question_mark(settings, cache, tmp_path):
    assert (
        create_cached_mllm(SeedEchoMllm({}, "\ud83d"), settings, cache)
        .generate(TEMPLATE, [("a",)], 1, True)[0][0]
        .endswith("?")
    )
    models = Models(settings)
    with_surrogate, plain = models.features.embed_texts(["a cat \ud83d", "a cat ?"])
    assert torch.equal(with_surrogate, plain)
    answers = create_cached_mllm(models.querying.mllm, settings, cache)
    with_surrogate, plain = answers.generate(TEMPLATE, [("a cat \ud83d",), ("a cat ?",)], 1, True)
    assert with_surrogate == plain


@pytest.mark.parametrize("method", ["stt", "caption-sbert"])
def test_a_latin_1_file_name_is_captioned(stt, flags, image_directory, method):
    path = write_image(image_directory / "x.png").rename(image_directory / os.fsdecode(b"caf\xe9.png"))
    reference = ["--image", path] * (method == "stt")
    result = stt("search", image_directory, "--text", "at night", "--method", method, *reference, *flags, "--json")
    assert result.code == 0 and result.out.count('"score"') == 9 - bool(reference)


def test_deeply_nested_captions_are_refused_by_line(tmp_path):
    (tmp_path / "c.jsonl").write_text('{"captions": ' + "[" * 100_000)
    with pytest.raises(SttError, match="c.jsonl, line 1"):
        read_captions(tmp_path / "c.jsonl")


def test_a_copied_model_directory_samples_the_same_captions(settings, items, tmp_path):
    copy = shutil.copytree(settings.mllm, tmp_path / "another-name", copy_function=shutil.copy)
    queries = [Query(text="at night", reference=items[0])]
    original, copied = (Models(variant).querying for variant in (settings, settings.but(mllm=str(copy))))
    assert original.captions("target", queries, 3) == copied.captions("target", queries, 3)


@pytest.mark.parametrize("stored", ["<think>", "I'm sorry, I can't help with identifying people."])
def test_reasoning_and_refusals_that_are_already_cached_are_no_captions(stored):
    assert TEMPLATE.extract_caption(stored) == ""


@pytest.mark.parametrize("caption", ["I can't believe it's not butter, in a tub.", "I'm sorry written on a card."])
def test_a_caption_that_only_sounds_like_a_refusal_is_kept(caption):
    assert TEMPLATE.extract_caption(caption) == caption
