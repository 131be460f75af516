"""Eq. 6-9: the distance between a set of captions and a set of views.

A cost function takes cosines [K, Q, M, N] and returns [Q, N], for Q queries of K captions and N gallery items of M
views. With the gallery as the last axis, every sum over captions or views runs along long, contiguous rows.
support/tiling.py computes the cosines.
"""

import logging
import math
from collections import Counter
from functools import partial

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from stt_lib.errors import SttError
from stt_lib.support.fused import compile_ct_cost
from stt_lib.support.tiling import compute_set_distance

log = logging.getLogger(__name__)

CAPTION_AXIS, VIEW_AXIS = 0, 2  # the axes of K and M
_NOT_CONVERGED = "pairs not converged"
_MAX_COST_ERROR = 1e-3  # about the error of a cosine in 16 bits
_MARGINAL_TOLERANCE, _MAX_ITERATIONS = 1e-4, 2000  # Sinkhorn's stopping criteria
_CPU_BLOCK_SIZE = 2**17  # cosines; larger temporaries are returned to the system when freed, and page-fault again


def compute_transport_plan(cosines: Tensor, tau: float, axis: int) -> Tensor:
    """softmax(cosines / tau) along `axis`: Eq. 7 for `VIEW_AXIS`, and Eq. 8 for `CAPTION_AXIS`."""
    weights = _compute_weights(cosines, tau, axis)
    return weights / weights.sum(axis, keepdim=True)


def compute_forward_cost(cosines: Tensor, tau: float) -> Tensor:
    """The mean over captions k of sum_m pi(y_m | t_k) c(t_k, y_m), where c is 1 - cosine."""
    return 1 - _compute_expected_cosines(cosines, tau, VIEW_AXIS).mean(0)


def compute_backward_cost(cosines: Tensor, tau: float) -> Tensor:
    """The mean over views m of sum_k pi(t_k | y_m) c(y_m, t_k)."""
    return 1 - _compute_expected_cosines(cosines, tau, CAPTION_AXIS).mean(1)


def _compute_expected_cosines(cosines: Tensor, tau: float, axis: int) -> Tensor:
    """Return the mean cosine along `axis` under the transport plan. On a CPU, a few queries are done at a time."""
    block_count = min(math.ceil(cosines.numel() / _CPU_BLOCK_SIZE), cosines.shape[1]) if cosines.is_cpu else 1
    means = []
    for block in cosines.tensor_split(max(1, block_count), 1):
        weights = _compute_weights(block, tau, axis)
        means.append((weights * block).sum(axis, keepdim=True) / weights.sum(axis, keepdim=True))
    return torch.cat(means, 1).squeeze(axis)


def _compute_weights(cosines: Tensor, tau: float, axis: int) -> Tensor:
    """Return exp((cosines - their maximum along `axis`) / tau). The floor of 2^-64 avoids slow subnormal numbers."""
    if not tau > 0:
        raise SttError(f"tau is {tau}. Choose a value above 0, such as 0.001.")
    differences = cosines - cosines.detach().amax(axis, keepdim=True)
    return differences.mul_(math.log2(math.e) / tau).clamp_min_(-64).exp2_()


def compute_ct_cost(cosines: Tensor, tau: float) -> Tensor:
    """Eq. 6 with each direction a mean, as in the authors' code."""
    return compute_forward_cost(cosines, tau) + compute_backward_cost(cosines, tau)


def compute_summed_ct_cost(cosines: Tensor, tau: float) -> Tensor:
    """Eq. 6 as printed, with plain sums, so that the directions are weighted K : M."""
    k, m = cosines.shape[CAPTION_AXIS], cosines.shape[VIEW_AXIS]
    return k * compute_forward_cost(cosines, tau) + m * compute_backward_cost(cosines, tau)


def ct_distance(captions: Tensor | ArrayLike, views: Tensor | ArrayLike, tau: float) -> Tensor:
    """Eq. 6: the mean forward cost plus the mean backward cost. [Q, K, d] and [N, M, d] give [Q, N].

    Below, the caption equals one of two orthogonal views. The forward cost is 0, and the backward cost is (0 + 1) / 2.

    >>> ct_distance([[[1.0, 0.0]]], [[[1.0, 0.0], [0.0, 1.0]]], tau=0.001)
    tensor([[0.5000]])
    """
    captions, views = torch.as_tensor(captions), torch.as_tensor(views)
    cosine_count = captions.shape[:2].numel() * views.shape[:2].numel()
    return compute_set_distance(captions, views, compile_ct_cost(compute_ct_cost, tau, cosine_count))


def retrieval_probabilities(distances: Tensor) -> Tensor:
    """Eq. 9: softmax(-distances) over the gallery. It preserves the order, so rankings use the distances.

    >>> retrieval_probabilities(torch.tensor([[1.0, 1.0]]))
    tensor([[0.5000, 0.5000]])
    """
    return torch.softmax(-distances, dim=-1)


def ot_distance(captions: Tensor | ArrayLike, views: Tensor | ArrayLike, epsilon: float = 0.01) -> Tensor:
    """The paper's ablation, in which optimal transport replaces Eq. 6. The shapes are those of `ct_distance`."""
    return compute_set_distance(captions, views, partial(compute_ot_cost, epsilon=epsilon, counts=Counter()))


def compute_ot_cost(cosines: Tensor, epsilon: float, counts: Counter[str] | None = None) -> Tensor:
    """The cost of the entropic optimal plan between uniform marginals, by Sinkhorn's iteration in the log domain.

    Pairs whose cost may be off by more than `_MAX_COST_ERROR` are counted in `counts`. The first logs a warning.
    """
    k, q, m, n = cosines.shape
    costs = 1 - cosines.transpose(1, 2).reshape(k, m, q * n)
    distances = costs.new_empty(q * n)
    pairs, g = torch.arange(q * n, device=costs.device), costs.new_zeros(1, m, q * n)
    for _ in range(0, _MAX_ITERATIONS, 10):
        log_kernel = -costs / epsilon
        for _ in range(10):  # f and g are the dual potentials
            f = -math.log(k) - (log_kernel + g).logsumexp(1, keepdim=True)
            g = -math.log(m) - (log_kernel + f).logsumexp(0, keepdim=True)
        plan = (log_kernel + f + g).exp()
        distances[pairs] = (plan * costs).sum((0, 1))
        misplaced_mass = (plan.sum(1) - 1 / k).abs().sum(0)
        error_bounds = misplaced_mass * (costs.amax((0, 1)) - costs.amin((0, 1)))  # the most that moving it costs
        unconverged = misplaced_mass > _MARGINAL_TOLERANCE  # only these pairs continue
        if not unconverged.any():
            break
        pairs, costs, g = pairs[unconverged], costs[..., unconverged], g[..., unconverged]
    if inexact_count := int((error_bounds > _MAX_COST_ERROR).sum()):
        counts = Counter() if counts is None else counts
        if not counts[_NOT_CONVERGED]:
            log.warning("Sinkhorn did not converge for some pairs, whose costs are inexact. Raise epsilon=%g.", epsilon)
        counts[_NOT_CONVERGED] += inexact_count
    return distances.view(q, n)
