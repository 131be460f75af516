"""The default encoder's embeddings of the built-in word lists, shipped so that a first search need not compute them.

tools/embed_banks.py writes the file. It quantizes to 8 bits, which leaves a cosine above 0.998 with the original.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

PATH = Path(__file__).with_suffix(".npz")


def contains_texts(model: object, texts: Sequence[str]) -> bool:
    metadata, rows, _ = _load_bank()
    return model == metadata["model"] and rows.keys() >= set(texts)


def read_vectors(encoder: Mapping[str, str], texts: Sequence[str]) -> Tensor | None:
    """Return unnormalized embeddings [T, d], or None if the bank is for another `encoder` or lacks one of `texts`."""
    metadata, rows, values = _load_bank()
    if not contains_texts(encoder["model"], texts) or encoder.get("revision") != metadata["revision"]:
        return None
    return values[[rows[text] for text in texts]].float()


def write_bank(encoder: Mapping[str, str], texts: Sequence[str], embeddings: Tensor) -> None:
    values = (127 * embeddings / embeddings.abs().amax(1, keepdim=True)).round().to(torch.int8)
    np.savez_compressed(PATH, about=json.dumps({**encoder, "texts": list(texts)}), values=values.numpy())


@cache
def _load_bank() -> tuple[dict[str, Any], dict[str, int], Tensor]:
    """Return the metadata, the row of each text, and the quantized embeddings."""
    with np.load(PATH) as file:
        metadata, values = json.loads(file["about"].item()), torch.from_numpy(file["values"])
    return metadata, {text: row for row, text in enumerate(metadata["texts"])}, values
