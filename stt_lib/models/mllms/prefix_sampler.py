"""The fast sampler: continuous batching with prefix sharing.

A prompt computes only the tokens that it does not share with the previous prompt: the few-shot examples once for a
run, an image once for its queries, and a query once for its K samples. A finished sample frees its slots in the KV
cache and the next prompt joins at once, so every forward pass is full.
"""

import math
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stt_lib.errors import SttError
from stt_lib.models.mllms.shared_kv_cache import SharedKvCache
from stt_lib.querying import Sampling, sample_tokens

_MAX_PREFILL_TOKENS = 512  # no further prompt joins a pass that has this many prompt tokens


class EncodedPrompt(NamedTuple):
    keys: list[Hashable]
    """For each token. Equal where two prompts have the same text token, or the same patch of the same image."""
    embeddings: Tensor
    positions: Tensor
    """[axes, length], with three axes for a Qwen prompt with images, and otherwise one."""


@dataclass
class Sample:
    """One answer in progress, for seed `index` of prompt `request`."""

    request: int
    index: int
    rng: random.Random
    slots: list[int]
    position: int
    tokens: list[int] = field(default_factory=list)


class PrefixSampler:
    def __init__(self, model: Any, max_samples: int, max_slots: int) -> None:
        self._model, self._kv_cache = model, SharedKvCache(model.get_decoder())
        self._max_samples, self._max_slots = max_samples, max_slots
        self._active: list[Sample] = []
        self._prefix_keys: list[Hashable] = []  # the previous prompt, kept for the next one to share
        self._prefix_slots: list[int] = []

    def generate(
        self,
        requests: Iterable[tuple[EncodedPrompt, Sequence[int]]],
        sampling: Sampling,
        is_finished: Callable[[list[int]], bool],
    ) -> Iterator[list[Sample]]:
        """Draw one sample for each seed of each (prompt, seeds), and yield those that each pass finishes."""
        queue = enumerate(requests)
        while (logits := self._run_pass(queue)) is not None:
            tokens = sample_tokens(logits, [sample.rng.random() for sample in self._active], sampling)
            samples, self._active, finished = self._active, [], []
            for sample, token in zip(samples, tokens, strict=True):
                sample.tokens.append(token)
                if len(sample.tokens) >= sampling.max_tokens or is_finished(sample.tokens):
                    finished.append(sample)
                else:
                    self._active.append(sample)
            if finished:
                yield finished

    def compute_first_logits(self, prompts: Iterable[EncodedPrompt]) -> Iterator[tuple[list[int], Tensor]]:
        """For each pass, yield the indices of its prompts and the logits of their answers' first tokens."""
        queue = enumerate((prompt, (0,)) for prompt in prompts)
        while (logits := self._run_pass(queue)) is not None:
            finished, self._active = self._active, []
            yield [sample.request for sample in finished], logits

    @torch.inference_mode()
    def _run_pass(self, queue: Iterator[tuple[int, tuple[EncodedPrompt, Sequence[int]]]]) -> Tensor | None:
        """Feed each active sample's last token, and as many new prompts as fit. Returns logits [samples, tokens]."""
        used_slots = set(self._prefix_slots).union(*(sample.slots for sample in self._active))
        free_slots = (slot for slot in count() if slot not in used_slots)
        embeddings, positions = [], []
        sequences = []  # the slots of a sequence, and how many at its end are new
        if self._active:
            last_tokens = torch.tensor([sample.tokens[-1] for sample in self._active], device=self._model.device)
            embeddings.append(self._model.get_input_embeddings()(last_tokens))
            positions.append(torch.tensor([[sample.position for sample in self._active]]))
        for sample in self._active:
            sample.slots.append(next(free_slots))
            sample.position += 1
            sequences.append((sample.slots, 1))
        decode_count, prefill_count = len(self._active), 0
        output_rows = list(range(decode_count))
        while self._has_capacity(len(used_slots), prefill_count) and (queued := next(queue, None)):
            request, (prompt, seeds) = queued
            # The last token is always fed, since its logits start the answer.
            key_pairs = zip(prompt.keys[:-1], self._prefix_keys, strict=False)
            shared_count = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], key_pairs))
            new_count = len(prompt.keys) - shared_count
            self._prefix_keys = prompt.keys
            self._prefix_slots = self._prefix_slots[:shared_count] + [next(free_slots) for _ in range(new_count)]
            embeddings.append(prompt.embeddings[shared_count:])
            positions.append(prompt.positions[:, shared_count:])
            sequences.append((self._prefix_slots, new_count))
            prefill_count += new_count
            next_position = int(prompt.positions.max()) + 1
            for index, seed in enumerate(seeds):
                self._active.append(Sample(request, index, random.Random(seed), [*self._prefix_slots], next_position))
                output_rows.append(decode_count + prefill_count - 1)
        if not self._active:
            return None
        axis_count = max(len(part) for part in positions)
        position_ids = torch.cat([part.expand(axis_count, -1) for part in positions], 1).to(self._model.device)
        position_ids = position_ids if axis_count == 1 else position_ids[:, None]
        hidden = self._kv_cache.run(torch.cat(embeddings), position_ids, *_build_causal_mask(sequences), decode_count)
        return check_finite(self._model.get_output_embeddings()(hidden[output_rows]))

    def _has_capacity(self, used_slot_count: int, prefill_count: int) -> bool:
        return not self._active or (
            len(self._active) < self._max_samples
            and prefill_count < _MAX_PREFILL_TOKENS
            and used_slot_count + prefill_count < self._max_slots
        )


def check_finite(logits: Tensor) -> Tensor:
    """Some models overflow in float16, and their output must not reach the cache."""
    if not logits.amax(-1).isfinite().all():
        raise SttError("The MLLM overflowed, and nothing of this batch was stored. Set precision=float32 or bfloat16.")
    return logits


def _build_causal_mask(sequences: list[tuple[list[int], int]]) -> tuple[np.ndarray, np.ndarray]:
    """The slots [n] of the new tokens, and the mask [n, slots] in which each attends to its sequence up to itself."""
    arrays = [(np.array(slots), new_count) for slots, new_count in sequences]
    slot_count = max(int(slots.max()) for slots, _ in arrays) + 1
    padded_count = math.ceil(slot_count / 64) * 64  # kernels are faster on aligned sizes
    visible = np.zeros((sum(new_count for _, new_count in arrays), padded_count), dtype=bool)
    row = 0
    for slots, new_count in arrays:
        visible[row : row + new_count, slots] = np.tri(new_count, len(slots), len(slots) - new_count, dtype=bool)
        row += new_count
    return np.concatenate([slots[-new_count:] for slots, new_count in arrays]), visible
