import pytest

from stt_lib.models.hardware import Hardware
from stt_lib.models.mllms import get_mllm
from stt_lib.models.mllms.base import PromptImage, Request
from stt_lib.querying import Sampling
from stt_lib.support.staleness import hash_file


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [
        (architecture, "float32")
        for architecture in ("SmolVLM", "Idefics3", "Qwen2VL", "Qwen2_5_VL", "LlavaNext", "Llava", "Blip")
    ]
    + [("SmolVLM", "int8"), ("Qwen2VL", "bfloat16")],
)
def test_no_seed_makes_a_tiny_model_give_an_empty_caption(settings, model, items, architecture, precision):
    mllm = get_mllm(settings.but(mllm=model(architecture)), Hardware("cpu", precision))
    requests = [Request((PromptImage(hash_file(item.path), item), "what?"), tuple(range(25))) for item in items[:2]]
    sampling = Sampling(temperature=2, top_k=1000, top_p=1, max_tokens=1)
    texts = [answer.text for batch in mllm.generate(requests, sampling) for answer in batch]
    assert texts and all(text.isascii() and text.isalpha() for text in texts)
