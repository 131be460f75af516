"""A chat model with vision, run in this process through transformers."""

import math
import random
import re
import weakref
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor

from stt_lib.errors import SttError
from stt_lib.models.hardware import Hardware
from stt_lib.models.int8 import quantize_layers
from stt_lib.models.kernels import disable_cudnn_attention, optimize_linear_layers, optimize_vision_tower
from stt_lib.models.loading import TransformersModel
from stt_lib.models.mllms.base import IMAGE_CACHE_SIZE, Answer, Choice, Mllm, Prompt, PromptImage, Request
from stt_lib.models.mllms.choices import list_spellings
from stt_lib.models.mllms.prefix_sampler import EncodedPrompt, PrefixSampler, check_finite
from stt_lib.querying import Sampling, sample_tokens
from stt_lib.support.batching import AdaptiveBatchSize

_QWEN_MAX_ASPECT_RATIO = 200  # its processor refuses a longer image
_CHOICE_PREFIX = "Answer:"
_UNSPLIT_IMAGE = {"do_image_splitting": False, "size": {"longest_edge": 512}}  # 64 tokens an image, not a thousand
IMAGE_OPTIONS: dict[str, dict[str, Any]] = {"smolvlm": _UNSPLIT_IMAGE, "idefics3": _UNSPLIT_IMAGE}

# The model types on which the tests prove the fast sampler equal to `generate`. Any other type uses `generate`.
VISION_INPUTS = {
    "smolvlm": ("pixel_values", "pixel_attention_mask"),
    "idefics3": ("pixel_values", "pixel_attention_mask"),
    "qwen2_vl": ("pixel_values", "image_grid_thw"),
    "qwen2_5_vl": ("pixel_values", "image_grid_thw"),
    "llava_next": ("pixel_values", "image_sizes"),
}


class _EncodedImage(NamedTuple):
    tokens: list[int]
    features: Tensor
    grid: Tensor | None


