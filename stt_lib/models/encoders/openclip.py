"""Any model of open_clip, run by that library. The usual ViTs take the faster path of openclip_vit.py."""

import glob
import json
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from stt_lib.errors import SttError
from stt_lib.models.checkpoints import TOKENIZER, Checkpoint, Format, hash_file_stats, resolve_checkpoint
from stt_lib.models.encoders.base import Encoder
from stt_lib.models.hardware import Hardware
from stt_lib.models.int8 import quantize_layers
from stt_lib.models.loading import guard_loading, move_to_device

CONFIG_FILE = "open_clip_config.json"
CHECKPOINTS = {
    "openai-b32": "open_clip:ViT-B-32-quickgelu:openai",
    "openai-l14": "open_clip:ViT-L-14-quickgelu:openai",
    "laion-b32": "open_clip:ViT-B-32:laion2b_s34b_b79k",
    "laion-l14": "open_clip:ViT-L-14:laion2b_s32b_b82k",
    "laion-g14": "open_clip:ViT-bigG-14:laion2b_s39b_b160k",
}
_HUB_FORMAT = Format(CONFIG_FILE, ("open_clip_model.safetensors", "open_clip_pytorch_model.bin"))
_DIRECTORY_FORMAT = Format(CONFIG_FILE, (*_HUB_FORMAT.weight_patterns, "*.safetensors", "*.bin", "*.pth"))
_GEMMA_VOCABULARY_SIZE = 256_000  # distinguishes SigLIP 2 from SigLIP


def is_open_clip(name: str) -> bool:
    prefixes = "open_clip:", "hf-hub:", "local-dir:"
    return name in CHECKPOINTS or name.startswith(prefixes) or _find_directory(name) is not None


