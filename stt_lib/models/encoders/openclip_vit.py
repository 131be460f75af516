"""The usual CLIP and SigLIP ViTs of open_clip, translated for our own towers."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from stt_lib.models.encoders.openclip import OpenClipEncoder
from stt_lib.models.encoders.vit import CLIP_MEAN, CLIP_STD, TowerName, VitEncoder
from stt_lib.models.hardware import Hardware
from stt_lib.models.loading import guard_loading
from stt_lib.models.onnx_layers import LayerConfig

# The options that our towers implement. A model with any other is left to open_clip.
_MODEL_OPTIONS = {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg", "custom_text", "init_logit_bias"}
_VISION_OPTIONS = {"image_size", "layers", "width", "head_width", "mlp_ratio", "patch_size", "patch_dropout"}
_TEXT_OPTIONS = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}
_SIGLIP_VISION_OPTIONS = {"image_size", "timm_model_name", "timm_model_pretrained", "timm_model_kwargs"}
_SIGLIP_TEXT_OPTIONS = _TEXT_OPTIONS | {"hf_tokenizer_name", "tokenizer_kwargs", "act_kwargs"}
_SIGLIP_VISION = {"timm_pool": "map", "timm_proj": "none"}
_SIGLIP_TEXT = {"no_causal_mask": True, "proj_bias": True, "pool_type": "last", "norm_kwargs": {"eps": 1e-6}}

# Substitutions, applied in order, from the weight names of open_clip and timm to those of transformers.
_RENAMES = {
    r"^(transformer\.resblocks|blocks)\.": "encoder.layers.",
    r"\.(ln_|norm)([12])\.": r".layer_norm\2.",
    r"\.attn\.qkv\.": ".self_attn.in_proj_",
    r"\.attn\.proj\.": ".self_attn.out_proj.",
    r"\.attn\.": ".self_attn.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
    r"^(conv1|patch_embed\.proj)\.": "embeddings.patch_embedding.",
    r"^(positional_embedding|pos_embed)$": "embeddings.position_embedding.weight",
    r"^(class|token)_embedding": r"embeddings.\1_embedding",
    r"^ln_pre\.": "pre_layrnorm.",
    r"^(ln_post|norm)\.": "post_layernorm.",
    r"^ln_final\.": "final_layer_norm.",
    r"^text_projection\.": "head.",
    r"^attn_pool\.latent": "head.probe",
    r"^attn_pool\.q\.": "head.attention.q_proj.",
    r"^attn_pool\.proj\.": "head.attention.out_proj.",
    r"^attn_pool\.norm\.": "head.layernorm.",
    r"^attn_pool\.": "head.",
}


def create_open_clip_encoder(name: str, hardware: Hardware, padding: str) -> OpenClipEncoder:
    encoder = OpenClipEncoder(name, hardware, padding)
    return OpenClipVitEncoder(name, hardware, padding) if _is_supported(encoder) else encoder


def _is_supported(encoder: OpenClipEncoder) -> bool:
    vision, text = encoder.config.get("vision_cfg", {}), encoder.config.get("text_cfg", {})
    if encoder.is_siglip:
        other_vision = {key: value for key, value in vision.items() if key not in _SIGLIP_VISION_OPTIONS}
        other_text = {key: value for key, value in text.items() if key not in _SIGLIP_TEXT_OPTIONS}
        is_usual = (other_vision, other_text) == (_SIGLIP_VISION, _SIGLIP_TEXT)
    else:
        is_usual = vision.keys() <= _VISION_OPTIONS and text.keys() <= _TEXT_OPTIONS and encoder.has_regions
    is_square = isinstance(vision.get("image_size", 224), int) and encoder.preprocessing.get("resize_mode") != "longest"
    return is_usual and is_square and encoder.config.keys() <= _MODEL_OPTIONS


class OpenClipVitEncoder(VitEncoder, OpenClipEncoder):
    _get_checkpoint_identity = OpenClipEncoder._get_checkpoint_identity

    def _get_layer_config(self, tower: TowerName) -> LayerConfig:
        config = self._text_config if tower == "text" else self._vision_config
        activation = "quick_gelu" if self.config.get("quick_gelu") else "gelu"
        if tower == "text":
            if config.get("act_kwargs", {}).get("approximate") == "tanh":
                activation = "gelu_pytorch_tanh"
            epsilon = 1e-6 if self.is_siglip else 1e-5
            return LayerConfig(
                config.get("layers", 12), config.get("heads", 8), epsilon, activation, not self.is_siglip
            )
        if not self.is_siglip:
            head_count = config.get("width", 768) // config.get("head_width", 64)
            return LayerConfig(config.get("layers", 12), head_count, 1e-5, activation)
        import timm

        with torch.device("meta"):  # only timm knows the sizes and the activation behind its model names
            blocks: Any = timm.create_model(config["timm_model_name"], **config.get("timm_model_kwargs", {})).blocks
        activation = "gelu_pytorch_tanh" if "Tanh" in type(blocks[0].mlp.act).__name__ else "gelu"
        return LayerConfig(len(blocks), blocks[0].attn.num_heads, blocks[0].norm1.eps, activation)

    def _load_weights(self, tower: TowerName) -> dict[str, Tensor]:
        checkpoint = self.checkpoints[0]
        checkpoint.fetch()
        if checkpoint.weights[0].name == "open_clip_model.safetensors":
            state = load_file(checkpoint.weights[0])
        else:  # open_clip converts the many layouts of training checkpoints
            with guard_loading(self.name):
                state = self._create_model()[0].state_dict()
        weights: dict[str, Tensor] = {}
        for name, weight in state.items():
            if name.startswith("visual.") == (tower == "vision"):
                name = re.sub(r"^(visual\.(trunk\.)?|text\.)", "", name)
                for pattern, replacement in _RENAMES.items():
                    name = re.sub(pattern, replacement, name)
                weights |= _convert_weight(name, weight)
        return weights

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        padded = self._tokenizer(list(texts))
        if self.is_siglip:
            return padded.tolist()
        return [ids[: ids.argmax() + 1].tolist() for ids in padded]  # CLIP's end token has the highest id

    def _get_mean_and_std(self) -> tuple[Sequence[float], Sequence[float]]:
        return self.preprocessing.get("mean") or CLIP_MEAN, self.preprocessing.get("std") or CLIP_STD

    def _resize_image(self, image: Image.Image) -> np.ndarray:
        side = self.side
        if image.size != (side, side):
            size = [int(side * length / min(image.size)) if self.crops_center else side for length in image.size]
            is_bilinear = self.preprocessing.get("interpolation") == "bilinear"
            image = image.resize(size, Image.Resampling.BILINEAR if is_bilinear else Image.Resampling.BICUBIC)
            left, top = (round((length - side) / 2) for length in size)
            image = image.crop((left, top, left + side, top + side))
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _convert_weight(name: str, weight: Tensor) -> dict[str, Tensor]:
    """Give the weights whose layout differs between the libraries the layout of transformers."""
    if name in ("proj", "text_projection"):
        return {"visual_projection.weight" if name == "proj" else "text_projection.weight": weight.T}
    if name == "embeddings.position_embedding.weight":
        return {name: weight.flatten(0, -2)}
    if name.startswith("head.kv."):
        names = (name.replace("kv", f"attention.{part}_proj") for part in "kv")
        return dict(zip(names, weight.chunk(2), strict=True))
    return {name: weight}
