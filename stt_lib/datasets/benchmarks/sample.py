"""A demonstration that needs no download: five of scikit-image's photographs, each in five styles.

Every query needs both inputs. The reference gives the subject and the text the style, or the reverse.
"""

import atexit
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.metadata import files
from itertools import product
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from stt_lib.errors import SttError
from stt_lib.settings import Settings, get_cache_directory
from stt_lib.support.files import write_atomically
from stt_lib.support.staleness import hash_file
from stt_lib.types import Benchmark, Item, Query

VERSION = 1  # names the directory; increase it when an image changes
CAVEATS = ("a demonstration, not a benchmark",)
SUBJECTS = {
    "astronaut": ("astronaut.png", "an astronaut"),
    "cat": ("chelsea.png", "a cat"),
    "coffee": ("coffee.png", "a cup of coffee"),
    "motorcycle": ("motorcycle_left.png", "a motorcycle"),
    "rocket": ("rocket.jpg", "a rocket"),
}


def _render_sketch(photo: Image.Image) -> Image.Image:
    """Divide the greyscale image by its blurred copy, which leaves the edges."""
    grey = ImageOps.autocontrast(photo.convert("L"))
    dodged = (np.asarray(grey) + 8.0) / (np.asarray(grey.filter(ImageFilter.GaussianBlur(4))) + 8.0)
    return Image.fromarray((255 * dodged.clip(0, 1) ** 2.5).astype(np.uint8))


def _render_night(photo: Image.Image) -> Image.Image:
    dim = (np.asarray(ImageEnhance.Color(photo).enhance(0.35)) / 255) ** 1.7
    return Image.fromarray((255 * dim * (0.3, 0.42, 0.75)).astype(np.uint8))


STYLES: dict[str, tuple[Callable[[Image.Image], Image.Image], str]] = {
    "colour": (lambda photo: photo, "in full colour"),
    "grey": (ImageOps.grayscale, "in black and white"),
    "sketch": (_render_sketch, "as a pencil sketch"),
    "night": (_render_night, "at night"),
    "sepia": (lambda photo: ImageOps.colorize(photo.convert("L"), "#2b1704", "#fff0cf", "#a67b4b"), "in sepia tones"),
}


def get_sample_image(subject: str, style: str, dry: bool = False) -> Item:
    """Return one image of the sample, which is rendered into the cache directory on first use."""

    def draw_image(path: Path) -> None:
        # Find it by name, since its directory differs between releases.
        photo = next(path for path in files("scikit-image") or () if path.name == SUBJECTS[subject][0])
        with open(str(photo.locate()), "rb") as file:
            STYLES[style][0](ImageOps.contain(Image.open(file).convert("RGB"), (448, 448))).save(path)

    return ensure_rendered(get_cache_directory() / f"sample-v{VERSION}" / f"{subject}-{style}.png", draw_image, dry)


def ensure_rendered(path: Path, draw: Callable[[Path], None], dry: bool = False) -> Item:
    """Call `draw` if `path` is absent, or differs from the checksum file beside it, if there is one."""
    checksum = path.with_name(f".{path.name}.sha256")
    if not path.exists() or (checksum.exists() and checksum.read_bytes() != hash_file(path).encode()):
        if dry:
            return ensure_rendered(get_temporary_directory() / path.name, draw)
        with write_atomically(path) as temporary_path:
            draw(temporary_path)
            checksum.write_text(hash_file(temporary_path))
    return Item(path.name, path)


@cache
def get_temporary_directory() -> Path:
    """Return the directory that a dry run uses in place of the cache. It is deleted when the process ends."""
    directory = mkdtemp()
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def ask_sample(reference: str, text: str, dry: bool = False) -> Query:
    """Make a query on the sample. It has a target if `text` is one of the sample's modification texts."""
    subject, _, style = reference.removesuffix(".png").partition("-")
    if subject not in SUBJECTS or style not in STYLES or not reference.endswith(".png"):
        choices = f"a subject of {', '.join(SUBJECTS)} and a style of {', '.join(STYLES)}"
        raise SttError(f"The sample has no image {reference!r}. Write SUBJECT-STYLE.png, with {choices}.")
    answers = {_describe_style(other): (subject, other) for other in STYLES}
    answers |= {_describe_subject(other): (other, style) for other in SUBJECTS}
    targets = (get_sample_image(*answers[text], dry).id,) if text in answers else ()
    return Query(text=text, reference=get_sample_image(subject, style, dry), targets=targets, exclude=(reference,))


def get_sample_directory() -> Path:
    """Render all the sample's images, and return their directory."""
    [directory] = {get_sample_image(subject, style).path.parent for subject in SUBJECTS for style in STYLES}
    return directory


def load_sample(root: Path, settings: Settings) -> Benchmark:
    subjects, styles = list(SUBJECTS), list(STYLES)
    queries = []
    # Two references per subject, rotated so that every style and subject is a target equally often.
    for index, subject in enumerate(subjects):
        for offset in (0, 1):
            reference = f"{subject}-{styles[(index + 2 * offset + 4) % 5]}.png"
            texts = {"new look": _describe_style(styles[(index + offset + 2) % 5])}
            texts["new subject"] = _describe_subject(subjects[(index + offset + 1) % 5])
            for task, text in texts.items():
                queries.append(replace(ask_sample(reference, text, settings.dry), id=f"{reference}/{task}", task=task))
    gallery = tuple(get_sample_image(subject, style, settings.dry) for subject, style in product(subjects, styles))
    metrics = ("R@1", "R@2", "R@3", "R@5")
    return Benchmark(queries=tuple(queries), gallery=gallery, metrics=metrics, caveats=CAVEATS)


def _describe_style(style: str) -> str:
    return f"the same, but {STYLES[style][1]}"


def _describe_subject(subject: str) -> str:
    return f"{SUBJECTS[subject][1]} instead, in the same style"
