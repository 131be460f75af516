"""Eq. 3-4: shift each caption toward the modification text, in the embedding space."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import normalize

from stt_lib.errors import SttError


def transition(captions: Tensor | ArrayLike, modification: Tensor | ArrayLike, alpha: float) -> Tensor:
    """t'_k = (1 - alpha) t_k + alpha f(m), on unit vectors and renormalised.

    `captions` is [Q, K, d], `modification` is [Q, d], and the result is [Q, K, d].

    >>> transition([[[2.0, 0.0]]], [[0.0, 1.0]], alpha=0.5)
    tensor([[[0.7071, 0.7071]]])
    """
    if not 0 <= alpha <= 1:
        raise SttError(f"alpha is {alpha}. Choose a value from 0 (captions alone) to 1 (the modification text alone).")
    t, m = torch.as_tensor(captions), torch.as_tensor(modification)
    if t.ndim != 3 or m.shape != (t.shape[0], t.shape[2]):
        raise SttError(f"Expected captions [Q, K, d] and modification [Q, d], not {list(t.shape)} and {list(m.shape)}.")
    dtype = torch.promote_types(t.dtype, torch.float32)
    t, m = normalize(t.to(dtype), dim=-1), normalize(m.to(dtype), dim=-1)
    return normalize((1 - alpha) * t + alpha * m[:, None], dim=-1)
