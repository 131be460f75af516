"""Embeddings by transformers and open_clip themselves, with their own preprocessing and tokenizers."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from stt_lib.models.checkpoints import resolve_checkpoint

TEXTS = ["a cat", "the same, but at night.", "a man's t-shirt (red)! " * 30]


def create_images():
    generator = np.random.default_rng(0)
    shapes = (47, 90, 3), (75, 41, 3), (32, 32, 3)
    return [Image.fromarray(generator.integers(0, 256, shape, dtype=np.uint8)) for shape in shapes]


def embed_with_encoder(encoder, images):
    views = [encoder.prepare_views(image, "", [0])[0] for image in images]
    patches = encoder.embed_patches(encoder.preprocess(images))
    return {"images": encoder.embed_views(views), "patches": patches, "texts": encoder.embed_texts(TEXTS)}


@torch.no_grad()
def embed_with_library(name, images):
    """A patch's embedding is the model's own pooling of a sequence that holds only that patch."""
    is_open_clip = name == "openai-b32" or Path(name, "open_clip_config.json").exists()
    images, patches, texts = (_run_open_clip if is_open_clip else _run_transformers)(name, images)
    return {"images": images, "patches": patches.view(len(images), -1, images.shape[1]), "texts": texts}


def _run_transformers(name, images):
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    directory = resolve_checkpoint(name).fetch()
    model = AutoModel.from_pretrained(directory)
    pixels = AutoImageProcessor.from_pretrained(directory)(images, return_tensors="pt")["pixel_values"]
    length = model.config.text_config.max_position_embeddings
    tokenizer = AutoTokenizer.from_pretrained(directory, padding_side="right")
    tokens = tokenizer(TEXTS, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    tower, output = model.vision_model, model.get_image_features(pixels, output_hidden_states=True)
    if model.config.model_type == "siglip":
        patches = tower.head(output.last_hidden_state.flatten(0, 1)[:, None])
    else:
        layer, inputs = tower.encoder.layers[-1], output.hidden_states[-2][:, 1:].flatten(0, 1)[:, None]
        patches = model.visual_projection(tower.post_layernorm(layer.self_attn(layer.layer_norm1(inputs))[0]))
    return output.pooler_output, patches, model.get_text_features(tokens["input_ids"]).pooler_output


def _run_open_clip(name, images):
    import open_clip

    source = ["ViT-B-32-quickgelu", "openai"] if name == "openai-b32" else [f"local-dir:{name}"]
    model, transform = open_clip.create_model_from_pretrained(*source)
    tower, pixels = model.eval().visual, torch.stack([transform(image) for image in images])
    if hasattr(tower, "trunk"):
        patches = tower.trunk.forward_head(tower.trunk.forward_features(pixels).flatten(0, 1)[:, None])
    else:
        layer = tower.transformer.resblocks[-1]
        inputs = tower.forward_intermediates(pixels, 2, output_fmt="NLC")["image_intermediates"][0]
        patches = tower.ln_post(layer.attention(layer.ln_1(inputs.flatten(0, 1)[:, None]))) @ tower.proj
    return model.encode_image(pixels), patches, model.encode_text(open_clip.get_tokenizer(source[0])(TEXTS))
