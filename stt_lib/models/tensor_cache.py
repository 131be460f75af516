"""Tensors derived from a checkpoint, such as int8 weights and ONNX graphs, as files in the cache directory."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import sha1

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from stt_lib.errors import SttError
from stt_lib.settings import get_cache_directory
from stt_lib.support.files import write_atomically

DIRECTORY_NAME = "tensors-v1"
_CHECKSUM = "checksum"


def load_or_compute_tensors(key: object, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Return `compute()`, memory-mapped from a file after the first call. `repr(key)` must determine the result.

    A damaged file is computed again. So is every result if the cache directory is read-only.
    """
    path = get_cache_directory() / DIRECTORY_NAME / f"{sha1(repr(key).encode()).hexdigest()}.safetensors"
    with suppress(OSError, KeyError, RuntimeError, SafetensorError):
        tensors = load_file(path)
        if torch.equal(tensors.pop(_CHECKSUM), _compute_checksum(tensors)):
            return tensors
    tensors = compute()
    with suppress(SttError, SafetensorError), write_atomically(path) as temporary_path:
        save_file(tensors | {_CHECKSUM: _compute_checksum(tensors)}, temporary_path)
    return tensors


def _compute_checksum(tensors: Mapping[str, Tensor]) -> Tensor:
    """Hash the name, the shape and the sum of 64-bit words of each tensor. CRC-32 would take four times as long."""
    digest = sha1()
    for name, tensor in sorted(tensors.items()):
        data = tensor.numpy().reshape(-1).view(np.uint8)
        aligned_size = len(data) - len(data) % 8
        word_sum = int(data[:aligned_size].view("<u8").sum())
        digest.update(repr((name, tensor.dtype, tuple(tensor.shape), word_sum, bytes(data[aligned_size:]))).encode())
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)
