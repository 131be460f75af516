"""Every setting of a run, and the presets that name the models."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import platformdirs
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_serializer, field_validator

from stt_lib.errors import SttError

PRESETS: dict[str, dict[str, str]] = {
    "laptop": {
        "encoder": "google/siglip2-base-patch16-224",
        "mllm": "HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
    },
    "paper": {"encoder": "openai-l14", "mllm": "Qwen/Qwen2-VL-7B-Instruct"},
    "paper-b32": {"encoder": "openai-b32", "mllm": "Qwen/Qwen2-VL-7B-Instruct"},
    "paper-g14": {"encoder": "laion-g14", "mllm": "Qwen/Qwen2-VL-7B-Instruct"},
    "paper-captions": {
        "encoder": "openai-b32",
        "mllm": "Qwen/Qwen2-VL-7B-Instruct",
        "captioner": "Salesforce/blip-image-captioning-base",
        "sbert": "sentence-transformers/paraphrase-mpnet-base-v2",
    },
}
MAX_VIEW_COUNT = 100
Precision = Literal["auto", "fastest", "float32", "bfloat16", "float16", "int8"]


class Settings(BaseModel):
    """The settings that all methods share, as in docs/settings.md. Extra fields are the methods' parameters."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    # Models and hardware
    encoder: Any
    mllm: str = Field(min_length=1)
    trust_remote_code: bool = False
    padding: Literal["auto", "targetpad", "none"] = "auto"
    device: str = "auto"
    precision: Precision = "auto"
    encoder_precision: Precision | None = None
    batch_size: int | None = Field(None, ge=1, le=4096)
    ray: str | None = None
    dry: bool = Field(False, exclude=True)
    """Set by `--dry-run`: nothing under the cache directory is made or changed."""

    # Querying, Eq. 2
    k: int = Field(5, ge=1, le=100)
    seed: int = Field(0, ge=0)
    temperature: float = Field(0.7, ge=0)
    top_k: int = Field(50, ge=1)
    top_p: float = Field(0.8, gt=0, le=1)
    max_tokens: int = Field(48, ge=1, le=2048)
    prompts: Path | None = None
    captions: Path | None = None
    captioner: str | None = None
    gallery_captions: int = Field(3, ge=1, le=100)

    # Views, Eq. 5, and clips
    m: int = Field(10, ge=1, le=MAX_VIEW_COUNT)
    crops: Literal["encoded", "pooled"] = "encoded"
    media: Literal["auto", "pictures", "clips", "both"] = "auto"
    frames: int = Field(9, ge=1, le=100)
    mllm_frames: int = Field(4, ge=1, le=64)
    clip_layout: Literal["grid", "frames"] = "grid"

    # Benchmark protocols
    gallery_limit: int | None = Field(None, ge=1)
    reference: Literal["official", "remove"] = "official"
    fashioniq_gallery: Literal["full", "union"] = "full"
    fashioniq_join: Literal["and", "reversed", "comma"] = "and"
    judge: str = Field("intfloat/e5-small-v2", min_length=1)
    judge_threshold: float = Field(0.92, ge=-1, le=1)

    # OpenAI-compatible servers
    base_url: str | None = None
    server: Literal["generic", "vllm", "transformers"] = "generic"
    concurrency: int = Field(4, ge=1, le=256)
    retries: int = Field(4, ge=0, le=20)

    @field_validator("encoder")
    @classmethod
    def _validate_encoder(cls, encoder: Any) -> Any:
        if isinstance(encoder, str | Path) and encoder:
            return str(encoder)
        check_encoder_object(encoder)
        return encoder

    @field_serializer("encoder")
    def _serialize_encoder(self, encoder: Any) -> str:
        return encoder if isinstance(encoder, str) else encoder.name

    @field_validator("ray")
    @classmethod
    def _validate_ray_address(cls, address: str | None) -> str | None:
        if address and not re.fullmatch(r"[\w.-]+:\d{1,5}", address):
            raise ValueError("give the head node's HOST:PORT, such as 127.0.0.1:6379")
        return address or None

    @property
    def explicit_values(self) -> dict[str, Any]:
        """The settings that were given, and not left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    @property
    def parameters(self) -> dict[str, Any]:
        """The methods' parameters that were set, such as alpha."""
        return dict(self.model_extra or {})

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        if re.search("[@?]", str(values.get("base_url") or "")):  # settings are recorded; a secret must not be
            raise SttError("base_url must hold no password or query. Put the key in the variable STT_SERVER_KEY.")
        with wrap_validation_errors("setting"):
            return cls.model_validate(values)

    def but(self, **overrides: Any) -> Self:
        """A validated copy with some settings changed."""
        changes = {normalize_setting_name(name): value for name, value in overrides.items()}
        return self.from_values(self.explicit_values | changes)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def check_encoder_object(encoder: Any) -> None:
    name, functions = getattr(encoder, "name", None), ("embed_images", "embed_texts", "embed_queries")
    has_images, *has_queries = (callable(getattr(encoder, function, None)) for function in functions)
    if not (isinstance(name, str) and name.strip() and has_images and any(has_queries)):
        raise SttError(
            f"Bad setting encoder: a {type(encoder).__name__} is not an encoder. Give a model's name, FILE.py:NAME, or "
            "an object with a name, embed_images(images), and embed_texts(texts) or embed_queries(images, texts)."
        )


def normalize_setting_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")


@contextmanager
def wrap_validation_errors(category: str, name: str = "") -> Iterator[None]:
    """Turn pydantic's first validation error into a one-line `SttError`."""
    try:
        yield
    except ValidationError as error:
        detail = error.errors()[0]
        raise SttError(f"Bad {category} {name or detail['loc'][0]}={detail['input']}. {detail['msg']}.") from None


def get_cache_directory() -> Path:
    return Path(os.path.expanduser(os.environ.get("STT_CACHE") or platformdirs.user_cache_dir("stt-workbook")))


def data_folder(path: str | Path | None = None) -> Path:
    return Path(os.path.expanduser(path or os.environ.get("STT_DATA") or "data"))
