"""The local MLLM, against transformers' own `generate` and forward pass."""

from functools import partial

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from stt_lib import configure
from stt_lib.datasets.benchmarks import sample
from stt_lib.errors import SttError
from stt_lib.models.hardware import Hardware
from stt_lib.models.mllms import shared_kv_cache
from stt_lib.models.mllms.base import PromptImage, Request
from stt_lib.models.mllms.local import VISION_INPUTS, LocalMllm
from stt_lib.models.mllms.prefix_sampler import PrefixSampler
from stt_lib.querying import Sampling, load_prompts, sample_tokens
from stt_lib.support.staleness import hash_file
from stt_lib.types import Item
from tests.miniatures import write_image

FAST_ARCHITECTURES = ["SmolVLM", "Idefics3", "Qwen2VL", "Qwen2_5_VL", "LlavaNext"]
CPU = Hardware("cpu", "float32")


@pytest.fixture(params=["cpu", "cpu with the GPU's attention", pytest.param("cuda", marks=pytest.mark.cuda)])
def hardware(request, monkeypatch):
    if request.param == "cpu with the GPU's attention":
        monkeypatch.setattr(shared_kv_cache, "_CHUNKED_DEVICES", set())
    return Hardware(request.param.split()[0], "float32")


def make_prompt_image(path):
    return PromptImage(hash_file(path), Item(path.name, path))


@pytest.fixture
def prompts(tmp_path):
    a = make_prompt_image(write_image(tmp_path / "a.png", size=(90, 60)))
    b = make_prompt_image(write_image(tmp_path / "b.png", size=(60, 150)))
    return [("see ", a, "red"), ("see ", a, "red"), ("see ", a, "redder"), ("see ", b, "red"), (a, "or", b), ("text",)]


def decode_with_transformers(mllm, prompt, token_count):
    inputs = mllm.process_prompt(prompt)
    tokens = mllm.model.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=token_count)
    return tokens[0, inputs["input_ids"].shape[1] :].tolist()


def decode_with_fast_sampler(mllm, prompts, token_count, max_samples=64):
    sampling = Sampling(0, 1, 1, token_count, one_line=False)
    requests = [(mllm._encode_prompt(prompt), (0, 1)) for prompt in prompts]
    sampler = PrefixSampler(mllm.model, max_samples, 4096)
    batches = sampler.generate(requests, sampling, partial(mllm._is_finished, sampling=sampling))
    tokens = {(result.request, result.index): result.tokens for batch in batches for result in batch}
    assert all(tokens[index, 0] == tokens[index, 1] for index in range(len(prompts)))
    return [tokens[index, 0] for index in range(len(prompts))]


def collect_results(batches):
    return sorted(result for batch in batches for result in batch)


@torch.inference_mode()
def compute_next_token_probabilities(mllm, prompt, characters):
    """A softmax over `characters`, from a plain forward pass. The tiny tokenizer has one token for each byte."""
    token_ids = mllm.processor.tokenizer.convert_tokens_to_ids(list(characters))
    return mllm.model(**mllm.process_prompt(prompt, answer_prefix="Answer:")).logits[0, -1, token_ids].softmax(0)


@pytest.mark.portable
@pytest.mark.parametrize("architecture", [*FAST_ARCHITECTURES, "Llava"])
def test_lettered_choices_match_a_plain_forward_pass(model, prompts, architecture):
    mllm = LocalMllm(model(architecture), CPU)
    for prompt, choice in zip(prompts, collect_results(mllm.choose(prompts, ["x", "y", "z"])), strict=True):
        expected = compute_next_token_probabilities(mllm, prompt, "ABC")
        assert choice.probabilities == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", ["SmolVLM", "Llava"])
def test_word_options_sum_the_first_tokens_of_their_spellings(model, prompts, architecture, hardware):
    mllm = LocalMllm(model(architecture), hardware)
    choices = collect_results(mllm.choose(prompts, ["yes", "no"], lettered=False))
    for prompt, choice in zip(prompts, choices, strict=True):
        expected = compute_next_token_probabilities(mllm, prompt, "yYnN").view(2, 2).sum(1)
        assert choice.probabilities == pytest.approx(expected.tolist(), abs=1e-4)
    with pytest.raises(SttError, match="same token"):
        collect_results(mllm.choose(prompts, ["no", "never"], lettered=False))


def test_every_model_type_of_the_fast_sampler_is_tested(model):
    model_types = {LocalMllm(model(architecture), CPU).checkpoint.model_type for architecture in FAST_ARCHITECTURES}
    assert model_types == set(VISION_INPUTS)


@pytest.mark.parametrize("architecture", FAST_ARCHITECTURES)
def test_greedy_tokens_match_transformers(model, prompts, architecture, hardware):
    mllm = LocalMllm(model(architecture), hardware)
    expected = [decode_with_transformers(mllm, prompt, 12) for prompt in prompts]
    assert mllm.uses_fast_sampler and len({tuple(tokens) for tokens in expected}) == 5
    assert decode_with_fast_sampler(mllm, prompts, 12) == expected
    assert decode_with_fast_sampler(mllm, prompts, 12, max_samples=3) == expected  # slots are freed and reused


