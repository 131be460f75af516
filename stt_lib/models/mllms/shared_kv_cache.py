"""A KV cache that many sequences share.

Positions are already rotated into the keys, so a token may be stored in any slot, and a mask selects the slots that
each token attends to. Sequences with a common prefix read one copy of it, and nothing is padded.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from stt_lib.models.kernels import disable_cudnn_attention

_ATTENTION_NAME = "stt_shared_kv_cache"
_SPARE_SLOTS = 1024  # allocated whenever the cache grows
_CHUNKED_DEVICES = {"cpu"}  # most slots are masked; a CPU gains by skipping them, a GPU by making one call
_DECODE_CHUNK_SIZE, _PREFILL_CHUNK_SIZE = 16, 80  # tokens


class _Chunk(NamedTuple):
    """Consecutive new tokens, the slots that any of them attends to, and their additive mask over those slots."""

    rows: slice
    slots: Tensor
    mask: Tensor


class SharedKvCache:
    def __init__(self, decoder: Any) -> None:
        from transformers import AttentionInterface

        self._decoder = decoder
        self._layers: dict[int, Tensor] = {}  # [slots, 2, key-value heads, head size]
        self._new_slots, self._slot_count = torch.empty(0), 0
        self._chunks: list[_Chunk] = []
        AttentionInterface.register(_ATTENTION_NAME, _compute_attention)

    @disable_cudnn_attention()
    def run(
        self, embeddings: Tensor, positions: Tensor, slots: np.ndarray, visible: np.ndarray, decode_count: int
    ) -> Tensor:
        """Hidden states of n new tokens, which are stored in `slots` [n] and attend to `visible` [n, slots].

        The first `decode_count` tokens each continue a different sequence. The rest are prompt tokens.
        """
        config, device = self._decoder.config, embeddings.device
        token_count, self._slot_count = visible.shape
        self._new_slots, self._chunks = torch.from_numpy(slots).to(device), []
        starts = [0]
        if device.type in _CHUNKED_DEVICES:
            starts = [*range(0, decode_count, _DECODE_CHUNK_SIZE)]
            starts += range(decode_count, token_count, _PREFILL_CHUNK_SIZE)
        group_size = config.num_attention_heads // config.num_key_value_heads
        for start, stop in pairwise([*starts, token_count]):
            is_attended = visible[start:stop].any(0)
            padded_count = math.ceil(is_attended.sum() / 32) * 32  # kernels are faster on aligned sizes
            chunk_slots = np.argsort(~is_attended, kind="stable")[:padded_count]
            is_masked = torch.from_numpy(~visible[start:stop].take(chunk_slots, axis=1)).to(device)
            mask = torch.zeros_like(is_masked, dtype=embeddings.dtype).masked_fill_(is_masked, -torch.inf)
            slot_tensor = torch.from_numpy(chunk_slots).to(device)
            self._chunks.append(_Chunk(slice(start, stop), slot_tensor, mask.repeat(group_size, 1)))
        original_attention, config._attn_implementation = config._attn_implementation, _ATTENTION_NAME
        try:
            output = self._decoder(
                inputs_embeds=embeddings[None], position_ids=positions, use_cache=False, kv_cache=self
            )
        finally:
            config._attn_implementation = original_attention
        return output.last_hidden_state[0]

    def compute_attention(self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Store the new tokens' keys and values, and return their attention output [1, n, heads, head size]."""
        _, head_count, _, head_size = query.shape
        group_count = key.shape[1]
        layer = self._layers.get(layer_index, key.new_zeros(0, 2, group_count, head_size))
        if len(layer) < self._slot_count:
            added_count = self._slot_count - len(layer) + _SPARE_SLOTS
            layer = self._layers[layer_index] = pad(layer, (0, 0, 0, 0, 0, 0, 0, added_count))
        layer.index_copy_(0, self._new_slots, torch.cat([key, value]).permute(2, 0, 1, 3))
        outputs = []
        for rows, slots, mask in self._chunks:
            keys, values = layer.index_select(0, slots).permute(1, 2, 0, 3).split(1)
            # The heads of a group are concatenated as extra queries, which avoids repeating the keys.
            queries = query[:, :, rows].reshape(1, group_count, -1, head_size)
            output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
            outputs.append(output.reshape(1, head_count, -1, head_size).transpose(1, 2))
        return torch.cat(outputs, 1)


def _compute_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    kv_cache: SharedKvCache,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    return kv_cache.compute_attention(module.layer_idx, query, key, value, scaling), None
