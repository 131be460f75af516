"""Text embeddings, computed once and then read from the cache.

A value is always read back from the cache, so a first run and a rerun see the same float16 numbers.
"""

import re
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import batched, compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from stt_lib.errors import SttError
from stt_lib.inference import text_bank
from stt_lib.models.encoders.base import TextEncoder
from stt_lib.models.encoders.custom import CustomEncoder
from stt_lib.storage.store import Cache, make_key, replace_surrogates
from stt_lib.support.batching import AdaptiveBatchSize
from stt_lib.support.progress import make_progress_bar
from stt_lib.support.staleness import retry_if_stale
from stt_lib.support.usage import get_usage

_TRUNCATED = 1  # the position, under a text's key, of the entry that marks the text as truncated
_tokenizer_lock = threading.Lock()  # tokenizers are not thread-safe


class TextFeatures[E: TextEncoder]:
    """A text encoder behind the cache. A run records it under `role`, as selected by the setting value `name`."""

    def __init__(self, role: str, name: Any, create_encoder: Callable[[], E], cache: Cache, batch_size: int) -> None:
        self._role, self._name, self._create_encoder = role, name, create_encoder
        self._cache, self._batch_size = cache, batch_size

    @cached_property
    def encoder(self) -> E:
        return self._create_encoder()

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [T, d]. A text that exceeds the encoder's context is truncated."""
        embeddings, truncated_texts = self._read_texts(texts)
        get_usage().truncated_texts |= truncated_texts
        return embeddings

    def embed_long_texts(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [T, d]. A text that exceeds the context is split until it fits, and its chunks are averaged."""
        chunk_lists = [[text] for text in texts]
        while True:
            embeddings, truncated_texts = self._read_texts([chunk for chunks in chunk_lists for chunk in chunks])
            too_long = {text for text in truncated_texts if len(text) > 1}
            if not too_long:
                break
            chunk_lists = [
                [half for chunk in chunks for half in (split_in_half(chunk) if chunk in too_long else [chunk])]
                for chunks in chunk_lists
            ]
        if split_count := sum(len(chunks) > 1 for chunks in chunk_lists):
            get_usage().counts["texts split"] += split_count
        return average_groups(embeddings, chunk_lists)

    def embed_bank(self, texts: Sequence[str]) -> Tensor:
        """As `embed_texts`, but from the shipped text bank if that has every text for this encoder."""
        self._report_encoder()
        embeddings = text_bank.read_vectors(self.encoder.get_identity(), texts)
        return normalize(self.embed_texts(texts) if embeddings is None else embeddings, dim=-1)

    def embed_text_sets(self, text_sets: Sequence[Sequence[str]]) -> Tensor:
        """Unit vectors [Q, K, d] of K texts for each of Q queries."""
        return self.embed_texts([text for texts in text_sets for text in texts]).unflatten(0, (len(text_sets), -1))

    def embed_text_means(self, text_sets: Sequence[Sequence[str]]) -> Tensor:
        """The normalized mean embedding of each set, as [S, d]. The sets may differ in size."""
        return average_groups(self.embed_texts([text for texts in text_sets for text in texts]), text_sets)

    def count_missing_texts(self, texts: Sequence[str]) -> int:
        """The number of distinct texts that are not in the cache."""
        return len(self._find_missing_texts(self._make_text_keys(texts)))

    def _make_text_keys(self, texts: Sequence[str]) -> dict[str, bytes]:
        identity = self.encoder.get_identity()
        return {text: make_key("text", identity, text) for text in texts}

    def _find_missing_texts(self, keys: dict[str, bytes]) -> list[str]:
        return list(compress(keys, self._cache.find_missing(list(keys.values()))))

    @retry_if_stale
    def _read_texts(self, texts: Sequence[str]) -> tuple[Tensor, set[str]]:
        """Unit vectors [T, d], and the texts that were truncated."""
        self._report_encoder()
        with get_usage().time_stage("texts"):
            keys = self._make_text_keys(texts)
            self._store_texts({keys[text]: replace_surrogates(text) for text in self._find_missing_texts(keys)})
            entries = dict(zip(keys, self._cache.read(list(keys.values()), 2, self._model_name), strict=True))
            embeddings = torch.from_numpy(np.stack([unpack_embedding(entries[text][0]) for text in texts]))
            return embeddings.float(), {text for text, values in entries.items() if _TRUNCATED in values}

    def _store_texts(self, texts_by_key: dict[bytes, str]) -> None:
        if not texts_by_key:
            return

        def embed_batch(keys: Sequence[bytes]) -> list[list[bytes]]:
            texts = [texts_by_key[key] for key in keys]
            pairs = zip(pack_embeddings(self.encoder.embed_texts(texts)), texts, strict=True)
            return [[value, b"truncated"] if self.encoder.is_truncated(text) else [value] for value, text in pairs]

        keys_by_length = sorted(texts_by_key, key=lambda key: len(texts_by_key[key]))
        with _tokenizer_lock:
            with get_usage().time_stage("loading"):
                self.encoder.load_text()
            self._store_batches("texts", keys_by_length, embed_batch, 2 * self._batch_size)

    def _store_batches(
        self, noun: str, keys: list[bytes], embed: Callable[[Sequence[bytes]], list[list[bytes]]], max_batch_size: int
    ) -> None:
        """Store the values that `embed` returns for each key, in order of position, and count them as `noun`."""
        batch_size = AdaptiveBatchSize(max_batch_size)
        with make_progress_bar(f"Embedding {noun}", len(keys), noun) as bar:
            for batch in batched(keys, max_batch_size):
                pairs = zip(batch, batch_size.map(embed, batch), strict=True)
                self._write_entries([(key, *entry) for key, values in pairs for entry in enumerate(values)])
                get_usage().counts[f"{noun} embedded"] += len(batch)
                bar.update(len(batch))

    def _write_entries(self, entries: Sequence[tuple[bytes, int, bytes]]) -> None:
        """Only its name identifies a custom encoder's weights, so a change of dimension under one name is refused."""
        byte_count = len(entries[0][2])
        if isinstance(self.encoder, CustomEncoder) and self._stored_byte_count not in (None, byte_count):
            raise SttError(
                f"The encoder {self._model_name!r} now gives {byte_count // 2} dimensions, and the cache holds vectors "
                f"of {self._stored_byte_count // 2} under that name. Give these weights a name of their own."
            )
        self._cache.write(entries, self._model_name)

    @cached_property
    def _stored_byte_count(self) -> Any:
        statement = f"SELECT length(value) FROM {self._cache.table} WHERE model = ? AND position = 0 LIMIT 1"
        with self._cache.transaction() as database:
            row = database.execute(statement, [replace_surrogates(self._model_name)]).fetchone()
        return row[0] if row else None

    @cached_property
    def _model_name(self) -> str:
        return self.encoder.get_identity()["model"]

    def _report_encoder(self) -> None:
        identity = self.encoder.get_identity()
        if hasattr(self.encoder, "targetpad"):
            identity = identity | {"padding": "targetpad" if self.encoder.targetpad else "none"}
        get_usage().add_model(self._role, self._name, identity)


def average_groups(embeddings: Tensor, groups: Sequence[Sequence[str]]) -> Tensor:
    """The normalized mean of each group's consecutive rows of `embeddings`."""
    rows_by_group = embeddings.split([len(group) for group in groups])
    return normalize(torch.stack([rows.mean(0) for rows in rows_by_group]), dim=-1)


def split_in_half(text: str) -> list[str]:
    """Split at the sentence boundary that is nearest to the middle, or else between words.

    >>> split_in_half("A man waves. He is on the grass."), split_in_half("a b c d")
    (['A man waves.', 'He is on the grass.'], ['a b', 'c d'])
    """
    text = text.strip()
    boundaries = list(re.finditer(r"(?<=[.!?])\s", text)) or list(re.finditer(r"\s", text))
    offsets = [boundary.start() for boundary in boundaries]
    middle = min(offsets, key=lambda offset: abs(offset - len(text) / 2), default=len(text) // 2)
    return [text[:middle].strip(), text[middle:].strip()]


def pack_embeddings(embeddings: Tensor) -> list[bytes]:
    """Each row as the cache stores it: a unit vector in little-endian float16."""
    if not embeddings.isfinite().all():
        raise SttError("The encoder overflowed, and nothing of this batch was stored. Set precision=float32.")
    return [row.tobytes() for row in normalize(embeddings.float(), dim=-1).cpu().numpy().astype("<f2")]


def unpack_embedding(value: bytes) -> np.ndarray:
    return np.frombuffer(value, "<f2")