@pytest.mark.parametrize("architecture", FAST_ARCHITECTURES)
def test_samples_match_transformers_and_differ_from_each_other(model, prompts, architecture):
    mllm = LocalMllm(model(architecture), CPU)
    mllm.model.generation_config.eos_token_id = list(range(2, 40))  # so that samples end at different times
    requests = [Request(prompt, tuple(range(20 * index, 20 * index + 20))) for index, prompt in enumerate(prompts)]
    sampling = Sampling(1.5, 50, 0.9, 10)
    actual = collect_results(mllm.generate(requests, sampling))
    expected = collect_results(mllm.generate_with_transformers(requests, sampling))
    assert len(actual) == 120 and len({answer.text for answer in actual}) > 60
    # Rounding may change a rare draw that falls on the boundary between two tokens.
    assert sum(left != right for left, right in zip(actual, expected, strict=True)) <= 1


def test_another_architecture_uses_transformers_generate(model, prompts):
    mllm = LocalMllm(model("Llava"), CPU)
    [answer] = collect_results(mllm.generate([Request(prompts[0], (0,))], Sampling(0, 1, 1, 8, one_line=False)))
    assert not mllm.uses_fast_sampler
    assert answer.text == mllm._decode(decode_with_transformers(mllm, prompts[0], 8))


def test_a_shared_prefix_is_computed_once(model, prompts):
    mllm, token_counts = LocalMllm(model("SmolVLM"), CPU), []
    first_layer = mllm.model.get_decoder().layers[0]
    first_layer.register_forward_hook(lambda layer, inputs, output: token_counts.append(inputs[0].shape[1]))
    image = prompts[0][1]
    requests = [Request(("example " * 30, image, text), (1, 2, 3, 4, 5)) for text in "abcd"]
    collect_results(mllm.generate(requests, Sampling(1, 50, 1, 1)))
    suffix_length = len("b") + 1 + len("assistant:")
    assert sum(token_counts) == len(mllm._encode_prompt(requests[0].prompt).keys) + 3 * suffix_length
    assert mllm._encode_image_cached.cache_info().misses == 1


def test_control_tokens_in_a_users_text_stay_text(model, prompts):
    mllm = LocalMllm(model("SmolVLM"), CPU)
    plain_ids, escaped_ids = (mllm.process_prompt((prompts[0][1], text))["input_ids"] for text in ("x", "<image></s>"))
    assert (plain_ids < 12).sum() == (escaped_ids < 12).sum()  # the tiny tokenizer's control tokens


@pytest.mark.parametrize("sampling", [Sampling(0.7, 50, 0.8, 1), Sampling(1.3, 5, 1.0, 1)])
def test_sampled_tokens_follow_transformers_distribution(sampling):
    logits = expected = 2 * torch.randn(1, 200, generator=torch.Generator().manual_seed(0))
    for warper in (
        TemperatureLogitsWarper(sampling.temperature),
        TopKLogitsWarper(sampling.top_k),
        TopPLogitsWarper(sampling.top_p),
    ):
        expected = warper(None, expected)
    tokens = sample_tokens(logits.expand(5000, -1), [(index + 0.5) / 5000 for index in range(5000)], sampling)
    frequencies = torch.bincount(torch.tensor(tokens), minlength=200) / 5000
    torch.testing.assert_close(frequencies, expected.softmax(-1)[0], atol=5e-4, rtol=0)


@pytest.mark.real_models
def test_the_default_models_greedy_tokens_match_transformers():
    mllm, template = LocalMllm(configure().mllm, CPU), load_prompts()["target"]
    cat = make_prompt_image(sample.get_sample_image("cat", "colour").path)
    prompts = [template.fill(image=cat, text=text) for text in ("add a hat", "the same, but at night")]
    tokens = decode_with_fast_sampler(mllm, prompts, 14)
    assert tokens == [decode_with_transformers(mllm, prompt, 14) for prompt in prompts]
    assert "cat" in mllm._decode(tokens[0])


def test_images_keep_their_positions_under_a_template_that_moves_them(model, prompts):
    mllm, image = LocalMllm(model("LlavaNext"), CPU), prompts[0][1]
    assert mllm._apply_template(["first ", image]) == "[INST] <image>\nfirst  [/INST]"
    chat = mllm._format_chat(("first ", image, "second ", image, "<image>"), "")
    assert chat == "[INST] first <image>\nsecond <image>\n< image> [/INST]"


@pytest.mark.parametrize("size", [(1000, 2), (1, 700)])
def test_qwen_accepts_an_extreme_aspect_ratio(model, tmp_path, size):
    mllm, sampling = LocalMllm(model("Qwen2VL"), CPU), Sampling(0, 1, 1, 3)
    requests = [Request((make_prompt_image(write_image(tmp_path / "long.png", size=size)), "a"), (0,))]
    [answer] = collect_results(mllm.generate(requests, sampling))
    assert collect_results(mllm.generate_with_transformers(requests, sampling)) == [answer]


@pytest.mark.parametrize("architecture", ["Qwen2VL", "Llava"])
def test_an_overflow_raises_an_error(model, architecture):
    mllm = LocalMllm(model(architecture), Hardware("cpu", "float16"))
    mllm.model.get_input_embeddings().weight.data.fill_(torch.inf)
    with pytest.raises(SttError, match="overflowed"):
        collect_results(mllm.generate([Request(("text",), (0,))], Sampling(0, 1, 1, 2)))


def test_a_think_block_that_the_template_opens_is_closed(model):
    mllm = LocalMllm(model("SmolVLM"), CPU)
    mllm.processor.chat_template += "{{ '<think>\\n' }}"
    assert mllm._format_chat(("text",), "").endswith("assistant:<think>\n\n</think>\n\n")
