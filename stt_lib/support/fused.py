"""Conditional transport as one compiled loop, where torch makes sixteen passes. transport.py has the equations."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

_f32 = np.float32  # a Python float would make every step double precision
_MIN_COMPILED_COSINES = 300_000_000


def compile_ct_cost(
    torch_cost: Callable[[Tensor, float], Tensor], tau: float, cosine_count: int
) -> Callable[[Tensor], Tensor]:
    """Bind `tau` to `torch_cost`, which is Eq. 6. On a CPU, a job of enough cosines runs the compiled loop instead."""

    def compute_cost(cosines: Tensor) -> Tensor:
        is_supported = cosines.is_cpu and cosines.dtype == torch.float32 and not cosines.requires_grad and tau > 0
        if cosine_count >= _MIN_COMPILED_COSINES and is_supported and (kernel := _compile_kernel()):
            costs = cosines.new_zeros(cosines.shape[1], cosines.shape[3])
            kernel(cosines.contiguous().numpy(), tau, costs.numpy())
            return costs
        return torch_cost(cosines, tau)

    return compute_cost


@cache
def _compile_kernel() -> Callable[[np.ndarray, float, np.ndarray], None] | None:
    """Compilation takes two seconds. Return None without numba, which supports each new Python late."""
    if not find_spec("numba"):
        return None
    import numba

    options = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
    return numba.njit("void(f4[:, :, :, ::1], f4, f4[:, ::1])", **options)(_accumulate_ct)


def _accumulate_ct(cosines: np.ndarray, tau: float, costs: np.ndarray) -> None:
    """Add both directions' costs of `cosines` [K, Q, M, N] to `costs` [Q, N]. The innermost loops are vectorized."""
    k, query_count, m, n = cosines.shape
    maximum, weight_sum, weighted_sum = np.empty(n, _f32), np.empty(n, _f32), np.empty(n, _f32)
    scale = _f32(1) / (_f32(32) * tau)
    for query in range(query_count):
        for forward in (True, False):
            source_count, target_count = (k, m) if forward else (m, k)
            for source in range(source_count):
                for j in range(n):
                    maximum[j], weight_sum[j], weighted_sum[j] = -2, 0, 0
                for target in range(target_count):
                    row = cosines[source, query, target] if forward else cosines[target, query, source]
                    for j in range(n):
                        maximum[j] = max(maximum[j], row[j])
                for target in range(target_count):
                    row = cosines[source, query, target] if forward else cosines[target, query, source]
                    for j in range(n):  # exp(32 x) by a Taylor series and five squarings, floored at exp(-20)
                        x = max((row[j] - maximum[j]) * scale, _f32(-20 / 32))
                        tail = _f32(1 / 6) + x * (_f32(1 / 24) + x * _f32(1 / 120))
                        weight = _f32(1) + x * (_f32(1) + x * (_f32(1 / 2) + x * tail))
                        for _ in range(5):
                            weight *= weight
                        weight_sum[j] += weight
                        weighted_sum[j] += weight * row[j]
                for j in range(n):
                    costs[query, j] += (_f32(1) - weighted_sum[j] / weight_sum[j]) / _f32(source_count)
