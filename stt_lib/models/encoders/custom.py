"""A user's own encoder: any object with a `name`, `embed_images`, and `embed_texts` or `embed_queries`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stt_lib.errors import SttError, summarize_error
from stt_lib.models.encoders.base import Encoder
from stt_lib.models.hardware import Hardware
from stt_lib.settings import check_encoder_object
from stt_lib.support.custom_code import wrap_user_errors


class PilEncoder(Encoder):
    """An encoder that does its own preprocessing. It gets whole images as they are, and crops as squares."""

    has_regions = False
    side = 384

    def preprocess(self, images: Sequence[Image.Image]) -> Any:
        return list(images)

    def embed_pixels(self, pixels: Any) -> Tensor:
        return self.embed_views(pixels)


class CustomEncoder(PilEncoder):
    def __init__(self, model: Any, hardware: Hardware, padding: str) -> None:
        check_encoder_object(model)
        self._model, self._name, self.hardware, self.targetpad = model, model.name, hardware, padding == "targetpad"
        self.side = getattr(model, "side", self.side)
        self.has_texts = callable(getattr(model, "embed_texts", None))
        self.is_joint = callable(getattr(model, "embed_queries", None))

    def get_identity(self) -> dict[str, str]:
        return {"model": self._name, "revision": "own object"}

    def load_text(self) -> None:
        """The object loads itself."""

    load_vision = load_text

    def embed_views(self, views: Sequence[Any]) -> Tensor:
        return self._call_model("embed_images", list(views))

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        if not self.has_texts:
            raise SttError(f"The encoder {self._name!r} has no embed_texts. Add it, or choose the method joint.")
        return self._call_model("embed_texts", list(texts))

    def embed_queries(self, images: Sequence[Image.Image], texts: Sequence[str]) -> Tensor:
        return self._call_model("embed_queries", list(images), list(texts))

    def is_truncated(self, text: str) -> bool:
        return False

    @torch.no_grad()
    def _call_model(self, function_name: str, *inputs: list[Any]) -> Tensor:
        """The validated embeddings [n, d] that the object's function returns for lists of length n."""
        source, count = f"{function_name} of the encoder {self._name!r}", len(inputs[0])
        with wrap_user_errors(source):
            output = getattr(self._model, function_name)(*inputs)
        try:
            vectors = output.cpu().float() if isinstance(output, Tensor) else torch.tensor(np.array(output, np.float32))
        except (TypeError, ValueError, RuntimeError) as error:
            raise SttError(f"{source} must give a tensor or an array [n, d] ({summarize_error(error)}).") from None
        if vectors.ndim != 2 or len(vectors) != count or not vectors.shape[1]:
            raise SttError(f"{source} gave the shape {list(vectors.shape)}. It must be [{count}, d].")
        if vectors.shape[1] != (self.width or vectors.shape[1]):
            raise SttError(f"{source} gave {vectors.shape[1]} dimensions after {self.width}. All vectors must share d.")
        if not vectors.isfinite().all():
            raise SttError(f"{source} gave NaN or infinite values, and nothing of this batch was stored.")
        if not vectors.any(1).all():
            raise SttError(
                f"{source} gave a vector of zeros, which has no direction. Nothing of this batch was stored."
            )
        self.width = vectors.shape[1]
        return vectors
