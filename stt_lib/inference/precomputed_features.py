"""Embeddings that were computed elsewhere, read from a .npz file in place of an encoder. Nothing is cached."""

import hashlib
import os
import zipfile
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from stt_lib.datasets.names import NameResolver
from stt_lib.errors import SttError, format_names, summarize_error
from stt_lib.inference.image_features import Digests, Features, Steps, Views
from stt_lib.types import Item, Query

_LAYOUT = (
    "Save `ids` [N] with `pictures` [N, d] or [N, M, d]. Add `texts` [T] with `text_vectors` [T, d], "
    "or `queries` [Q] with `query_vectors` [Q, d]."
)


class VectorFile:
    """The arrays of a .npz file, with the attributes of an encoder that a run records."""

    targetpad = has_regions = False

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with np.load(path) as arrays:  # which refuses pickled objects
                self.image_rows, views = _read_named_vectors(arrays, "ids", "pictures")
                self.text_rows, self.text_vectors = _read_optional_vectors(arrays, "texts", "text_vectors")
                self.query_rows, self.query_vectors = _read_optional_vectors(arrays, "queries", "query_vectors")
            with path.open("rb") as file:
                self._digest = hashlib.file_digest(file, "sha1").hexdigest()
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise SttError(f"Cannot read the vectors in {path}: {summarize_error(error)}. {_LAYOUT}") from None
        self.views = views if views.ndim == 3 else views[:, None]
        self.has_texts, self.is_joint = bool(self.text_rows), bool(self.query_rows)
        for noun, vectors in {"texts": self.text_vectors, "queries": self.query_vectors}.items():
            if len(vectors) and vectors.shape[1:] != views.shape[-1:]:
                raise SttError(f"The {noun} and images in {path} have vectors of different sizes. {_LAYOUT}")

    def get_identity(self) -> dict[str, str]:
        return {"model": self.path.name, "revision": self._digest}

    def resolve_id(self, item: Item) -> str:
        """The entry of `ids` that names `item`. An id that is not a path, such as a number, may match by file name."""
        may_use_file_name = type(item) is Item and item.box is None and "/" not in item.id and item.path
        for name in (item.id, item.path.name) if may_use_file_name else (item.id,):
            matches = [name] if name in self.image_rows else self._resolver.find_variants(name)
            if len(matches) == 1:
                return matches[0]
        return item.id

    @cached_property
    def _resolver(self) -> NameResolver:
        return NameResolver(self.image_rows)

    def find_rows(self, noun: str, rows: dict[str, int], names: Sequence[str]) -> list[int]:
        if missing := [repr(name) for name in dict.fromkeys(names) if name not in rows]:
            raise SttError(f"{self.path} has no vector for the {noun} {format_names(missing, 3)}. Add them to it.")
        return [rows[name] for name in names]


class PrecomputedFeatures(Features):
    """Reads the vectors of a `VectorFile`."""

    @cached_property
    def encoder(self) -> Any:
        path = Path(os.path.expanduser(self._settings.encoder))
        return _read_vector_file(path, path.stat().st_mtime_ns if path.exists() else 0)

    @property
    def frames(self) -> int:
        """A clip's frames are its views after the first."""
        if (frame_count := self.encoder.views.shape[1] - 1) < 1:
            raise SttError(f"{self.encoder.path} holds no frames. Give each clip's mean, and then its frames.")
        return frame_count

    def _read_views(self, items: Sequence[Item], m: int, digests: Digests = None) -> Views:
        self._report_encoder()
        file = self.encoder
        if m > file.views.shape[1]:
            raise SttError(f"{file.path} has {file.views.shape[1]} of the {m} views needed. Lower the setting m.")
        rows = file.find_rows("images", file.image_rows, [file.resolve_id(item) for item in items])
        return Views(file.views[:, :m] if rows == list(range(len(file.views))) else file.views[rows, :m])

    def _read_texts(self, texts: Sequence[str]) -> tuple[Tensor, set[str]]:
        self._report_encoder()
        return self.encoder.text_vectors[self.encoder.find_rows("texts", self.encoder.text_rows, texts)], set()

    def embed_queries(self, queries: Sequence[Query]) -> Tensor:
        self._report_encoder()
        file = self.encoder
        if not file.is_joint:
            raise SttError(f"{file.path} has no vectors of queries, which the method joint needs. {_LAYOUT}")
        return file.query_vectors[file.find_rows("queries", file.query_rows, [query.id for query in queries])]

    def find_missing_views(self, items: Sequence[Item], m: int) -> list[list[int]]:
        return [list(range(self.encoder.views.shape[1], m))] * len(items)

    def index_views(self, items: Sequence[Item], m: int) -> Steps:
        return iter(())

    def embed_regions(self, *_: Any, **__: Any) -> Any:
        raise SttError(f"{self.encoder.path} holds no regions. Choose a method that needs none, such as slerp.")

    index_regions = embed_patches = embed_regions


@lru_cache(maxsize=1)
def _read_vector_file(path: Path, modification_time: int) -> VectorFile:
    return VectorFile(path)


def _read_optional_vectors(arrays: Any, names_key: str, vectors_key: str) -> tuple[dict[str, int], Tensor]:
    is_present = names_key in arrays or vectors_key in arrays
    return _read_named_vectors(arrays, names_key, vectors_key) if is_present else ({}, torch.empty(0))


def _read_named_vectors(arrays: Any, names_key: str, vectors_key: str) -> tuple[dict[str, int], Tensor]:
    """The row of each name, and the normalized vectors."""
    names = arrays[names_key].astype(str).tolist()
    vectors = torch.from_numpy(arrays[vectors_key].astype("f4", copy=False))
    if vectors.ndim not in (2, 3) or len(vectors) != len(names) or not vectors.isfinite().all():
        raise ValueError(f"`{vectors_key}` must hold finite numbers, a row for each of `{names_key}`")
    if (is_zero := ~vectors.any(-1).reshape(len(vectors), -1).all(1)).any():
        raise ValueError(f"the vector of {names[int(is_zero.int().argmax())]!r} is all zeros, which has no direction")
    rows = {name: row for row, name in enumerate(names)}
    if any(not vectors[row].equal(vectors[rows[name]]) for row, name in enumerate(names) if rows[name] != row):
        raise ValueError(f"`{names_key}` has one name twice, with different vectors")
    return rows, normalize(vectors, dim=-1, out=vectors)
