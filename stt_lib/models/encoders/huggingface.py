"""CLIP, SigLIP and SigLIP 2 in the transformers format. Only an unusual tokenizer or processor imports transformers."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import interpolate

from stt_lib.errors import SttError
from stt_lib.models.checkpoints import wrap_loading_errors
from stt_lib.models.encoders.vit import CLIP_MEAN, CLIP_STD, TowerName, VitEncoder
from stt_lib.models.hardware import Hardware
from stt_lib.models.loading import PretrainedModel
from stt_lib.models.onnx_layers import LayerConfig

# A config.json omits the values that equal these defaults of transformers.
_TOWER_DEFAULTS = {"num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 768, "image_size": 224}
_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "siglip": {"layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh", "max_position_embeddings": 64},
    "clip": {"layer_norm_eps": 1e-5, "hidden_act": "quick_gelu", "max_position_embeddings": 77},
}
_INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}


class TransformersEncoder(VitEncoder, PretrainedModel):
    supports_int8 = True

    def __init__(self, name: str, hardware: Hardware, padding: str) -> None:
        PretrainedModel.__init__(self, name, hardware)
        self.name, config = self.checkpoint.name, self.checkpoint.config
        model_type = config.get("model_type")
        if model_type not in _MODEL_DEFAULTS:
            raise SttError(
                f"{name} is a {model_type or 'model of unknown'} type, not an image-text encoder that is supported. "
                "Choose a CLIP, an X-CLIP, or a SigLIP or SigLIP 2 of fixed resolution; for images alone, a DINOv2."
            )
        self.is_siglip = model_type == "siglip"
        self._configs: dict[str, dict[str, Any]] = {}
        for tower in ("text", "vision"):
            defaults = _TOWER_DEFAULTS | _MODEL_DEFAULTS[model_type]
            if (model_type, tower) == ("clip", "text"):
                defaults["num_attention_heads"] = 8
            self._configs[tower] = defaults | (config.get(f"{tower}_config_dict") or config.get(f"{tower}_config", {}))
        self._context_length = self._configs["text"]["max_position_embeddings"]
        self.width = self._configs["vision"]["hidden_size"] if self.is_siglip else config.get("projection_dim", 512)
        self.targetpad = padding == "targetpad" or (padding == "auto" and not self.is_siglip)
        self.crops_center = not self.is_siglip
        if self.is_siglip:
            self.quantization_version = 0

    @property
    def side(self) -> int:
        return self._configs["vision"]["image_size"]

    def _get_checkpoint_identity(self) -> dict[str, str]:
        return self.checkpoint.get_identity()

    def _get_layer_config(self, tower: TowerName) -> LayerConfig:
        config, causal = self._configs[tower], tower == "text" and not self.is_siglip
        sizes = config["num_hidden_layers"], config["num_attention_heads"]
        return LayerConfig(*sizes, config["layer_norm_eps"], config["hidden_act"], causal, dynamic_range=self.is_siglip)

    def _load_weights(self, tower: TowerName) -> dict[str, Tensor]:
        self.checkpoint.fetch()
        weights: dict[str, Tensor] = {}
        for path in self.checkpoint.weights:
            weights |= load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        pattern = re.compile(rf"{tower}_model\.|\w+_projection\.")
        return {name.removeprefix(f"{tower}_model."): value for name, value in weights.items() if pattern.match(name)}

    def _read_json(self, file_name: str) -> dict[str, Any]:
        path = self.checkpoint.fetch() / file_name
        with wrap_loading_errors(self.name):
            return json.loads(path.read_bytes()) if path.exists() else {}

    @cached_property
    def _preprocessing(self) -> dict[str, Any]:
        config = self._read_json("processor_config.json").get("image_processor")
        return config or self._read_json("preprocessor_config.json")

    @cached_property
    def _image_processor(self) -> Any:
        """None if the preprocessing is the model's usual one, which `_resize_image` implements."""
        config, square = self._preprocessing, {"height": self.side, "width": self.side}
        if self.is_siglip:
            is_usual = config.get("size") == square and not config.get("do_center_crop")
        else:
            is_usual = config.get("size") in (self.side, {"shortest_edge": self.side})
            is_usual &= config.get("crop_size") in (self.side, square) and config.get("do_center_crop", True)
        if is_usual and config.get("do_resize", True) and config.get("resample") in _INTERPOLATIONS:
            return None
        return self.load_component("AutoImageProcessor", do_rescale=False, do_normalize=False)

    def _get_mean_and_std(self) -> tuple[Sequence[float], Sequence[float]]:
        if not self._preprocessing.get("do_normalize", True):
            return [0.0], [1.0]
        mean, std = ([0.5], [0.5]) if self.is_siglip else (CLIP_MEAN, CLIP_STD)
        return self._preprocessing.get("image_mean", mean), self._preprocessing.get("image_std", std)

    def _resize_image(self, image: Image.Image) -> np.ndarray:
        if self._image_processor:
            return self._image_processor(image, return_tensors="pt")["pixel_values"][0].byte().permute(1, 2, 0).numpy()
        side, pixels = self.side, np.array(image if image.mode == "RGB" else image.convert("RGB"))
        if image.size == (side, side):
            return pixels
        width, height = (int(side * length / min(image.size)) if self.crops_center else side for length in image.size)
        mode = _INTERPOLATIONS[self._preprocessing["resample"]]
        batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        resized = interpolate(batch, (height, width), mode=mode, antialias=True)[0].permute(1, 2, 0).numpy()
        top, left = (height - side) // 2, (width - side) // 2
        return resized[top : top + side, left : left + side]

    def is_truncated(self, text: str) -> bool:
        return len(self._encode_text(text)[0]) > self._context_length

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """SigLIP was trained on text padded to the full length and not masked. Anything else costs accuracy."""
        rows = []
        for ids, pad_id in map(self._encode_text, texts):
            ids = [*ids[:-1][: self._context_length - 1], ids[-1]]
            rows.append(ids + [pad_id] * (self._context_length - len(ids)) if self.is_siglip else ids)
        return rows

    def _encode_text(self, text: str) -> tuple[list[int], int]:
        """Return the ids of the lower-cased `text`, up to its end token, and the id of the padding token."""
        text = text.lower()
        if tokenizer := self._clip_tokenizer:
            return tokenizer.encode(text).ids, 0
        # SentencePiece and transformers differ where a text contains their own markers.
        if (tokenizer := self._gemma_tokenizer) and "<" not in text and "▁" not in text:
            return [*tokenizer.encode(text), tokenizer.eos_id()], tokenizer.pad_id()
        tokenizer = self._transformers_tokenizer
        return tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"], tokenizer.pad_token_id

    @cached_property
    def _clip_tokenizer(self) -> Any:
        if self.is_siglip or not (path := self.checkpoint.fetch() / "tokenizer.json").exists():
            return None
        from tokenizers import Tokenizer

        with wrap_loading_errors(self.name):
            tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        return tokenizer

    @cached_property
    def _gemma_tokenizer(self) -> Any:
        """SigLIP 2's SentencePiece model, which loads ten times as fast as its tokenizer.json."""
        config, path = self._read_json("tokenizer_config.json"), self.checkpoint.fetch() / "tokenizer.model"
        options = [config.get(name) for name in ("tokenizer_class", "add_bos_token", "add_eos_token")]
        if options != ["GemmaTokenizer", False, True] or not path.exists():
            return None
        from sentencepiece import SentencePieceProcessor

        with wrap_loading_errors(self.name):
            return SentencePieceProcessor(model_file=str(path))

    @cached_property
    def _transformers_tokenizer(self) -> Any:
        return self.load_component("AutoTokenizer")