class LocalMllm(TransformersModel, Mllm):
    model_class_name = "AutoModelForImageTextToText"

    def __init__(self, name: str, hardware: Hardware) -> None:
        super().__init__(name, hardware)
        self._model_type = self.checkpoint.model_type
        self.hardware = hardware if self._model_type in VISION_INPUTS else hardware.unquantized
        # A bound method would make a reference cycle, which keeps the weights in memory after their last use.
        self._encode_image_cached = lru_cache(IMAGE_CACHE_SIZE)(partial(LocalMllm._encode_image, weakref.proxy(self)))
        self._batch_size = AdaptiveBatchSize(256 if hardware.device_type == "cuda" else 64)

    def get_seed_identity(self) -> dict[str, str]:
        """Empty for a local directory, whose name and revision change when it is copied."""
        return {} if self.checkpoint.local else super().get_seed_identity()

    def clear_image_cache(self) -> None:
        self._encode_image_cached.cache_clear()

    @cached_property
    def model(self) -> Any:
        model = self.load_weights()
        if self._model_type in VISION_INPUTS:
            optimize_linear_layers(model.get_decoder(), self.hardware, self.get_identity())
        if self.hardware.precision == "int8":
            quantize_layers(model, self.get_identity(), within="lm_head")
        if self._model_type in IMAGE_OPTIONS:
            optimize_vision_tower(model.model.vision_model, self.hardware, self.get_identity())
        return model

    @property
    def uses_fast_sampler(self) -> bool:
        sliding_window = getattr(self.model.config.get_text_config(), "sliding_window", None)
        return self._model_type in VISION_INPUTS and not sliding_window

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[list[Answer]]:
        if not self.uses_fast_sampler:
            yield from self.generate_with_transformers(requests, sampling)
            return
        is_finished = partial(self._is_finished, sampling=sampling)
        pending_seeds = {index: dict(enumerate(request.seeds)) for index, request in enumerate(requests)}
        # After running out of memory, the loop restarts on the pending seeds with a smaller batch.
        while pending := [(index, list(seeds)) for index, seeds in pending_seeds.items() if seeds]:
            encoded = (
                (self._encode_prompt(requests[index].prompt), list(pending_seeds[index].values()))
                for index, _ in pending
            )
            with self._batch_size.shrink_on_out_of_memory():
                for samples in self._make_sampler().generate(encoded, sampling, is_finished):
                    answers = []
                    for sample in samples:
                        index, seed_indices = pending[sample.request]
                        answers.append(Answer(index, seed_indices[sample.index], self._decode(sample.tokens)))
                        del pending_seeds[index][seed_indices[sample.index]]
                    yield answers

    def generate_with_transformers(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[list[Answer]]:
        """One call of transformers' `generate` for each request, with the fast sampler's random numbers."""
        for index, (prompt, seeds) in enumerate(requests):
            sequences = self._generate_tokens(prompt, seeds, sampling)
            yield [Answer(index, sample, self._decode(tokens)) for sample, tokens in enumerate(sequences)]

    def choose(
        self, prompts: Sequence[Prompt], options: Sequence[str], lettered: bool = True
    ) -> Iterator[list[Choice]]:
        """The answer is prefilled with "Answer:", so that its next token is a label. Nothing is generated."""
        option_tokens = [self._find_first_tokens(spellings) for spellings in list_spellings(options, lettered)]
        if sum(map(len, option_tokens)) > len(set().union(*option_tokens)):
            raise SttError(f"Two of the options {list(options)} begin with the same token. Use other words.")
        for indices, logits in self._compute_choice_logits(prompts):
            option_logits = torch.stack([logits[:, tokens].float().logsumexp(1) for tokens in option_tokens], dim=1)
            yield list(map(Choice, indices, option_logits.softmax(1).tolist(), strict=True))

    def process_prompt(self, prompt: Prompt, copies: int = 1, answer_prefix: str = "") -> Any:
        """A batch of `copies` of the prompt, as the model's own processor encodes it."""
        text = self._format_chat(prompt, answer_prefix)
        images = [part for part in prompt if isinstance(part, PromptImage)]
        return self._run_processor(text, images, copies, add_special_tokens=self._needs_bos_token(text))

    def _find_first_tokens(self, spellings: list[str]) -> list[int]:
        """The distinct ids of the first token that is not whitespace, of each spelling with and without a space."""
        tokenizer, token_ids = self.processor.tokenizer, set()
        for text in (*spellings, *(f" {spelling}" for spelling in spellings)):
            tokens = tokenizer.encode(text, add_special_tokens=False)
            token_ids.add(next(token for token in tokens if tokenizer.decode([token]).strip()))
        return sorted(token_ids)

    def _compute_choice_logits(self, prompts: Sequence[Prompt]) -> Iterator[tuple[list[int], Tensor]]:
        """Yield batches of prompt indices, with the logits of the token that follows `_CHOICE_PREFIX`."""
        if not self.uses_fast_sampler:
            for index, prompt in enumerate(prompts):
                with torch.inference_mode(), disable_cudnn_attention():
                    output = self.model(**self.process_prompt(prompt, answer_prefix=_CHOICE_PREFIX), logits_to_keep=1)
                yield [index], check_finite(output.logits[:, -1])
            return
        done_count = 0
        while (offset := done_count) < len(prompts):
            encoded = (self._encode_prompt(prompt, _CHOICE_PREFIX) for prompt in prompts[offset:])
            with self._batch_size.shrink_on_out_of_memory():
                for indices, logits in self._make_sampler().compute_first_logits(encoded):
                    done_count += len(indices)
                    yield [offset + index for index in indices], logits

    def _make_sampler(self) -> PrefixSampler:
        slots_per_sample = 48 if self.hardware.on_cpu else 64
        return PrefixSampler(self.model, self._batch_size.size, self._batch_size.size * slots_per_sample)

    def _run_processor(self, text: str, prompt_images: list[PromptImage], copies: int, **options: Any) -> Any:
        if images := [image.load() for image in prompt_images]:
            if self._model_type.startswith("qwen"):
                images = list(map(_pad_for_qwen, images))
            options |= {"images": [images] * copies, **IMAGE_OPTIONS.get(self._model_type, {})}
        batch = self.processor(text=[text] * copies, **options, return_tensors="pt")
        return batch.to(self.hardware.device, self.hardware.dtype)

    @disable_cudnn_attention()
    def _generate_tokens(self, prompt: Prompt, seeds: Sequence[int], sampling: Sampling) -> list[list[int]]:
        rngs = [random.Random(seed) for seed in seeds]
        sequences: list[list[int]] = [[] for _ in seeds]

        def find_finished(input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            flags = [bool(sequence) and self._is_finished(sequence, sampling) for sequence in sequences]
            return torch.tensor(flags, device=input_ids.device)

        def force_sampled_tokens(input_ids: Tensor, logits: Tensor) -> Tensor:
            tokens = sample_tokens(check_finite(logits), [rng.random() for rng in rngs], sampling)
            for sequence, token, is_finished in zip(sequences, tokens, find_finished(input_ids).tolist(), strict=True):
                if not is_finished:
                    sequence.append(token)
            token_ids = torch.tensor(tokens, device=logits.device)[:, None]
            return torch.full_like(logits, -torch.inf).scatter(1, token_ids, 0.0)

        # Checkpoints ship their own top-k and penalties, which must not reach the logits.
        self.model.generate(
            **self.process_prompt(prompt, len(seeds)),
            do_sample=False,
            repetition_penalty=1.0,
            max_new_tokens=sampling.max_tokens,
            logits_processor=[force_sampled_tokens],
            stopping_criteria=[find_finished],
        )
        return sequences

    @torch.inference_mode()
    def _encode_prompt(self, prompt: Prompt, answer_prefix: str = "") -> EncodedPrompt:
        """The prompt's input embeddings, with each image's cached features spliced in."""
        text, image_token = self._format_chat(prompt, answer_prefix), self.model.config.image_token_id
        images = [part for part in prompt if isinstance(part, PromptImage)]
        encoded_images = [self._encode_image_cached(image) for image in images]
        remaining_images = zip(images, encoded_images, strict=True)
        tokens: list[int] = []
        keys: list[Hashable] = []
        for token in self.processor.tokenizer(text, add_special_tokens=self._needs_bos_token(text))["input_ids"]:
            if token == image_token:
                image, encoded = next(remaining_images)
                tokens += encoded.tokens
                keys += [(image.digest, offset) for offset in range(len(encoded.tokens))]
            else:
                tokens.append(token)
                keys.append(token)
        input_ids = torch.tensor(tokens)
        is_image = input_ids == image_token
        embeddings = self.model.get_input_embeddings()(input_ids.to(self.hardware.device))
        positions = torch.arange(len(input_ids))[None]
        if encoded_images:
            embeddings[is_image] = torch.cat([encoded.features for encoded in encoded_images])
        if grids := [encoded.grid for encoded in encoded_images if encoded.grid is not None]:
            layout = {"mm_token_type_ids": is_image.int()[None], "image_grid_thw": torch.cat(grids).cpu()}
            positions = self.model.model.get_rope_index(input_ids[None], **layout)[0][:, 0]
        return EncodedPrompt(keys, embeddings, positions)

    @disable_cudnn_attention()
    def _encode_image(self, image: PromptImage) -> _EncodedImage:
        batch = self._run_processor(str(self.processor.image_token), [image], 1, add_special_tokens=False)
        output = self.model.model.get_image_features(**{name: batch[name] for name in VISION_INPUTS[self._model_type]})
        features = torch.cat(list(output.pooler_output))
        return _EncodedImage(batch["input_ids"][0].tolist(), features, batch.get("image_grid_thw"))

    def _format_chat(self, prompt: Prompt, answer_prefix: str) -> str:
        """The conversation as text, ending in the `answer_prefix`."""
        parts = [part if isinstance(part, PromptImage) else self._escape_control_tokens(part) for part in prompt]
        if self._template_moves_images:  # written as text, an image token keeps its position
            image_token = f"{self.processor.image_token}\n"
            parts = ["".join(image_token if isinstance(part, PromptImage) else part for part in parts)]
        chat = self._apply_template(parts)
        if chat.rstrip().endswith("<think>"):  # close it, or the model's reasoning would be taken for its answer
            chat += "\n</think>\n\n"
        separator = " " if answer_prefix and not chat[-1].isspace() else ""
        return chat + separator + answer_prefix

    def _apply_template(self, parts: Sequence[str | PromptImage | None]) -> str:
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        message = {"role": "user", "content": content}
        return self.processor.apply_chat_template([message], add_generation_prompt=True, tokenize=False)

    @cached_property
    def _template_moves_images(self) -> bool:
        """Whether the chat template moves every image to the front of a message, as LLaVA's do."""
        return self._apply_template(["text", None]) == self._apply_template([None, "text"])

    def _escape_control_tokens(self, text: str) -> str:
        """Insert a space into `<image>` and the like, so that a user's text stays text."""
        return self._control_token_pattern.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    @cached_property
    def _control_token_pattern(self) -> re.Pattern[str]:
        tokens = [token for token in self.processor.tokenizer.get_added_vocab() if token[0] in "<["]
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def _needs_bos_token(self, chat: str) -> bool:
        bos_token = self.processor.tokenizer.bos_token
        return not (bos_token and chat.startswith(bos_token))

    def _is_finished(self, tokens: list[int], sampling: Sampling) -> bool:
        eos_tokens = self.model.generation_config.eos_token_id
        if tokens[-1] in (eos_tokens if isinstance(eos_tokens, list) else [eos_tokens]):
            return True
        return sampling.one_line and "\n" in self._decode(tokens).lstrip()

    def _decode(self, tokens: list[int]) -> str:
        return self.processor.tokenizer.decode(tokens, skip_special_tokens=True)


def _pad_for_qwen(image: Image.Image) -> Image.Image:
    min_side = math.ceil(max(image.size) / _QWEN_MAX_ASPECT_RATIO)
    size = max(image.width, min_side), max(image.height, min_side)
    return image if size == image.size else ImageOps.pad(image, size)
