import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from stt_lib.views import View, render_view, sample_view


@given(st.integers(1, 5000), st.integers(1, 5000), st.text(max_size=4), st.integers(0, 99))
def test_a_view_lies_inside_its_image(width, height, digest, index):
    left, top, right, bottom = sample_view((width, height), digest, index).box
    assert 0 <= left < right <= width and 0 <= top < bottom <= height


def test_crops_are_distributed_like_torchvisions():
    expected = [RandomResizedCrop.get_params(torch.empty(3, 480, 640), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    views = [sample_view((640, 480), str(number), 1) for number in range(3000)]
    actual = [(top, left, bottom - top, right - left) for left, top, right, bottom in (view.box for view in views)]
    np.testing.assert_allclose(
        np.percentile(actual, [10, 50, 90], 0), np.percentile(expected, [10, 50, 90], 0), atol=16
    )
    assert 0.46 < np.mean([view.flip for view in views]) < 0.54


def test_a_view_is_cropped_and_then_mirrored():
    image = Image.fromarray(np.array([[10, 20, 30], [40, 50, 60]], dtype=np.uint8))
    assert np.asarray(render_view(image, View((1, 0, 3, 2), flip=True), 2)).tolist() == [[30, 20], [60, 50]]


def test_stored_embeddings_still_mean_the_same_crop():
    """If this changes, raise VIEWS_VERSION."""
    assert sample_view((640, 480), "abc", 3) == View(box=(138, 66, 414, 275), flip=False)
