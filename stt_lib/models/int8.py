"""Quantization for `precision=int8`. It needs no calibration, so the int8 weights depend on the checkpoint alone.

A few outlier activations would take up the whole 8-bit range. Each token therefore has its own scale, and its channels
are first mixed by a Hadamard rotation R. The weights are rotated too, so that (x R)(W R)^T = x W^T.
"""

import math
from collections.abc import Mapping
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor, nn

from stt_lib.models.tensor_cache import load_or_compute_tensors
from stt_lib.support.tiling import has_onednn

MIN_MAGNITUDE = 1e-20  # prevents a division by zero when a row is all zeros
_ROTATION_SIZE = 32  # channels mixed at a time; 64 costs twice as much for little accuracy


@cache
def build_rotation(width: int) -> Tensor:
    """Return an orthonormal Hadamard matrix whose size divides `width`."""
    size = math.gcd(width, _ROTATION_SIZE)
    base = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32)
    return reduce(torch.kron, [base] * int(math.log2(size)), base[:1, :1]) / math.sqrt(size)


def rotate_channels(rows: Tensor) -> Tensor:
    rotation = build_rotation(rows.shape[-1])
    return (rows.reshape(-1, len(rotation)) @ rotation).view(rows.shape)


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate and round `weight` [out, in]. Return the int8 values [in, out] and the scale of each output [out].

    AVX2 adds two adjacent products in 16 bits, so the sum of two adjacent weights must also fit in 8 bits.
    """
    rotated = rotate_channels(weight.detach().float())
    pair_sums = rotated[:, :-1:2] + rotated[:, 1::2]
    scale = torch.cat([rotated, pair_sums], 1).abs_().amax(1).clamp_min(MIN_MAGNITUDE) / 127
    return rotated.div_(scale[:, None]).round_().to(torch.int8).T.contiguous(), scale


def load_quantized_weights(weights: Mapping[str, Tensor], cache_key: object) -> dict[str, Tensor]:
    """Return the int8 values of each weight under NAME and its scale under NAME.scale, cached by `cache_key`."""

    def quantize_all() -> dict[str, Tensor]:
        quantized = {}
        for name, weight in weights.items():
            quantized[name], quantized[f"{name}.scale"] = quantize_weight(weight)
        return quantized

    return load_or_compute_tensors(("int8", cache_key, sorted(weights)), quantize_all)


def quantize_layers(model: nn.Module, cache_key: object, within: str = "") -> None:
    """Replace each `nn.Linear` of `model` whose name contains `within` by an `Int8Linear`."""
    layers = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear and within in name}
    quantized = load_quantized_weights({name: layer.weight for name, layer in layers.items()}, cache_key)
    for name, layer in layers.items():
        model.set_submodule(name, Int8Linear(quantized[name], quantized[f"{name}.scale"], layer.bias))


class Int8Linear(nn.Module):
    """A linear layer on the result of `quantize_weight`. Without oneDNN, the same integers multiply in float32."""

    def __init__(self, values: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = scale.new_empty(0)  # some models read `weight.dtype`
        self._scale = scale
        self._zero_points = torch.zeros(len(scale), dtype=torch.long)
        self._bias = scale.new_zeros(()) if bias is None else bias.detach()
        if has_int8_kernel():
            self._values = torch.ops.onednn.qlinear_prepack(values.T.contiguous(), None)
        else:
            self._values = values * scale

    def forward(self, rows: Tensor) -> Tensor:
        rotated = rotate_channels(rows.detach().reshape(-1, rows.shape[-1]))
        row_scale = rotated.abs().amax(1, keepdim=True).clamp_min_(MIN_MAGNITUDE).div_(127)
        levels = rotated.div_(row_scale).add_(128.5).to(torch.int32).to(torch.uint8)  # two casts are faster than one
        if self._values.is_mkldnn:
            product = _multiply_int8(levels, self._values, self._scale, self._zero_points)
        else:
            product = (levels - 128.0) @ self._values
        return torch.addcmul(self._bias, product, row_scale, out=product).view(*rows.shape[:-1], len(self._scale))


@cache
def has_int8_kernel() -> bool:
    """Test oneDNN's int8 operators once, since they are private to torch."""
    levels = torch.full((2, 4), 255, dtype=torch.uint8)
    values = torch.full((2, 4), 63, dtype=torch.int8)
    try:
        packed = has_onednn() and torch.ops.onednn.qlinear_prepack(values, None)
        product = _multiply_int8(levels, packed, torch.ones(2).float(), torch.zeros(2).long())
    except AttributeError, RuntimeError, TypeError:
        return False
    return bool((product == 4 * 127 * 63).all())


def _multiply_int8(levels: Tensor, packed: Any, scale: Tensor, zero_points: Tensor) -> Tensor:
    """Return (levels - 128) @ (values x scale), where `packed` holds the int8 values."""
    return torch.ops.onednn.qlinear_pointwise(
        levels, 1.0, 128, packed, scale, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )
