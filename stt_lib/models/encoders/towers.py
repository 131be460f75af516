"""The text and vision towers of CLIP and SigLIP, as functions of a state dict that is named as in transformers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from stt_lib.models.hardware import Hardware
from stt_lib.models.layers import ACTIVATIONS, build_layers
from stt_lib.models.onnx_layers import LayerConfig


class Tower:
    """`weights` are one tower's, without the prefix "text_model." or "vision_model.". They may be memory-mapped."""

    def __init__(
        self, weights: Mapping[str, Tensor], config: LayerConfig, hardware: Hardware, cache_key: object
    ) -> None:
        self._weights, self._config, self._hardware = weights, config, hardware
        self._device_weights: dict[str, Tensor] = {}
        layer_weights = {name.removeprefix("encoder."): weight for name, weight in weights.items()}
        self._layers = build_layers(layer_weights, config, hardware, cache_key)

    def _get_weight(self, name: str) -> Tensor:
        if name not in self._device_weights:
            self._device_weights[name] = self._weights[name].to(self._hardware.device, self._hardware.dtype)
        return self._device_weights[name]

    def _get_parameters(self, module: str) -> tuple[Tensor, Tensor]:
        return self._get_weight(f"{module}.weight"), self._get_weight(f"{module}.bias")

    def _apply_linear(self, rows: Tensor, module: str) -> Tensor:
        return functional.linear(rows, *self._get_parameters(module))

    def _apply_norm(self, rows: Tensor, module: str) -> Tensor:
        return functional.layer_norm(rows, rows.shape[-1:], *self._get_parameters(module), self._config.epsilon)

    def _add_mlp(self, rows: Tensor, norm: str, mlp: str) -> Tensor:
        hidden = self._apply_linear(self._apply_norm(rows, norm), f"{mlp}.fc1")
        return rows + self._apply_linear(ACTIVATIONS[self._config.activation](hidden), f"{mlp}.fc2")

    def _add_positions(self, tokens: Tensor) -> Tensor:
        return tokens + self._get_weight("embeddings.position_embedding.weight")[: tokens.shape[1]]

    def _embed_patches(self, pixels: Tensor, bias: Tensor | None = None) -> Tensor:
        kernel = self._get_weight("embeddings.patch_embedding.weight")
        return functional.conv2d(pixels, kernel, bias, stride=kernel.shape[-1]).flatten(2).mT.contiguous()

    def _attend_from_query(self, query: Tensor, tokens: Tensor, module: str) -> Tensor:
        """Return the attention [B, width] of one `query` [B, width] over `tokens` [B, T, width].

        The key projection moves onto the query and the value projection after the weighted sum, so that no token is
        projected. The key bias adds the same to every score, and drops out of the softmax.
        """
        heads = (self._config.head_count, -1)
        query = self._apply_linear(query, f"{module}.q_proj").unflatten(1, heads)
        key_weight = self._get_weight(f"{module}.k_proj.weight").unflatten(0, heads)
        value_weight, value_bias = self._get_parameters(f"{module}.v_proj")
        scores = torch.einsum("bhc,hcw->bhw", query * query.shape[2] ** -0.5, key_weight) @ tokens.mT
        values = torch.einsum("bhw,hcw->bhc", scores.softmax(-1) @ tokens, value_weight.unflatten(0, heads))
        return self._apply_linear(values.flatten(1) + value_bias, f"{module}.out_proj")

    def _attend_to_self(self, tokens: Tensor, module: str) -> Tensor:
        """Return the attention over each token alone, in which the softmax is 1 whatever the query."""
        return self._apply_linear(self._apply_linear(tokens, f"{module}.v_proj"), f"{module}.out_proj")


class TextTower(Tower):
    def __call__(self, token_ids: Sequence[Sequence[int]]) -> Tensor:
        """Embed each sequence by its last token, giving [B, d].

        The batch is padded only to its longest sequence. In CLIP, which is causal, the padding changes nothing. In
        SigLIP, every sequence has the full length already.
        """
        length = max(map(len, token_ids), default=1)
        padded = torch.tensor([[*ids, *[0] * (length - len(ids))] for ids in token_ids], dtype=torch.long)
        table = self._weights["embeddings.token_embedding.weight"]  # only the rows that are used are read from disk
        tokens = table[padded.view(-1, length)].to(self._hardware.device, self._hardware.dtype)
        hidden = self._layers(self._add_positions(tokens))
        last = self._apply_norm(hidden[range(len(hidden)), [len(ids) - 1 for ids in token_ids]], "final_layer_norm")
        if self._config.causal:
            return last @ self._get_weight("text_projection.weight").T
        return self._apply_linear(last, "head")


class ClipVisionTower(Tower):
    """Pools by the class token. The last layer is computed for that token alone, outside `build_layers`."""

    def __init__(
        self, weights: Mapping[str, Tensor], config: LayerConfig, hardware: Hardware, cache_key: object
    ) -> None:
        super().__init__(weights, replace(config, layer_count=config.layer_count - 1), hardware, cache_key)

    def __call__(self, pixels: Tensor, pool: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """As `Encoder._embed_with_tokens`."""
        class_token = self._get_weight("embeddings.class_embedding").expand(len(pixels), 1, -1)
        tokens = self._add_positions(torch.cat([class_token, self._embed_patches(pixels)], 1))
        hidden = self._layers(self._apply_norm(tokens, "pre_layrnorm"))  # misspelt in transformers

        layer = f"encoder.layers.{self._config.layer_count}"
        normalized = self._apply_norm(hidden, f"{layer}.layer_norm1")
        images = hidden[:, 0] + self._attend_from_query(normalized[:, 0], normalized, f"{layer}.self_attn")
        images = self._add_mlp(images, f"{layer}.layer_norm2", f"{layer}.mlp")
        pooled = self._apply_norm(pool(hidden[:, 1:]), f"{layer}.layer_norm1")
        return self._project(images), self._project(self._attend_to_self(pooled, f"{layer}.self_attn"))

    def _project(self, rows: Tensor) -> Tensor:
        return self._apply_norm(rows, "post_layernorm") @ self._get_weight("visual_projection.weight").T


class SiglipVisionTower(Tower):
    """Pools by a head in which one learned probe attends to the patches."""

    def __call__(self, pixels: Tensor, pool: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """As `Encoder._embed_with_tokens`."""
        tokens = self._embed_patches(pixels, self._get_weight("embeddings.patch_embedding.bias"))
        hidden = self._apply_norm(self._layers(self._add_positions(tokens)), "post_layernorm")
        probe = self._get_weight("head.probe")[0].expand(len(pixels), -1)
        images = self._attend_from_query(probe, hidden, "head.attention")
        pooled = self._attend_to_self(pool(hidden), "head.attention")
        return self._add_mlp(images, "head.layernorm", "head.mlp"), self._add_mlp(pooled, "head.layernorm", "head.mlp")
