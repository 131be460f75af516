"""Each encoder against its own library's pipeline."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import adaptive_avg_pool2d, cosine_similarity

from stt_lib.datasets.benchmarks import sample
from stt_lib.errors import SttError
from stt_lib.models.encoders import get_encoder
from stt_lib.models.encoders.base import pool_regions
from stt_lib.models.encoders.openclip import CHECKPOINTS, OpenClipEncoder
from stt_lib.models.encoders.vit import VitEncoder
from stt_lib.models.hardware import Hardware
from stt_lib.settings import PRESETS
from tests import tiny
from tests.models.oracles import TEXTS, create_images, embed_with_encoder, embed_with_library

CPU = Hardware("cpu", "float32")
INT8 = Hardware("cpu", "int8")
ARCHITECTURES = ["Siglip", "CLIP", "open_clip", "open_siglip"]
SIGLIP2 = "google/siglip2-base-patch16-224"
LAION_B32 = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
UNUSUAL_TEXTS = [
    *("", " two  spaces\n\n\tand 1234", "Naïve 東京 🐻‍❄️", "word " * 80, "a ▁▁", "a <eos> <b>", "<start_of_turn>"),
    *("it's the dog's, isn't it?!", "a <|endoftext|> b"),
]


def load_sample_photos(count):
    paths = [sample.get_sample_image(subject, "colour").path for subject in list(sample.SUBJECTS)[:count]]
    return [Image.open(path).convert("RGB") for path in paths]


def copy_with_json_changes(source, destination, file_name, change):
    path = shutil.copytree(source, destination) / file_name
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))
    return str(destination)


@pytest.mark.portable
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"], indirect=True)
def test_embeddings_equal_those_of_the_library(perturbed_model, architecture, runtime):
    name, images = perturbed_model(architecture), create_images()
    encoder = get_encoder(name, CPU, "none")
    assert isinstance(encoder, VitEncoder)
    torch.testing.assert_close(embed_with_encoder(encoder, images), embed_with_library(name, images), atol=2e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["Siglip", "CLIP"])
def test_bfloat16_with_unfused_attention_is_close_to_the_library(perturbed_model, architecture, monkeypatch):
    monkeypatch.setattr(Hardware, "fast_bfloat16", True)
    monkeypatch.setattr("stt_lib.models.layers.should_pack_weights", lambda _: False)
    name, images = perturbed_model(architecture), create_images()
    actual = embed_with_encoder(get_encoder(name, Hardware("cpu", "bfloat16"), "none"), images)
    for part, expected in embed_with_library(name, images).items():
        assert cosine_similarity(actual[part].float(), expected, dim=-1).min() > 0.995


@pytest.mark.parametrize("architecture", ["open_clip", "open_siglip"])
def test_the_adapter_for_other_open_clip_models_equals_the_library(perturbed_model, architecture):
    name, images = perturbed_model(architecture), create_images()
    actual = embed_with_encoder(OpenClipEncoder(name, CPU, "none"), images)
    torch.testing.assert_close(actual, embed_with_library(name, images), atol=2e-4, rtol=0)


def test_an_option_that_our_towers_lack_is_left_to_open_clip(perturbed_model, tmp_path):
    def set_average_pooling(config):
        config["model_cfg"]["vision_cfg"]["pool_type"] = "avg"

    name = copy_with_json_changes(
        perturbed_model("open_clip"), tmp_path / "model", "open_clip_config.json", set_average_pooling
    )
    images = create_images()
    actual = embed_with_encoder(get_encoder(name, CPU, "none"), images)
    torch.testing.assert_close(actual, embed_with_library(name, images), atol=2e-4, rtol=0)


@pytest.mark.parametrize("changes", [{"size": {"shortest_edge": 40}}, {"do_normalize": False}, {"resample": 0}])
def test_unusual_preprocessing_equals_that_of_transformers(perturbed_model, tmp_path, changes):
    name = copy_with_json_changes(
        perturbed_model("CLIP"), tmp_path / "model", "preprocessor_config.json", lambda config: config.update(changes)
    )
    images = create_images()
    actual = embed_with_encoder(get_encoder(name, CPU, "none"), images)
    torch.testing.assert_close(actual, embed_with_library(name, images), atol=2e-4, rtol=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_text_embedding_ignores_case_and_the_rest_of_its_batch(model, architecture):
    encoder = get_encoder(model(architecture), CPU)
    batch = encoder.embed_texts(["a cat", "a much longer text about a dog"])
    torch.testing.assert_close(batch[:1], encoder.embed_texts(["A Cat"]), atol=1e-5, rtol=0)
    assert encoder.is_truncated("word " * 90) and not encoder.is_truncated("word " * 9)


@pytest.mark.parametrize("architecture", ["CLIP", "open_clip"])
def test_a_clip_text_batch_is_cut_to_its_longest_text(model, architecture, monkeypatch):
    encoder, lengths = get_encoder(model(architecture), CPU), []
    monkeypatch.setattr(encoder._text_tower, "_layers", lambda tokens: lengths.append(tokens.shape[1]) or tokens)
    encoder.embed_texts(["a", "a cat"])
    assert lengths == [{"CLIP": len("a cat") + 1, "open_clip": 4}[architecture]]


@pytest.mark.parametrize(
    ("architecture", "is_padded"), [("Siglip", False), ("CLIP", True), ("open_clip", True), ("open_siglip", False)]
)
def test_clip_is_padded_and_siglip_is_stretched_whatever_the_directory_name(model, architecture, is_padded, tmp_path):
    directory = shutil.copytree(model(architecture), tmp_path / ("not-siglip" if is_padded else "model"))
    encoder = get_encoder(str(directory), CPU)
    [pixels] = encoder.prepare_views(Image.new("RGB", (200, 40), "white"), "", [0])
    assert (pixels[0, 16, 0], pixels[16, 16, 0]) == (0 if is_padded else 255, 255)
    assert encoder.regions_version == is_padded


@pytest.mark.portable
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_one_pass_gives_the_whole_image_and_its_regions(model, architecture):
    encoder = get_encoder(model(architecture), CPU)
    views = list(np.random.default_rng(0).integers(0, 128, (3, 32, 32, 3), dtype=np.uint8))
    batch = encoder.embed_regions(views, [(32, 32)] * 3)
    assert batch.shape == (3, 50, encoder.width)
    torch.testing.assert_close(batch[:, 0], encoder.embed_views(views), atol=1e-5, rtol=0)
    torch.testing.assert_close(batch[1:2], encoder.embed_regions(views[1:2], [(32, 32)]), atol=1e-5, rtol=0)

    views[0][:8, -8:] = 255  # the top right patch
    change = (encoder.embed_regions(views, [(32, 32)] * 3) - batch)[0, 1:].norm(dim=-1).view(7, 7)
    assert change[0, -1] > max(change[0, 0], change[-1, 0], change[-1, -1])


@pytest.mark.parametrize("side", [4, 7, 16])
def test_the_regions_of_an_unpadded_image_are_adaptive_average_pooling(side):
    patches = torch.randn(2, side**2, 5)
    expected = adaptive_avg_pool2d(patches.mT.unflatten(2, (side, side)), 7).flatten(2).mT
    torch.testing.assert_close(pool_regions(patches, [(1, 1)] * 2), expected)


@pytest.mark.parametrize("architecture", ["CLIP", "Siglip"])
@pytest.mark.parametrize("size", [(640, 360), (360, 640), (600, 400), (400, 400), (900, 300)])
def test_every_region_is_at_least_three_quarters_content(model, architecture, size, monkeypatch):
    """Each patch token is replaced by the mean brightness of its pixels, which is 1 on a white image."""
    encoder, brightness = get_encoder(model(architecture), CPU, "targetpad"), []
    monkeypatch.setattr(type(encoder), "side", 224)
    monkeypatch.setitem(vars(encoder), "_image_processor", None)

    def embed_brightness(pixels, pool):
        patches = adaptive_avg_pool2d((pixels[:, :1] > 0).float(), 14).flatten(2).mT
        brightness.append(patches)
        return patches[:, 0], pool(patches)

    monkeypatch.setattr(encoder, "_embed_with_tokens", embed_brightness)
    views = encoder.prepare_views(Image.new("RGB", size, "white"), "", [0])
    assert encoder.embed_regions(views, [size])[0, 1:].min() > 0.74
    assert (brightness[0].min() < 0.5) == (size[0] != size[1])


def test_the_papers_checkpoints_exist_and_openais_use_quickgelu():
    encoders = {name: get_encoder(name, CPU) for name in CHECKPOINTS}
    assert all(isinstance(encoder, VitEncoder) for encoder in encoders.values())
    quickgelu = {name for name, encoder in encoders.items() if "quickgelu" in encoder.get_identity()["model"]}
    assert quickgelu == {"openai-b32", "openai-l14"}
    assert {preset["encoder"] for name, preset in PRESETS.items() if name != "laptop"} <= set(encoders)
    assert get_encoder("open_clip:ViT-B/16:openai", CPU).get_identity()["model"] == "ViT-B-16-quickgelu"
    with pytest.raises(SttError, match="Tags for it"):
        get_encoder("open_clip:ViT-B-32", CPU)


def test_only_the_int8_identity_of_clip_differs_from_the_released_one(model):
    released = {"model": "ViT-B-32-quickgelu", "revision": "openai", "library": "open_clip"}
    float32, int8 = get_encoder("openai-b32", CPU), get_encoder("openai-b32", INT8)
    assert float32.get_identity() == int8.get_identity_for_precision("float32") == released | {"precision": "float32"}
    assert int8.get_identity() == float32.get_identity_for_precision("int8") != released | {"precision": "int8"}
    assert get_encoder(model("Siglip"), INT8).get_identity().keys() == {"model", "revision", "precision"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("missing", ["the file", "one tensor"])
def test_missing_weights_are_an_error_and_never_a_random_model(model, tmp_path, architecture, missing):
    [path] = shutil.copytree(model(architecture), tmp_path / "model").glob("*.safetensors")
    tensors = dict(sorted(load_file(path).items())[:-1])
    path.unlink()
    if missing == "one tensor":
        save_file(tensors, path, {"format": "pt"})
    with pytest.raises(SttError, match="Cannot load the model"):
        encoder = get_encoder(str(tmp_path / "model"), CPU)
        encoder.load_text(), encoder.load_vision()


@pytest.fixture
def tiny_weights(model, monkeypatch):
    """Register the architecture "Tiny" with open_clip, and return weights for it."""
    import open_clip

    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", tiny.OPEN_CLIP)
    return load_file(f"{model('open_clip')}/open_clip_model.safetensors")


def test_a_fine_tuned_file_loads_and_a_changed_one_is_a_new_model(model, tiny_weights, tmp_path):
    path, expected = tmp_path / "epoch [1].pt", get_encoder(model("open_clip"), CPU).embed_texts(["a cat"])
    torch.save({"epoch": 1, "state_dict": {f"module.{name}": value for name, value in tiny_weights.items()}}, path)
    first = get_encoder(f"open_clip:Tiny:{path}", CPU)
    assert torch.equal(first.embed_texts(["a cat"]), expected) and get_encoder(f"open_clip:Tiny:{path}", CPU) is first
    torch.save(tiny_weights | {"text_projection": -tiny_weights["text_projection"]}, path)
    second = get_encoder(f"open_clip:Tiny:{path}", CPU)
    assert second.get_identity() != first.get_identity() and torch.equal(second.embed_texts(["a cat"]), -expected)


def test_pickled_code_in_a_weights_file_is_not_run(tiny_weights, tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": tiny_weights, "args": MakesDirectory()}, tmp_path / "epoch.pt")
    with pytest.raises(SttError, match="pickled objects"):
        get_encoder(f"open_clip:Tiny:{tmp_path / 'epoch.pt'}", CPU).load_text()
    assert not (tmp_path / "ran").exists()


def test_has_regions_is_known_without_the_weights():
    names = ["ViT-B-32:openai", "ViT-B-16-SigLIP2:webli", "RN50:openai", "convnext_base:laion400m_s13b_b51k"]
    assert [get_encoder(f"open_clip:{name}", CPU).has_regions for name in names] == [True, True, False, False]


def assert_no_heavy_imports(names):
    """Embed with each encoder here, to fill the cache, and then in a new process."""
    script = f"""
