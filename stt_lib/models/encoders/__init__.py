"""Image-text encoders, and sentence encoders."""

from functools import lru_cache
from typing import Any

from stt_lib.models.checkpoints import resolve_checkpoint
from stt_lib.models.encoders.base import Encoder
from stt_lib.models.encoders.custom import CustomEncoder
from stt_lib.models.encoders.dino import DINO_TYPES, DinoEncoder
from stt_lib.models.encoders.huggingface import TransformersEncoder
from stt_lib.models.encoders.multimodal import MultimodalEncoder
from stt_lib.models.encoders.openclip import is_open_clip
from stt_lib.models.encoders.openclip_vit import create_open_clip_encoder
from stt_lib.models.encoders.sentences import SentenceEncoder
from stt_lib.models.encoders.xclip import XClipEncoder
from stt_lib.models.hardware import Hardware
from stt_lib.models.loading import LatestModelCache
from stt_lib.support.custom_code import load_source_file, split_file_reference


def get_encoder(name: Any, hardware: Hardware, padding: str = "auto", trust_remote_code: bool = False) -> Encoder:
    """The encoder for a model's name or directory, for `FILE.py:NAME`, or for a custom object."""
    if not isinstance(name, str):
        return CustomEncoder(name, hardware, padding)
    if file_reference := split_file_reference(name):
        return CustomEncoder(load_source_file(file_reference[0]).get_instance(file_reference[1]), hardware, padding)
    return get_pretrained_encoder(name, hardware, padding, trust_remote_code)


@LatestModelCache
def get_pretrained_encoder(name: str, hardware: Hardware, padding: str, trust_remote_code: bool) -> Encoder:
    if is_open_clip(name):
        return create_open_clip_encoder(name, hardware, padding)
    checkpoint = resolve_checkpoint(name)
    if checkpoint.model_type in DINO_TYPES:
        return DinoEncoder(name, hardware, padding)
    if checkpoint.model_type == "xclip":
        return XClipEncoder(name, hardware, padding)
    # BGE-VL calls itself a CLIP, and brings its own code. Others, such as Qwen3-VL-Embedding, are built on an MLLM.
    is_mllm = "vision_config" in checkpoint.config and checkpoint.model_type not in ("clip", "siglip")
    if is_mllm or "auto_map" in checkpoint.config:
        return MultimodalEncoder(name, hardware, padding, trust_remote_code)
    return TransformersEncoder(name, hardware, padding)


get_sentence_encoder = lru_cache(maxsize=3)(SentenceEncoder)  # SBERT, T5 and the judge
