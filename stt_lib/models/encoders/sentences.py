"""Sentence encoders through sentence-transformers: SBERT, the T5 encoder, and the judge of semantic metrics."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from stt_lib.models.checkpoints import SENTENCES
from stt_lib.models.encoders.base import TextEncoder
from stt_lib.models.loading import PretrainedModel, guard_loading


class SentenceEncoder(PretrainedModel, TextEncoder):
    """A plain transformers checkpoint gets mean pooling. Of a T5, only the encoder is loaded."""

    format = SENTENCES
    trust_remote_code = False

    def get_identity(self) -> dict[str, str]:
        return super().get_identity() | {"library": "sentence-transformers"}

    def load_text(self) -> None:
        _ = self.model

    @cached_property
    def model(self) -> Any:
        return self._load_model()

    def _load_model(self) -> Any:
        directory = str(self.checkpoint.fetch())
        with guard_loading(self.checkpoint.name):
            from sentence_transformers import SentenceTransformer

            return SentenceTransformer(
                directory,
                local_files_only=True,
                device=self.hardware.device,
                model_kwargs={"dtype": self.hardware.dtype},
                trust_remote_code=self.trust_remote_code,
            )

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self._encode(self.model.encode, texts)

    def is_truncated(self, text: str) -> bool:
        return len(self.model.tokenizer(text, verbose=False)["input_ids"]) > self.model.max_seq_length

    def _encode(self, encode: Any, inputs: Sequence[Any]) -> Tensor:
        return encode(list(inputs), batch_size=len(inputs), convert_to_tensor=True, show_progress_bar=False)
