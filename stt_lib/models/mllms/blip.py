"""BLIP, the caption-search paper's captioner. It ignores the prompt's text, and gives one caption for each image."""

from collections.abc import Iterator, Sequence
from itertools import batched

from stt_lib.models.loading import TransformersModel
from stt_lib.models.mllms.base import Answer, Mllm, PromptImage, Request
from stt_lib.querying import Sampling

BEAM_COUNT, MIN_TOKENS = 5, 20  # the paper's Table 2


class Blip(TransformersModel, Mllm):
    model_class_name = "BlipForConditionalGeneration"
    reads_prompts = False

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[list[Answer]]:
        model, processor = self.model, self.processor
        lengths = {"min_new_tokens": MIN_TOKENS, "max_new_tokens": max(MIN_TOKENS, sampling.max_tokens)}
        batch_size = 32 if self.hardware.device_type == "cuda" else 4
        for indices in batched(range(len(requests)), batch_size):
            prompts = [requests[index].prompt for index in indices]
            images = [next(part for part in prompt if isinstance(part, PromptImage)).load() for prompt in prompts]
            inputs = processor(images=images, return_tensors="pt").to(self.hardware.device, self.hardware.dtype)
            tokens = model.generate(**inputs, num_beams=BEAM_COUNT, do_sample=False, **lengths)
            texts = processor.batch_decode(tokens, skip_special_tokens=True)
            yield [Answer(index, 0, text) for index, text in zip(indices, texts, strict=True)]
