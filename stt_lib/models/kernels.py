"""Faster kernels for the modules of a transformers MLLM. Outside int8, they change results only by rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from stt_lib.models.hardware import Hardware
from stt_lib.models.int8 import quantize_layers
from stt_lib.models.layers import ACTIVATIONS, PackedLinear, TensorFunction, build_layers, should_pack_weights
from stt_lib.models.onnx_layers import LayerConfig


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """Disable cuDNN's attention, which torch prefers on an H100. It plans again at each length, so at each token."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def optimize_linear_layers(model: nn.Module, hardware: Hardware, cache_key: object = None) -> None:
    """Quantize or pack the linear layers of `model` in place. `cache_key` names them for the cache of int8 weights."""
    if hardware.precision == "int8":
        quantize_layers(model, cache_key)
    elif should_pack_weights(hardware):
        for name, layer in list(model.named_modules()):
            if type(layer) is nn.Linear:
                model.set_submodule(name, PackedLinear(layer.weight, layer.bias))


def optimize_vision_tower(tower: Any, hardware: Hardware, cache_key: object) -> None:
    """On a CPU, replace the layers of a SigLIP vision tower by those of `build_layers`."""
    config = tower.config
    if hardware.on_cpu and config.hidden_act in ACTIVATIONS:
        sizes = config.num_hidden_layers, config.num_attention_heads
        layer_config = LayerConfig(*sizes, config.layer_norm_eps, config.hidden_act, dynamic_range=True)
        layers = build_layers(tower.encoder.state_dict(), layer_config, hardware, (cache_key, "vision"))
        tower.encoder = _EncoderAdapter(layers)


class _EncoderAdapter(nn.Module):
    """Gives `layers` the interface of the `encoder` module of a transformers vision tower."""

    def __init__(self, layers: TensorFunction) -> None:
        super().__init__()
        self._layers = layers

    def forward(self, inputs_embeds: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        if attention_mask is not None:
            raise NotImplementedError("attention_mask must be None, since images are resized to the full square")
        return BaseModelOutput(last_hidden_state=self._layers(inputs_embeds))
