"""The pre-norm transformer layers that CLIP, SigLIP and SmolVLM's vision tower share, on any device."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stt_lib.models.hardware import Hardware
from stt_lib.models.int8 import Int8Linear, load_quantized_weights
from stt_lib.models.onnx_layers import LayerConfig, OnnxLayers
from stt_lib.support.tiling import has_onednn

type TensorFunction = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, TensorFunction] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda values: values * torch.sigmoid(1.702 * values),
}
_LINEARS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj", "mlp.fc1", "mlp.fc2")
_NORMS = ("layer_norm1", "layer_norm2")
_TYPICAL_ROW_COUNT = 64
_MAX_ATTENTION_SCORES = 2**20  # computed at a time, so that they stay in the CPU's cache


def build_layers(
    weights: Mapping[str, Tensor], config: LayerConfig, hardware: Hardware, cache_key: object
) -> TensorFunction:
    """Return the function of the first `config.layer_count` layers, from [B, length, width] to the same shape.

    `weights` are named as in transformers, from "layers.0". `cache_key` names them for the cache of int8 weights.
    """
    modules = [f"layers.{index}.{module}" for index in range(config.layer_count) for module in _LINEARS + _NORMS]
    weights = {f"{name}.{part}": weights[f"{name}.{part}"] for name in modules for part in ("weight", "bias")}
    # ONNX Runtime supports each new Python late, so it is optional.
    if hardware.on_cpu and hardware.dtype == torch.float32 and find_spec("onnxruntime"):
        return OnnxLayers(weights, config, hardware.precision == "int8", cache_key)
    return TorchLayers(weights, config, hardware, cache_key)


def should_pack_weights(hardware: Hardware) -> bool:
    return hardware.on_cpu and (hardware.precision == "float32" or hardware.fast_bfloat16) and has_onednn()


class PackedLinear(nn.Module):
    """A linear layer whose weights are reordered for oneDNN once, where `nn.Linear` reorders them on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROW_COUNT)
        self._bias = None if bias is None else bias.detach()

    def forward(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self._weight, self._bias, "none", [], "")


class TorchLayers:
    """The torch counterpart of `OnnxLayers`."""

    def __init__(
        self, weights: Mapping[str, Tensor], config: LayerConfig, hardware: Hardware, cache_key: object
    ) -> None:
        self._config = config
        self._unfused_attention = hardware.on_cpu and hardware.fast_bfloat16 and not config.causal
        self._modules: dict[str, TensorFunction] = {}
        matrices = {name: weight for name, weight in weights.items() if weight.ndim == 2}
        quantized = load_quantized_weights(matrices, cache_key) if hardware.precision == "int8" else {}
        for name in (name.removesuffix(".bias") for name in weights if name.endswith(".bias")):
            bias = weights[f"{name}.bias"].to(hardware.device, hardware.dtype)
            if f"{name}.weight" in quantized:
                self._modules[name] = Int8Linear(quantized[f"{name}.weight"], quantized[f"{name}.weight.scale"], bias)
                continue
            weight = weights[f"{name}.weight"].to(bias)
            if weight.ndim == 1:
                options: dict[str, Any] = {"normalized_shape": weight.shape, "eps": config.epsilon}
                self._modules[name] = partial(functional.layer_norm, weight=weight, bias=bias, **options)
            elif should_pack_weights(hardware):
                self._modules[name] = PackedLinear(weight, bias)
            else:
                self._modules[name] = partial(functional.linear, weight=weight, bias=bias)

    def __call__(self, hidden: Tensor) -> Tensor:
        activate = ACTIVATIONS[self._config.activation]
        for index in range(self._config.layer_count if len(hidden) else 0):
            *qkv, output, fc1, fc2, norm1, norm2 = (self._modules[f"layers.{index}.{n}"] for n in _LINEARS + _NORMS)
            normalized = norm1(hidden)
            heads = (project(normalized).unflatten(2, (self._config.head_count, -1)).transpose(1, 2) for project in qkv)
            hidden = hidden + output(self._attend(*heads).transpose(1, 2).flatten(2))
            hidden = hidden + fc2(activate(fc1(norm2(hidden))))
        return hidden

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend over [B, heads, length, head width]. On many CPUs the fused kernel gains nothing from bfloat16."""
        if not self._unfused_attention:
            return functional.scaled_dot_product_attention(query, key, value, is_causal=self._config.causal)
        head_count = max(torch.get_num_threads(), _MAX_ATTENTION_SCORES // query.shape[2] ** 2)
        output = torch.empty_like(query)
        for sequence in zip(query * query.shape[3] ** -0.5, key, value, output, strict=True):
            for q, k, v, out in zip(*(heads.split(head_count) for heads in sequence), strict=True):
                out.copy_(torch.softmax(q @ k.mT, -1) @ v)
        return output
