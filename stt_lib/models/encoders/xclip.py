"""X-CLIP, a video-text encoder whose frames attend to each other, so that it can tell their order."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from stt_lib.models.encoders.base import Encoder
from stt_lib.models.hardware import Hardware
from stt_lib.models.loading import TransformersModel


class XClipEncoder(TransformersModel, Encoder):
    """The model's video-specific text prompts are left out, since a text's embedding would then depend on the clip."""

    model_class_name, processor_class_name = "XCLIPModel", "VideoMAEImageProcessor"
    has_regions = False

    def __init__(self, name: str, hardware: Hardware, padding: str) -> None:
        super().__init__(name, hardware)
        config = self.checkpoint.config
        self.clip_frames = config.get("vision_config", {}).get("num_frames", 8)
        self.width, self.targetpad = config.get("projection_dim", 512), padding == "targetpad"

    def load_text(self) -> None:
        _ = self.model, self._tokenizer

    def load_vision(self) -> None:
        self.load()

    @cached_property
    def _tokenizer(self) -> Any:
        return self.load_component("AutoTokenizer", padding_side="right")

    @property
    def side(self) -> int:
        return self.model.config.vision_config.image_size

    def preprocess(self, images: Sequence[Image.Image]) -> Tensor:
        return self.processor(list(images), return_tensors="pt")["pixel_values"][0]

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """An image is embedded as a clip of identical frames."""
        return torch.stack([self.embed_clip([image] * self.clip_frames).mean(0) for image in pixels])

    @torch.inference_mode()
    def embed_clip(self, frames: Sequence[Any]) -> Tensor:
        """The model's own embedding of the clip is the mean of these frame embeddings."""
        model = self.model
        pooled = model.vision_model(self._to_device(self._collate_views(frames))).pooler_output
        return model.mit(model.visual_projection(pooled)[None]).last_hidden_state[0]

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        tokens = self._tokenize(texts, padding=True, truncation=True, max_length=self._context_length)
        return self.model.get_text_features(torch.tensor(tokens, device=self.hardware.device)).pooler_output

    def is_truncated(self, text: str) -> bool:
        return len(self._tokenize([text], verbose=False)[0]) > self._context_length

    @property
    def _context_length(self) -> int:
        return self.model.config.text_config.max_position_embeddings

    def _tokenize(self, texts: Sequence[str], **options: Any) -> list[list[int]]:
        return self._tokenizer(list(texts), split_special_tokens=True, **options)["input_ids"]
