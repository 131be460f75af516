"""Eq. 5: an image as a set of M views. View 0 is the whole image, and the others are seeded random crops."""

import math
import random
from dataclasses import dataclass

from PIL import Image

VIEWS_VERSION = 1  # part of every cache key; increment it when the same seed gives another crop
AREA_RANGE = (0.08, 1.0)  # the defaults of torchvision's RandomResizedCrop
ASPECT_RANGE = (3 / 4, 4 / 3)
GRID_SIZE = 7  # regions along each side of an image


@dataclass(frozen=True)
class View:
    box: tuple[int, int, int, int]
    """Left, top, right and bottom, in pixels."""
    flip: bool = False


def sample_view(size: tuple[int, int], digest: str, index: int) -> View:
    """Return view `index` of an image of `size`. It is seeded by the content's `digest`, never by a name or by M.

    >>> sample_view((640, 480), "digest", 0)
    View(box=(0, 0, 640, 480), flip=False)
    """
    width, height = size
    if index == 0:
        return View((0, 0, width, height))
    (min_area, max_area), (min_aspect, max_aspect) = AREA_RANGE, ASPECT_RANGE
    uniform = random.Random(f"{digest}/{index}").random  # only random() is reproducible across Python versions
    flip = uniform() < 0.5
    for _ in range(10):
        area = width * height * (min_area + uniform() * (max_area - min_area))
        aspect = min_aspect * (max_aspect / min_aspect) ** uniform()
        crop_width, crop_height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            break
    else:  # a panorama: take the largest crop that has an allowed aspect ratio
        crop_width, crop_height = min(width, round(height * max_aspect)), min(height, round(width / min_aspect))
    left, top = int(uniform() * (width - crop_width + 1)), int(uniform() * (height - crop_height + 1))
    return View((left, top, left + crop_width, top + crop_height), flip)


def compute_region_weights(digest: str, index: int) -> list[float]:
    """Return the fraction of each region, row by row, that view `index` of a square image covers.

    >>> set(compute_region_weights("digest", 0))
    {1.0}
    """
    cell, side = 100, 100 * GRID_SIZE
    left, top, right, bottom = sample_view((side, side), digest, index).box

    def compute_overlaps(start: int, end: int) -> list[float]:
        return [max(0, min(end, edge + cell) - max(start, edge)) / cell for edge in range(0, side, cell)]

    return [row * column for row in compute_overlaps(top, bottom) for column in compute_overlaps(left, right)]


def order_frames(frame_count: int) -> list[int]:
    """Order a clip's frames so that any prefix is spread over its length. These are its views after the first.

    >>> order_frames(9)
    [4, 0, 8, 2, 6, 1, 3, 5, 7]
    """
    order = [frame_count // 2]
    while len(order) < frame_count:
        order.append(max(range(frame_count), key=lambda frame: min(abs(frame - chosen) for chosen in order)))
    return order


def render_view(image: Image.Image, view: View, side: int) -> Image.Image:
    crop = image.resize((side, side), Image.Resampling.BILINEAR, box=view.box)
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if view.flip else crop
