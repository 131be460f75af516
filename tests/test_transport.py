import math

import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stt_lib import transport
from stt_lib.errors import SttError
from stt_lib.support import tiling


def draw_unit_vectors(rng, *shape):
    vectors = rng.normal(size=shape)
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def compute_reference_costs(t, y, tau):
    """Eq. 6-8 for one pair, in float64 and one term at a time. Returns the summed forward and backward costs."""

    def compute_direction_cost(sources, destinations):
        total = 0.0
        for source in sources.astype(float):
            cosines = [source @ destination for destination in destinations.astype(float)]
            weights = [math.exp((cosine - max(cosines)) / tau) for cosine in cosines]
            total += sum(weight / sum(weights) * (1 - cosine) for weight, cosine in zip(weights, cosines, strict=True))
        return total

    return compute_direction_cost(t, y), compute_direction_cost(y, t)


@pytest.mark.parametrize("tau", [0.001, 0.01, 0.1, 1])
@pytest.mark.parametrize(("k", "m"), [(5, 10), (1, 10), (5, 1), (1, 1)])
@pytest.mark.parametrize("d", [4, 768])
def test_ct_follows_the_equations(tau, k, m, d):
    rng = np.random.default_rng(0)
    t, y = draw_unit_vectors(rng, 3, k, d), draw_unit_vectors(rng, 4, m, d)
    sums = np.array([[compute_reference_costs(captions, views, tau) for views in y] for captions in t])
    np.testing.assert_allclose(transport.ct_distance(t, y, tau), sums[..., 0] / k + sums[..., 1] / m, atol=1e-4)
    for cost, expected in [
        (transport.compute_summed_ct_cost, sums.sum(-1)),
        (transport.compute_forward_cost, sums[..., 0] / k),
        (transport.compute_backward_cost, sums[..., 1] / m),
    ]:
        np.testing.assert_allclose(tiling.compute_set_distance(t, y, lambda c, f=cost: f(c, tau)), expected, atol=1e-4)


@pytest.mark.parametrize("tau", [1e-9, 0.001, 0.01, 0.1, 10])
@pytest.mark.parametrize(("k", "m", "d"), [(5, 10, 768), (5, 10, 4), (1, 10, 4), (5, 1, 4)])
def test_the_compiled_loop_of_large_jobs_follows_the_equations(tau, k, m, d, monkeypatch):
    pytest.importorskip("numba")
    (
        monkeypatch.setattr("stt_lib.support.fused._MIN_COMPILED_COSINES", 1),
        monkeypatch.setattr(transport, "compute_ct_cost", None),
    )
    rng = np.random.default_rng(0)
    t, y = draw_unit_vectors(rng, 3, k, d), draw_unit_vectors(rng, 19, m, d)
    sums = np.array([[compute_reference_costs(captions, views, tau) for views in y] for captions in t])
    np.testing.assert_allclose(transport.ct_distance(t, y, tau), sums[..., 0] / k + sums[..., 1] / m, atol=1e-5)
    y[0, 0, 0] = np.nan
    assert transport.ct_distance(t, y, tau).isnan().sum(0).tolist() == [3] + [0] * 18


def test_tiles_and_blocks_give_the_distances_of_one_large_product():
    rng, shapes = np.random.default_rng(1), []
    t, y = draw_unit_vectors(rng, 301, 5, 8), draw_unit_vectors(rng, 403, 10, 8)
    tiled = tiling.compute_set_distance(t, y, lambda c: shapes.append(c.numel()) or transport.compute_ct_cost(c, 0.01))
    cosines = torch.einsum("qkd,nmd->qnkm", torch.tensor(t), torch.tensor(y))
    costs = [((cosines / 0.01).softmax(axis) * (1 - cosines)).sum(axis).mean(2) for axis in (2, 3)]
    torch.testing.assert_close(tiled, sum(costs))
    assert max(shapes) < 1_000_000 < sum(shapes)


def test_per_query_candidates_give_the_same_distances_as_the_whole_gallery():
    rng = np.random.default_rng(2)
    t, y = torch.tensor(draw_unit_vectors(rng, 6, 3, 16)), torch.tensor(draw_unit_vectors(rng, 9, 4, 16)).half()
    candidates = torch.tensor(rng.integers(0, 9, (6, 5)))
    paired = tiling.compute_paired_distance(t, y[candidates], lambda cosines: transport.compute_ct_cost(cosines, 0.001))
    torch.testing.assert_close(paired, transport.ct_distance(t, y, 0.001).gather(1, candidates), atol=1e-4, rtol=0)


@given(st.integers(0, 999), st.integers(1, 6), st.integers(1, 6), st.floats(0.001, 1))
def test_ct_is_symmetric_and_ignores_order_and_length(seed, k, m, tau):
    rng = np.random.default_rng(seed)
    t, y = draw_unit_vectors(rng, 2, k, 8), draw_unit_vectors(rng, 3, m, 8)
    distances = transport.ct_distance(t, y, tau)
    np.testing.assert_allclose(transport.ct_distance(y, t, tau).T, distances, atol=1e-4)
    np.testing.assert_allclose(transport.ct_distance(3 * t[:, rng.permutation(k)], y / 2, tau), distances, atol=1e-4)


@pytest.mark.parametrize(("k", "m", "d"), [(5, 10, 768), (5, 10, 16), (1, 4, 16), (3, 1, 16)])
@pytest.mark.parametrize("epsilon", [0.01, 0.1])
def test_ot_agrees_with_pot(k, m, d, epsilon):
    rng = np.random.default_rng(3)
    t, y = draw_unit_vectors(rng, 2, k, d), draw_unit_vectors(rng, 3, m, d)

    def solve_with_pot(captions, views):
        cost = 1 - captions.astype(float) @ views.astype(float).T
        return (ot.bregman.sinkhorn_log(ot.unif(k), ot.unif(m), cost, epsilon, 3000, 1e-6, warn=False) * cost).sum()

    expected = [[solve_with_pot(captions, views) for views in y] for captions in t]
    np.testing.assert_allclose(transport.ot_distance(t, y, epsilon), expected, atol=2e-4)


@pytest.mark.parametrize(("views", "tau"), [((2, 3, 4), 0), ((2, 3, 5), 0.1), ((2, 4), 0.1), ((2, 0, 4), 0.1)])
def test_bad_arguments_are_refused(views, tau):
    with pytest.raises(SttError):
        transport.ct_distance(torch.ones(1, 2, 4), torch.ones(views), tau)


def test_several_threads_give_the_same_distances_and_leave_the_count_as_it_was():
    rng, before = np.random.default_rng(4), torch.get_num_threads()
    t, y, counts = draw_unit_vectors(rng, 3, 5, 8), draw_unit_vectors(rng, 1000, 10, 8), set()
    torch.set_num_threads(2)
    try:
        actual = tiling.compute_set_distance(
            t, y, lambda c: counts.add(torch.get_num_threads()) or transport.compute_ct_cost(c, 0.1)
        )
        assert counts == {1} and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    expected = [sum(np.divide(compute_reference_costs(t[2], views, 0.1), (5, 10))) for views in y[::37]]
    np.testing.assert_allclose(actual[2, ::37], expected, atol=1e-5)


def test_ct_has_a_gradient():
    t, y = (torch.tensor(draw_unit_vectors(np.random.default_rng(5), 2, n, 4), dtype=torch.float64) for n in (2, 3))
    assert torch.autograd.gradcheck(lambda t: transport.ct_distance(t, y, 0.3), t.requires_grad_())