from PIL import Image
from stt_lib.models.encoders import get_encoder
from stt_lib.models.hardware import Hardware
for name in {names!r}:
    encoder = get_encoder(name, Hardware("cpu", "int8"))
    encoder.embed_texts(["a"])
    encoder.embed_regions(encoder.prepare_views(Image.new("RGB", (9, 7)), "", [0]), [(9, 7)])
"""
    exec(script, {})
    script += "import sys; print(sys.modules.keys() & {'onnx', 'open_clip', 'transformers', 'torchvision'})"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "set()", result.stderr


def test_clip_imports_neither_its_library_nor_onnx_once_its_graph_is_cached(model, restart):
    assert_no_heavy_imports([model("CLIP"), model("open_clip")])


@pytest.mark.real_models
def test_the_default_encoders_import_neither_their_libraries_nor_onnx(restart):
    assert_no_heavy_imports([SIGLIP2, "openai-b32"])


@pytest.mark.real_models
@pytest.mark.parametrize("name", ["openai-b32", LAION_B32, SIGLIP2])
def test_real_weights_give_the_embeddings_of_their_library(name):
    images = [photo.crop((0, 0, photo.width, photo.height * 3 // 4)) for photo in load_sample_photos(2)]
    expected = embed_with_library(name, images)
    for hardware, min_cosine in (CPU, 0.99999), (INT8, 0.99):
        actual = embed_with_encoder(get_encoder(name, hardware, "none"), images)
        cosines = {part: cosine_similarity(actual[part], expected[part], dim=-1) for part in expected}
        assert min(cosines["images"].min(), cosines["texts"].min(), cosines["patches"].median()) > min_cosine


@pytest.mark.real_models
@pytest.mark.parametrize("name", [LAION_B32, SIGLIP2])
def test_real_tokenizers_equal_those_of_transformers(name):
    from transformers import AutoTokenizer

    encoder = get_encoder(name, CPU)
    options = {"padding": "max_length", "max_length": 64} if name == SIGLIP2 else {"max_length": 77}
    tokenizer = AutoTokenizer.from_pretrained(encoder.checkpoint.fetch(), padding_side="right")
    texts = [text.lower() for text in UNUSUAL_TEXTS + TEXTS]
    expected = tokenizer(texts, truncation=True, split_special_tokens=True, **options)["input_ids"]
    assert encoder._tokenize(UNUSUAL_TEXTS + TEXTS) == expected


@pytest.mark.real_models
@pytest.mark.parametrize("name", [SIGLIP2, "google/siglip-base-patch16-224", "openai-b32"])
def test_real_encoders_match_each_sample_photo_to_its_description(name):
    encoder = get_encoder(name, CPU)
    images = encoder.embed_views([encoder.prepare_views(photo, "", [0])[0] for photo in load_sample_photos(5)])
    texts = encoder.embed_texts([f"A photo of {description}" for _, description in sample.SUBJECTS.values()])
    assert cosine_similarity(texts[:, None], images, dim=-1).argmax(1).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.real_models
def test_siglip2_gives_the_same_embeddings_from_both_libraries_weights():
    images = load_sample_photos(1)
    first, second = (
        embed_with_encoder(get_encoder(name, CPU), images) for name in (SIGLIP2, "hf-hub:timm/ViT-B-16-SigLIP2")
    )
    assert min(cosine_similarity(first[part], second[part], dim=-1).min() for part in first) > 0.999
