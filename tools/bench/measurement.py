"""What a stage receives and reports, and the timer."""

import math
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from skimage import data

from stt_lib import Item, Models, configure
from stt_lib.errors import SttError
from stt_lib.storage.store import Cache


class Job(NamedTuple):
    temporary_directory: Path
    image_directory: Path
    encoders: list[str] | None
    mllm: str | None
    random_weights: bool
    scale: float

    @property
    def encoder_settings(self) -> dict[str, str]:
        """The first of `encoders`, for a stage that otherwise uses the default encoder."""
        return {"encoder": self.encoders[0]} if self.encoders else {}

    def scale_count(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def copy_images(self, count: int) -> list[Item]:
        """Return `count` files with distinct digests. They repeat the job's images, with other trailing bytes."""
        sources = sorted(self.image_directory.glob("*.jpg"))
        if not sources:
            raise SttError(f"--images {self.image_directory} holds no .jpg file.")
        directory = Path(tempfile.mkdtemp(dir=self.temporary_directory))
        items = [Item(str(index), directory / f"{index}.jpg") for index in range(count)]
        for index, item in enumerate(items):
            item.path.write_bytes(sources[index % len(sources)].read_bytes() + index.to_bytes(4))
        return items

    def create_models(self, **settings: Any) -> Models:
        """Return models with an empty cache. Weights that are already loaded stay loaded."""
        return Models(configure(**settings), Cache(Path(tempfile.mkdtemp(dir=self.temporary_directory))))


class Row(NamedTuple):
    measure: str
    baseline: float
    ours: float
    unit: str
    """Of `baseline` and `ours`, which are times."""
    min_speedup: float | None = None
    max_slowdown: float | None = None

    def format_cells(self) -> dict[str, str]:
        """Return the columns of bench.csv that describe the measurement."""
        if self.max_slowdown:
            ratio, wording = self.ours / self.baseline, "times the time"
            target, is_met = f"at most {self.max_slowdown:g}", ratio <= self.max_slowdown
        else:
            ratio, wording = self.baseline / self.ours, "times as fast"
            target = f"at least {self.min_speedup:g}" if self.min_speedup else ""
            is_met = ratio >= (self.min_speedup or 0)
        return {
            "measure": self.measure,
            "baseline": f"{format_number(self.baseline)} {self.unit}",
            "ours": f"{format_number(self.ours)} {self.unit}",
            "result": f"{format_number(ratio)} {wording}",
            "target": target,
            "met": ("yes" if is_met else "no") if target else "",
            "peak MB": "",
        }


def format_number(value: float) -> str:
    """Three significant digits, or the whole number from 100 on."""
    return f"{value:,.0f}" if abs(value) >= 100 else np.format_float_positional(value, 3, False, False, "-")


def measure_seconds(*functions: Callable[[], object], repeats: int = 1) -> list[float]:
    """Return the shortest time of each function. They take turns, so that a change of load affects all alike."""
    best = [math.inf] * len(functions)
    for _ in range(repeats):
        for index, function in enumerate(functions):
            start = time.perf_counter()
            function()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def create_images(directory: Path, count: int) -> Path:
    """Write `count` JPEG files of 640 x 480 pixels, the usual size in COCO, from crops of scikit-image's photos."""
    photos = [Image.fromarray(load()) for load in (data.astronaut, data.coffee, data.chelsea, data.rocket)]
    generator = random.Random(0)
    directory.mkdir()
    for index in range(count):
        photo = photos[index % len(photos)]
        box = generator.randrange(60), generator.randrange(60), photo.width, photo.height
        photo.resize((640, 480), box=box).save(directory / f"{index}.jpg", quality=95)
    return directory
