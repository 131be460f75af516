from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from PIL import Image

import stt_lib
from stt_lib.errors import SttError
from stt_lib.inference.models import Models

COLOURS = {"red": (250, 0, 0), "green": (0, 250, 0), "blue": (0, 0, 250)}


@dataclass  # which makes it unhashable
class Colours:
    name: str = "mean colour"
    kind: object = np.array
    seen: list = field(default_factory=list)

    def embed_images(self, images):
        self.seen += [image.size for image in images]
        return self.kind([np.asarray(image).mean((0, 1)).tolist() for image in images])

    def embed_texts(self, texts):
        return self.kind([[float(word in text) + 0.01 for word in COLOURS] for text in texts])


@pytest.fixture
def swatches(tmp_path):
    (tmp_path / "swatches").mkdir()
    for name, colour in COLOURS.items():
        Image.new("RGB", (90, 30), colour).save(tmp_path / "swatches" / f"{name}.png")
    return tmp_path / "swatches"


@pytest.mark.parametrize("kind", [np.array, list, lambda rows: torch.tensor(rows, requires_grad=True).bfloat16()])
def test_any_small_object_is_an_encoder_and_its_name_is_the_key(swatches, kind):
    first, same, other = Colours(kind=kind), Colours(kind=kind), Colours("another", kind)
    for encoder in (first, same, other):
        assert stt_lib.search(swatches, "something green", encoder=encoder)[0].path.stem == "green"
    assert first.seen == other.seen == [(90, 30)] * 3 and not same.seen


def test_it_embeds_crops_and_frames(items, clips):
    features = Models(stt_lib.configure(encoder=Colours(), frames=3)).features
    assert features.embed_views(items, 4).shape == (8, 4, 3) and features.embed_views(clips, 2).shape == (7, 2, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"embed_images": lambda images: np.ones(3)}, r"embed_images .* shape \[3\]"),
        ({"embed_texts": lambda texts: np.ones((2, 3))}, r"embed_texts .* must be \[1, d\]"),
        ({"embed_texts": lambda texts: np.ones((1, 4))}, "dimensions"),
        ({"embed_images": lambda images: np.full((3, 3), np.nan)}, "NaN"),
        ({"embed_texts": lambda texts: {"pooled": 1}}, "a tensor or an array"),
        ({"embed_texts": None}, "embed_texts"),
        ({"name": ""}, "name"),
    ],
)
def test_a_faulty_one_gets_a_clear_error(swatches, changes, message):
    encoder = Colours()
    vars(encoder).update(changes)
    with pytest.raises(SttError, match=message):
        stt_lib.search(swatches, "green", encoder=encoder)


def test_a_method_that_needs_regions_says_that_it_has_none_before_any_work(tiny_settings, caplog):
    settings = stt_lib.configure(**tiny_settings | {"encoder": (encoder := Colours())})
    with pytest.raises(SttError, match="mean colour has no regions"):
        stt_lib.evaluate(stt_lib.load_benchmark("sample", limit=1), "stt-plus", settings)
    assert not encoder.seen


def test_another_size_under_one_name_is_refused_and_spoils_nothing(swatches):
    wider = Colours(kind=lambda rows: np.pad(np.array(rows), [(0, 0), (0, 2)]))
    stt_lib.search(swatches, "green", encoder=Colours())
    with pytest.raises(SttError, match="now gives 5 dimensions, and the cache holds vectors of 3"):
        stt_lib.search(swatches, "blue", encoder=wider)
    assert stt_lib.search(swatches, "blue", encoder=Colours())[0].path.stem == "blue"