class OpenClipEncoder(Encoder):
    config: dict[str, Any]
    preprocessing: dict[str, Any]

    def __init__(self, name: str, hardware: Hardware, padding: str) -> None:
        self.hardware, self.name = hardware, CHECKPOINTS.get(name, name)
        self._architecture = ""
        self._tag_location: tuple[str, Format] | None = None
        if self.name.startswith("open_clip:"):
            architecture, _, weights = self.name.removeprefix("open_clip:").partition(":")
            self._resolve_architecture(architecture.replace("/", "-"), weights)
        else:
            self._resolve_config_file(name)
        self._vision_config, self._text_config = self.config.get("vision_cfg", {}), self.config.get("text_cfg", {})
        self.width = self.config.get("embed_dim")
        timm_name = self._vision_config.get("timm_model_name") or ""
        self.is_siglip = "siglip" in timm_name
        self._is_siglip2 = self.is_siglip and self._text_config.get("vocab_size") == _GEMMA_VOCABULARY_SIZE
        if self._is_siglip2:  # open_clip resizes bicubically, which the model's authors do not
            self.preprocessing = self.preprocessing | {"interpolation": "bilinear"}
        self.crops_center = self.preprocessing.get("resize_mode") != "squash"
        self.targetpad = padding == "targetpad" or (padding == "auto" and self.crops_center and not self.is_siglip)
        is_vit = isinstance(self._vision_config.get("layers", 0), int)
        has_class_token = is_vit and not self._vision_config.get("attentional_pool")
        self.has_regions = self._vision_config.get("timm_pool") == "map" if timm_name else has_class_token

    def _resolve_config_file(self, name: str) -> None:
        if directory := _find_directory(name):
            self.checkpoint = resolve_checkpoint(str(directory), _DIRECTORY_FORMAT)
        elif name.startswith("hf-hub:"):
            self.checkpoint = resolve_checkpoint(name.removeprefix("hf-hub:"), _HUB_FORMAT)
        else:
            raise SttError(f"{name} is not a directory that holds an {CONFIG_FILE}. Check the path.")
        self._identity = self.checkpoint.get_identity()
        self.config = self.checkpoint.config.get("model_cfg", {})
        self.preprocessing = self.checkpoint.config.get("preprocess_cfg", {})

    def _resolve_architecture(self, architecture: str, weights: str) -> None:
        """Resolve one of open_clip's architectures. `weights` is a pretrained tag or a file."""
        if not _read_architecture(architecture):
            raise SttError(f"open_clip has no architecture {architecture!r}. Choose one from its list_models().")
        registry, path = _import_submodule("pretrained"), Path(weights).expanduser().absolute()
        tags = registry.list_pretrained_tags_by_model(architecture)
        self.preprocessing = registry.get_pretrained_cfg(architecture, weights)
        if self.preprocessing:
            if self.preprocessing.get("quick_gelu") and not architecture.endswith("-quickgelu"):
                architecture += "-quickgelu"  # open_clip would only warn, and score lower
            self.repository, _, file_name = self.preprocessing["hf_hub"].rpartition("/")
            self._tag_location = self.repository, Format("", (file_name,) if file_name else _HUB_FORMAT.weight_patterns)
            self._identity = {"model": architecture, "revision": weights}  # a tag names fixed weights
        elif os.path.isfile(path):
            # A weights file does not record its preprocessing, so it gets that of the architecture's first tag.
            self.preprocessing = registry.get_pretrained_cfg(architecture, tags[0]) if tags else {}
            revision = hash_file_stats(Path(), [path])
            self.checkpoint = Checkpoint(str(path), revision, path.parent, True, Format("", (glob.escape(path.name),)))
            self._identity = {"model": f"{architecture}:{path.name}", "revision": revision}
        else:
            raise SttError(
                f"open_clip has no weights {weights!r} for {architecture}, and there is no such file. "
                f"Write open_clip:ARCHITECTURE:TAG or :FILE. Tags for it: {', '.join(tags) or 'none'}."
            )
        self._architecture, self.config = architecture, _read_architecture(architecture)

    def _get_checkpoint_identity(self) -> dict[str, str]:
        return self._identity | ({"preparation": "siglip2"} if self._is_siglip2 else {}) | {"library": "open_clip"}

    def get_identity(self) -> dict[str, str]:
        return self._get_checkpoint_identity() | {"precision": self.hardware.precision}

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The weights, and then the tokenizer if it is in another repository. A tag is resolved only here."""
        checkpoints = [resolve_checkpoint(*self._tag_location) if self._tag_location else self.checkpoint]
        if self._architecture and (tokenizer_name := self._text_config.get("hf_tokenizer_name")):
            checkpoints.append(resolve_checkpoint(tokenizer_name, TOKENIZER))
        return checkpoints

    def load_text(self) -> None:
        _ = self._model_and_transform, self._tokenizer

    load_vision = load_text  # open_clip loads both towers at once

    def _create_model(self) -> tuple[Any, Any]:
        import open_clip

        checkpoint = self.checkpoints[0]
        directory = checkpoint.fetch()
        source = [self._architecture, str(checkpoint.weights[0])] if self._architecture else [f"local-dir:{directory}"]
        options = {
            f"image_{key}": self.preprocessing.get(key) for key in ("mean", "std", "interpolation", "resize_mode")
        }
        try:  # create_model_and_transforms would return a random model if the weights were missing
            return open_clip.create_model_from_pretrained(*source, weights_only=True, **options)
        except pickle.UnpicklingError:
            raise SttError(
                f"{checkpoint.weights[0]} is damaged, or holds pickled objects, which could run code and are "
                "not loaded. Save the weights alone: torch.save(model.state_dict(), FILE)."
            ) from None

    @cached_property
    def _model_and_transform(self) -> tuple[Any, Any]:
        with guard_loading(self.name):
            model, transform = self._create_model()
            if self.hardware.precision == "int8":  # not the attention, which reads its weights directly
                quantize_layers(model, self.get_identity(), within=".mlp.")
            return move_to_device(model.to(self.hardware.dtype), self.hardware), transform

    @cached_property
    def _tokenizer(self) -> Any:
        config, tokenizers = self._text_config, _import_submodule("tokenizer")
        options = {"context_length": config.get("context_length", 77), **config.get("tokenizer_kwargs", {})}
        if not config.get("hf_tokenizer_name") and not config.get("tokenizer_type"):
            return tokenizers.SimpleTokenizer(**options)
        directory = self.checkpoints[-1].fetch()
        with guard_loading(self.name):
            if config.get("tokenizer_type"):
                return import_module("open_clip").get_tokenizer(self._architecture or f"local-dir:{directory}")
            tokenizer = tokenizers.HFTokenizer(str(directory), tokenizer_mode=config.get("tokenizer_mode"), **options)
        if self._is_siglip2:  # open_clip drops punctuation, which the model's authors do not
            tokenizer.clean_fn = str.lower
        return tokenizer

    @property
    def side(self) -> int:
        size = self._vision_config.get("image_size", 224)
        return size if isinstance(size, int) else size[0]

    def preprocess(self, images: Sequence[Image.Image]) -> Tensor:
        return torch.stack([self._model_and_transform[1](image) for image in images])

    @torch.inference_mode()
    def embed_pixels(self, pixels: Tensor) -> Tensor:
        return self._model_and_transform[0].encode_image(self._to_device(pixels))

    def _embed_with_tokens(self, pixels: Tensor, pool: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        tower = self._model_and_transform[0].visual
        if (trunk := getattr(tower, "trunk", None)) is not None:  # a timm model with a pooling head
            tokens = trunk.forward_features(self._to_device(pixels))
            images = tower.head(trunk.forward_head(tokens))
            pooled = tower.head(trunk.forward_head(pool(tokens[:, trunk.num_prefix_tokens :]).flatten(0, 1)[:, None]))
        else:
            outputs = tower.forward_intermediates(self._to_device(pixels), 2, output_fmt="NLC")
            images, last_layer = outputs["image_features"], tower.transformer.resblocks[-1]
            tokens = last_layer.ln_1(pool(outputs["image_intermediates"][0]).flatten(0, 1)[:, None])
            pooled = tower.ln_post(last_layer.attention(tokens)) @ tower.proj
        return images, pooled.view(len(images), -1, images.shape[1])

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self._model_and_transform[0].encode_text(self._tokenizer(list(texts)).to(self.hardware.device))

    def is_truncated(self, text: str) -> bool:
        return len(self._tokenizer.encode(text, add_special_tokens=True)) > self._tokenizer.context_length


def _find_directory(name: str) -> Path | None:
    path = Path(name.removeprefix("local-dir:")).expanduser()
    return path if os.path.isfile(path / CONFIG_FILE) else None


def _get_package_directory() -> str:
    return os.path.dirname(str(find_spec("open_clip").origin))  # type: ignore[union-attr]


def _import_submodule(name: str) -> Any:
    """Import `open_clip.name` without the package's `__init__`, which takes seconds to import timm and torchvision."""
    if "open_clip" in sys.modules:
        return import_module(f"open_clip.{name}")
    package = sys.modules.setdefault("_open_clip_modules", ModuleType("_open_clip_modules"))
    package.__path__ = [_get_package_directory()]
    return import_module(f"{package.__name__}.{name}")


def _read_architecture(name: str) -> dict[str, Any]:
    """Return the model configuration of the architecture `name`, or an empty dict if there is none."""
    if "open_clip" in sys.modules:  # the user may have registered more
        open_clip = import_module("open_clip")
        return open_clip.get_model_config(name) if name in open_clip.list_models() else {}
    path = Path(_get_package_directory(), "model_configs", f"{name}.json")
    return json.loads(path.read_bytes()) if path.is_file() else {}
