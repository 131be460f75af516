"""CLIP and SigLIP with a ViT, from either library's weights, on our own towers."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stt_lib.errors import SttError
from stt_lib.models.checkpoints import wrap_loading_errors
from stt_lib.models.encoders.base import Encoder
from stt_lib.models.encoders.towers import ClipVisionTower, SiglipVisionTower, TextTower, Tower
from stt_lib.models.layers import ACTIVATIONS
from stt_lib.models.onnx_layers import LayerConfig

type TowerName = Literal["text", "vision"]

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class VitEncoder(Encoder):
    """A subclass reads one library's format: the configuration, the weights, the tokenizer and the preprocessing."""

    name: str
    is_siglip: bool
    quantization_version = 2
    """Part of the identity in int8, unless it is 0. Increment it when the int8 embeddings change."""

    @abstractmethod
    def _get_layer_config(self, tower: TowerName) -> LayerConfig: ...

    @abstractmethod
    def _load_weights(self, tower: TowerName) -> Mapping[str, Tensor]:
        """Return the weights of `tower`, named as in transformers."""

    @abstractmethod
    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Return token ids, truncated to the context length. SigLIP's are also padded to it."""

    @abstractmethod
    def _resize_image(self, image: Image.Image) -> np.ndarray:
        """Resize and crop `image` as the library does, giving uint8 [side, side, 3]."""

    @abstractmethod
    def _get_mean_and_std(self) -> tuple[Sequence[float], Sequence[float]]: ...

    @abstractmethod
    def _get_checkpoint_identity(self) -> dict[str, str]: ...

    def get_identity(self) -> dict[str, str]:
        return self.get_identity_for_precision(self.hardware.precision)

    def get_identity_for_precision(self, precision: str) -> dict[str, str]:
        identity = self._get_checkpoint_identity() | {"precision": precision}
        if precision == "int8" and self.quantization_version:
            identity["quantization"] = str(self.quantization_version)
        return identity

    def load_text(self) -> None:
        _ = self._text_tower, self._tokenize([""])

    def load_vision(self) -> None:
        _ = self._vision_tower, self._resize_image(Image.new("RGB", (self.side, self.side)))

    @cached_property
    def _text_tower(self) -> TextTower:
        return self._load_tower("text", TextTower, lambda tower: tower([]))

    @cached_property
    def _vision_tower(self) -> ClipVisionTower | SiglipVisionTower:
        no_pixels = self._to_device(torch.zeros(0, 3, self.side, self.side))
        tower_type: Any = SiglipVisionTower if self.is_siglip else ClipVisionTower
        return self._load_tower("vision", tower_type, lambda tower: tower(no_pixels, _select_no_tokens))

    def _load_tower[T: Tower](self, name: TowerName, tower_type: type[T], run_empty_batch: Callable[[T], object]) -> T:
        """Each tower loads alone, since a query by text needs no vision. An empty batch reveals missing weights."""
        with wrap_loading_errors(self.name):
            weights, config = _split_attention_weights(self._load_weights(name)), self._get_layer_config(name)
            if config.activation not in ACTIVATIONS:
                raise SttError(f"{self.name} has hidden_act={config.activation}. Supported: {', '.join(ACTIVATIONS)}.")
            # CLIP's short texts are fast in float32, and a text's rounding error repeats in every query that uses it.
            hardware = self.hardware.unquantized if config.causal else self.hardware
            try:
                tower = tower_type(weights, config, hardware, (self._get_checkpoint_identity(), name))
                run_empty_batch(tower)
            except KeyError as error:
                raise ValueError(f"it lacks weights, such as {error}") from None
        return tower

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self._text_tower(self._tokenize(texts))

    def preprocess(self, images: Sequence[Image.Image]) -> Tensor:
        return self._collate_views([self._resize_image(image) for image in images])

    def prepare_views(self, image: Image.Image, digest: str, indices: Sequence[int]) -> list[np.ndarray]:
        """Views stay in uint8 until they reach the device, which is a quarter of the bytes to copy."""
        return [self._resize_image(self._render_view(image, digest, index)) for index in indices]

    def _collate_views(self, views: Sequence[np.ndarray]) -> Tensor:
        device = self.hardware.device
        batch = torch.empty(len(views), *views[0].shape, dtype=torch.uint8, pin_memory=device.startswith("cuda"))
        np.stack(views, out=batch.numpy())
        mean, std = (torch.tensor(values, device=device).view(-1, 1, 1) for values in self._get_mean_and_std())
        pixels = batch.to(device).permute(0, 3, 1, 2).contiguous().float()
        return pixels.mul_(1 / 255).sub_(mean).div_(std)

    @torch.inference_mode()
    def embed_pixels(self, pixels: Tensor) -> Tensor:
        return self._embed_with_tokens(pixels, _select_no_tokens)[0]

    def _embed_with_tokens(self, pixels: Tensor, pool: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        return self._vision_tower(self._to_device(pixels), pool)


def _select_no_tokens(patches: Tensor) -> Tensor:
    return patches[:, :0]


def _split_attention_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Add q_proj, k_proj and v_proj for each in_proj of a `torch.nn.MultiheadAttention`, as views."""
    result = dict(weights)
    for name, weight in weights.items():
        if "in_proj_" in name:
            for part, chunk in zip("qkv", weight.chunk(3), strict=True):
                result[name.replace("in_proj_", f"{part}_proj.")] = chunk
    return result
