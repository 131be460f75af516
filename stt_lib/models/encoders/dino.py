"""DINOv2, an encoder for images alone."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from PIL import Image
from torch import Tensor

from stt_lib.errors import SttError
from stt_lib.models.encoders.base import Encoder
from stt_lib.models.hardware import Hardware
from stt_lib.models.loading import TransformersModel

DINO_TYPES = ("dinov2", "dinov2_with_registers")


class DinoEncoder(TransformersModel, Encoder):
    """An image's embedding is its class token, after the checkpoint's own resizing and cropping."""

    model_class_name, processor_class_name = "AutoModel", "AutoImageProcessor"
    has_regions = has_texts = False

    def __init__(self, name: str, hardware: Hardware, padding: str) -> None:
        super().__init__(name, hardware)
        self.width, self.targetpad = self.checkpoint.config.get("hidden_size", 768), padding == "targetpad"

    def load_vision(self) -> None:
        self.load()

    @property
    def side(self) -> int:
        return self.processor.size["shortest_edge"]

    def preprocess(self, images: Sequence[Image.Image]) -> Tensor:
        return self.processor(images=list(images), return_tensors="pt")["pixel_values"]

    @torch.inference_mode()
    def embed_pixels(self, pixels: Tensor) -> Tensor:
        return self.model(pixel_values=self._to_device(pixels)).pooler_output

    def load_text(self) -> NoReturn:
        raise SttError(
            f"{self.checkpoint.name} embeds images alone, so it cannot embed modification texts or captions. Use an "
            "image-text encoder, or choose the method 'image'."
        )

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        self.load_text()

    def is_truncated(self, text: str) -> bool:
        return False
