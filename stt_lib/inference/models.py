"""The encoder and the MLLM that some settings name, behind the cache."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from stt_lib.inference.generation import Generator
from stt_lib.inference.image_features import Features
from stt_lib.inference.pooled_features import PooledFeatures
from stt_lib.inference.precomputed_features import PrecomputedFeatures
from stt_lib.inference.text_features import TextFeatures
from stt_lib.models.encoders import get_sentence_encoder
from stt_lib.models.encoders.sentences import SentenceEncoder
from stt_lib.models.hardware import Hardware, select_hardware
from stt_lib.settings import Settings, get_cache_directory
from stt_lib.storage.file_metadata import FileMetadata
from stt_lib.storage.store import Cache
from stt_lib.types import Item

_PRECISION_SAMPLE_SIZE = 64  # files that are looked up to find the precision of a directory's embeddings


@dataclass(eq=False)
class Models:
    """Creating one is cheap. Weights load on first use, and stay loaded in the process until others replace them."""

    settings: Settings
    cache: Cache = field(default=None)  # type: ignore[assignment]
    """Defaults to the user's cache."""
    split_long_texts: bool = False
    """Embed a text that exceeds the encoder's context in chunks, as a search does, and do not truncate it."""
    store_regions: bool = False
    """Store a new image's regions with its embedding, as a search does, so that one pass serves every method."""

    def __post_init__(self) -> None:
        self.cache = self.cache or Cache(get_cache_directory(), readonly=self.settings.dry)
        self.file_metadata = FileMetadata(self.cache)
        self.hardware: Hardware = select_hardware(self.settings.device, self.settings.precision)

    def with_settings(self, settings: Settings) -> Models:
        return replace(self, settings=settings)

    @cached_property
    def key(self) -> Hashable:
        return make_models_key(self.settings)

    @cached_property
    def features(self) -> Features:
        """The image-text encoder."""
        settings = self.settings
        hardware = select_hardware(settings.device, settings.encoder_precision or settings.precision)
        if isinstance(settings.encoder, str) and settings.encoder.lower().endswith(".npz"):
            return PrecomputedFeatures(settings, hardware, self.cache)
        features_class = PooledFeatures if settings.crops == "pooled" else Features
        return features_class(settings, hardware, self.cache, self.store_regions)

    @cached_property
    def querying(self) -> Generator:
        """The MLLM and the captioner."""
        return Generator(self.settings, self.hardware, self.cache)

    def get_sentence_features(self, role: str, name: str) -> TextFeatures[SentenceEncoder]:
        """The text-only model `name`, which a run records under `role`."""
        create_encoder = partial(get_sentence_encoder, name, self.hardware)
        return TextFeatures(
            role, name, create_encoder, self.cache, self.settings.batch_size or self.hardware.batch_size
        )

    def match_index_precision(self, files: Sequence[Item]) -> Models:
        """Unless a precision was set, use the one in which most `files` are cached, or else the fastest."""
        settings = self.settings
        is_fixed = "precision" in settings.model_fields_set or settings.encoder_precision or settings.ray
        if is_fixed or "precision" not in self.features.encoder.get_identity():
            return self
        sample = files[:: max(1, len(files) // _PRECISION_SAMPLE_SIZE)]
        unreadable = self.file_metadata.find_unreadable(sample)
        sample = [file for file in sample if file.id not in unreadable]
        precisions = [select_hardware(settings.device, "fastest").precision, self.hardware.precision]
        precisions += ["float32", "bfloat16", "float16"] + (["int8"] if settings.device in ("auto", "cpu") else [])
        best = max(dict.fromkeys(precisions), key=lambda precision: self.features.count_indexed(sample, precision))
        return self.with_settings(settings.but(encoder_precision=best))


def make_models_key(settings: Settings) -> Hashable:
    """Equal for settings under which every model gives the same output.

    `k` and `m` only select how much of that output is read, and the parameters of methods are not fields.
    """
    values = (value for name, value in vars(settings).items() if name not in ("k", "m"))
    weights_name = getattr(settings.encoder, "name", None)  # a custom encoder may be trained further and renamed
    return weights_name, *(value if isinstance(value, Hashable) else id(value) for value in values)
