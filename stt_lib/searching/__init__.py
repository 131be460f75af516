"""Search a directory of your own images or clips."""

import logging
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stt_lib.datasets.names import NameResolver
from stt_lib.errors import SttError
from stt_lib.index.gallery import Gallery, open_gallery, resolve_reference
from stt_lib.index.index import Index
from stt_lib.inference.models import Models
from stt_lib.methods.registry import METHODS, MethodSpec, bind_method, configure
from stt_lib.searching.execution import EMPTY_REQUEST, execute_request, select_default_method
from stt_lib.searching.hits import Hit, Hits
from stt_lib.searching.request import (
    ImageInputs,
    Request,
    Texts,
    convert_to_files,
    convert_to_list,
    parse_avoided_texts,
    parse_texts,
)
from stt_lib.settings import Settings
from stt_lib.support.custom_code import split_file_reference
from stt_lib.support.staleness import get_file_stamp
from stt_lib.support.usage import record_usage
from stt_lib.types import CLIP_SUFFIXES, Item, escape_surrogates

__all__ = ["Hit", "Hits", "create_search_models", "search", "search_directory"]

log = logging.getLogger(__name__)

_last_index: dict[Hashable, Index] = {}
"""The index of the last directory that was searched, by the state of its files and models."""


def search(
    gallery: str | Path,
    text: Texts = None,
    image: ImageInputs = None,
    *,
    video: ImageInputs = None,
    subject: str | None = None,
    positive_text: str | None = None,
    negative_text: str | None = None,
    avoid: Texts = None,
    like: ImageInputs = None,
    unlike: ImageInputs = None,
    among: str | Path | Iterable[str | Path] | None = None,
    method: MethodSpec | None = None,
    top: int = 10,
    preset: str = "laptop",
    **settings: Any,
) -> Hits:
    """The images under `gallery` that best match `image` as modified by `text`, best first. Either may be left out.

    Several texts or references all count. `subject`, `positive_text` and `negative_text` correct how the query is
    parsed, and images that match the text `avoid` are demoted. `like` and `unlike` are relevance feedback. An image is
    a path, a PIL image or an earlier hit. `among` limits the search to some files. With `video` as the reference, clips
    are searched. Any other keyword is a setting, such as `alpha=0.6`, or an argument of your own method.
    """
    arguments = dict(locals())
    return search_directory(arguments.pop("settings"), **arguments)


def search_directory(
    changes: Mapping[str, Any],
    *,
    gallery: str | Path,
    text: Texts,
    image: ImageInputs,
    video: ImageInputs,
    subject: str | None,
    positive_text: str | None,
    negative_text: str | None,
    avoid: Texts,
    like: ImageInputs,
    unlike: ImageInputs,
    among: str | Path | Iterable[str | Path] | None,
    method: MethodSpec | None,
    top: int,
    preset: str,
) -> Hits:
    """`search`, with the settings in `changes`, so that one may have the name of an argument."""
    if method:
        bound_method, settings = bind_method(method, configure(preset), changes)
    else:
        bound_method, settings = METHODS["text"], configure(preset, **changes)
    texts, avoided, subjects = parse_texts(text, "text"), parse_avoided_texts(avoid), parse_texts(subject, "subject")
    if top < 1:
        raise SttError(f"top is {top}. Ask for 1 result or more.")
    with convert_to_files(image, video, like, unlike) as (images, videos, liked, unliked), record_usage():
        _check_references(images, videos)
        directory, examples = Path(os.path.expanduser(gallery)), images + videos or liked + unliked
        if not texts and not examples:
            raise SttError(EMPTY_REQUEST)
        models = create_search_models(settings)
        listed = None if among is None else convert_to_list(among)
        # In order of arrival, a new file only extends the stored matrix. But a user's function may rely on name order.
        by_name, prefer_clips = bool(bound_method.source_hash), any(map(_is_clip, examples))
        opened = open_gallery(directory, models.file_metadata, settings.media, prefer_clips, listed, by_name)
        references, likes, unlikes = (
            _resolve_items(inputs, opened, directory) for inputs in (images + videos, liked, unliked)
        )
        request = Request(texts, references, avoided, ", ".join(subjects), likes, unlikes, positive_text, negative_text)
        if bound_method.get_requirements(settings).images or avoided or likes or unlikes:  # else no encoder loads
            models = models.match_index_precision(opened.items)
        index = _open_index(opened, models)
        if not method:
            bound_method, reason = select_default_method(request, index.items, models)
            bound_method.check_parameters(settings, list(changes))
            if reason:
                log.warning("%s", reason)
        hits = execute_request(request, opened, index, bound_method, models.settings, top)
    for warning in hits.warnings:
        log.warning("%s", warning)
    return hits


def create_search_models(settings: Settings) -> Models:
    """Models as a search uses them. A first search by text also stores whatever a later composed search reads."""
    store_regions = METHODS["compose"].get_requirements(settings).regions
    return Models(settings, split_long_texts=True, store_regions=store_regions)


def _open_index(gallery: Gallery, models: Models) -> Index:
    """The index of `gallery`, which is that of the last search if no file and no model has changed."""
    setting_paths = [value for value in vars(models.settings).values() if isinstance(value, str | Path)]
    state = gallery.state, models.cache.path, models.key, tuple(map(_get_stamp, setting_paths))
    if state not in _last_index:
        _last_index.clear()
        _last_index[state] = Index(gallery.items, models, gallery.item_digests)
    return _last_index[state]


def _get_stamp(path: str | Path) -> Hashable:
    with suppress(OSError, ValueError):
        return get_file_stamp(os.stat(os.path.expanduser((split_file_reference(path) or [path])[0])))
    return None


def _resolve_items(inputs: Sequence[Path | Item], gallery: Gallery, directory: Path) -> tuple[Item, ...]:
    """A relative path starts at the working directory, or else at the gallery."""
    files = [file for group in gallery.files.values() for file in group] if inputs else []

    def resolve_path(path: Path) -> Path:
        if path.is_absolute() or os.path.lexists(path):
            return path
        if os.path.lexists(directory / path):
            return directory / path
        file_id = NameResolver([file.id for file in files], directory).find(escape_surrogates(path))
        return next((file.path for file in files if file.id == file_id), path)

    return tuple(
        value if isinstance(value, Item) else resolve_reference(resolve_path(value), files) for value in inputs
    )


def _check_references(images: Sequence[Path | Item], videos: Sequence[Path | Item]) -> None:
    if images and videos:
        raise SttError("Both image and video are given. Give one of them as the reference.")
    for video in videos:
        if not _is_clip(video):
            path = video.path if isinstance(video, Item) else video
            raise SttError(f"{path} is not a clip. Give a file that ends in {' '.join(sorted(CLIP_SUFFIXES))}.")


def _is_clip(reference: Path | Item) -> bool:
    return (reference if isinstance(reference, Item) else Item("", reference)).is_clip
