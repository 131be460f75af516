"""What a search asks for, and how a caller's texts, paths and images are converted to that."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image, ImageOps

from stt_lib.errors import SttError
from stt_lib.media.directories import IMAGE_SUFFIXES
from stt_lib.searching.hits import Hit
from stt_lib.types import CLIP_SUFFIXES, Item, Query

type Texts = str | Iterable[str] | None
type ImageInput = str | Path | Image.Image | Hit
type ImageInputs = ImageInput | Iterable[ImageInput] | None
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclass(frozen=True)
class Request:
    """One search. It expands to a `Query` for each pair of a reference and a text."""

    texts: tuple[str, ...] = ()
    references: tuple[Item, ...] = ()
    avoid: tuple[str, ...] = ()
    subject: str = ""
    """What the reference shows. With the two texts below, this overrides how the method parses the query."""
    like: tuple[Item, ...] = ()
    unlike: tuple[Item, ...] = ()
    positive_text: str | None = None
    negative_text: str | None = None

    def __bool__(self) -> bool:
        return bool(self.texts or self.references or self.like or self.unlike)

    @property
    def corrections(self) -> dict[str, str]:
        """The overrides that were given, as arguments of a method."""
        values = {
            "subject": self.subject or None,
            "positive_text": self.positive_text,
            "negative_text": self.negative_text,
        }
        return {name: value for name, value in values.items() if value is not None}


def convert_to_list(value: Any) -> list[Any]:
    """An argument that may be None, one value or an iterable of values, as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Hit) else [value]


def parse_texts(value: Texts, argument_name: str) -> tuple[str, ...]:
    """The texts that are not blank, validated as a query's text is."""
    texts = convert_to_list(value)
    for text in texts:
        if not isinstance(text, str):
            raise SttError(
                f"{argument_name} takes text, and was given a {type(text).__name__}. An image goes in image."
            )
    return tuple(Query(text=text).text for text in texts if text.strip())


def parse_avoided_texts(value: Texts) -> tuple[str, ...]:
    texts = convert_to_list(value)
    for text in texts:
        is_file_name = isinstance(text, str) and Path(text.strip()).suffix.lower() in IMAGE_SUFFIXES | CLIP_SUFFIXES
        if is_file_name or isinstance(text, os.PathLike | Image.Image | Hit):
            raise SttError("avoid (--not) takes text. To demote images like this one, give it to unlike (--unlike).")
    return parse_texts(texts, "avoid")


@contextmanager
def convert_to_files(*arguments: ImageInputs) -> Iterator[list[list[Path | Item]]]:
    """Each argument's images as paths, or as the items of earlier hits. A PIL image gets a temporary file."""
    with TemporaryDirectory() as directory:
        yield [
            [_convert_to_file(image, Path(directory)) for image in images if not isinstance(image, str) or image]
            for images in map(convert_to_list, arguments)
        ]


def _convert_to_file(image: ImageInput, directory: Path) -> Path | Item:
    if isinstance(image, Hit):
        return image.item
    if isinstance(image, str | os.PathLike):
        return Path(os.path.expanduser(image))
    if not isinstance(image, Image.Image):
        raise SttError(f"An image is a path, a PIL image or a hit, not a {type(image).__name__}.")
    path = directory / f"image {id(image)}.{'png' if image.mode in _PNG_MODES else 'tiff'}"
    try:
        if source_path := _find_source_file(image):
            return source_path
        ImageOps.exif_transpose(image).save(path)
    except (OSError, ValueError, SystemError) as error:
        raise SttError(f"Cannot read the PIL image: {error}. Give an open image in RGB, or its path.") from None
    return path


def _find_source_file(image: Image.Image) -> Path | None:
    """The file that `image` was opened from, if it has the same pixels. That file may be indexed already."""
    if file_name := getattr(image, "filename", ""):
        with suppress(OSError), Image.open(file_name) as stored:
            if stored.size == image.size and stored.convert("RGBA").tobytes() == image.convert("RGBA").tobytes():
                return Path(os.fsdecode(file_name))
    return None
