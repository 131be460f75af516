"""Multimodal sentence-transformers models, such as BGE-VL and Qwen3-VL-Embedding, as joint encoders."""

import json
from collections.abc import Sequence
from typing import Any

import huggingface_hub as hub
from PIL import Image
from torch import Tensor

from stt_lib.errors import SttError
from stt_lib.models.checkpoints import wrap_loading_errors
from stt_lib.models.encoders.custom import PilEncoder
from stt_lib.models.encoders.sentences import SentenceEncoder
from stt_lib.models.hardware import Hardware


class MultimodalEncoder(SentenceEncoder, PilEncoder):
    """Gallery images are embedded as documents, and texts and pairs as queries, each with the model's own prompt."""

    is_joint = True

    def __init__(self, name: str, hardware: Hardware, padding: str, trust_remote_code: bool) -> None:
        super().__init__(name, hardware)
        checkpoint = self.checkpoint
        is_on_disk = (checkpoint.directory / "modules.json").exists()
        if not is_on_disk and (checkpoint.local or "modules.json" not in checkpoint.list_remote_files()):
            raise SttError(
                f"{name} is not an image-text encoder that is supported: it is neither a CLIP nor a SigLIP of fixed "
                "resolution, and it lacks the modules.json of a sentence-transformers model."
            )
        self.targetpad, self.trust_remote_code = padding == "targetpad", trust_remote_code

    def load_vision(self) -> None:
        self.load_text()

    def _load_model(self) -> Any:
        with wrap_loading_errors(self.checkpoint.name):
            self._fetch_or_refuse_code()
        model = super()._load_model()
        if not model.supports("image"):
            raise SttError(f"The encoder {self.checkpoint.name} takes no images. Choose a multimodal model.")
        return model

    def embed_views(self, views: Sequence[Image.Image]) -> Tensor:
        return self._encode(self.model.encode_document, views)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        # A bare string that names an image file or a URL would be opened.
        return self._encode(self.model.encode_query, [{"text": text} for text in texts])

    def embed_queries(self, images: Sequence[Image.Image], texts: Sequence[str]) -> Tensor:
        if not self.model.supports(("image", "text")):
            raise SttError(f"The encoder {self.checkpoint.name} takes no pair of an image and a text. Try image+text.")
        pairs = [{"image": image, "text": text} for image, text in zip(images, texts, strict=True)]
        return self._encode(self.model.encode_query, pairs)

    def _fetch_or_refuse_code(self) -> None:
        """Models load from their directory, whose code a library may trust by default, so check for code first."""
        checkpoint, directory = self.checkpoint, self.checkpoint.fetch()
        modules = json.loads((directory / "modules.json").read_bytes())
        has_code = any(not module["type"].startswith("sentence_transformers.") for module in modules)
        has_code |= any(b'"auto_map"' in path.read_bytes() for path in directory.glob("**/*config.json"))
        if has_code and not self.trust_remote_code:
            raise SttError(
                f"The encoder {checkpoint.name} needs its own Python code. Read that code, and if you trust it, set "
                "trust_remote_code=true."
            )
        if has_code and not checkpoint.local:
            hub.snapshot_download(checkpoint.name, revision=checkpoint.revision, allow_patterns="*.py")
