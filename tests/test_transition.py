import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stt_lib.errors import SttError
from stt_lib.transition import transition


@given(st.integers(0, 999), st.floats(0, 1))
def test_it_follows_equation_4_on_unit_vectors(seed, alpha):
    rng = np.random.default_rng(seed)
    captions, texts = 5 * rng.normal(size=(2, 3, 8)), rng.normal(size=(2, 8))
    shifted = transition(captions, texts, alpha)
    for q, k in np.ndindex(2, 3):
        t, m = captions[q, k] / np.linalg.norm(captions[q, k]), texts[q] / np.linalg.norm(texts[q])
        blend = (1 - alpha) * t + alpha * m
        np.testing.assert_allclose(shifted[q, k], blend / np.linalg.norm(blend), atol=1e-9)


@pytest.mark.parametrize("alpha", [-0.1, 1.1, float("nan")])
def test_alpha_must_lie_between_0_and_1(alpha):
    with pytest.raises(SttError, match="from 0"):
        transition(np.ones((1, 1, 2)), np.ones((1, 2)), alpha)
