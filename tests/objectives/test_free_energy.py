import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, rel_entr

from jinforeg.objectives.free_energy import candidate_log_likelihood, e_step, free_energy

SETS = np.array([[1.0, 2.0, 0.0], [0.0, 0.0, 1.0], [0.0, 0.0, 0.0]])
SHARES = np.array([[1 / 3, 2 / 3, 0], [0, 0, 1], [1 / 3, 1 / 3, 1 / 3]])


@given(st.integers(0, 1000))
def test_the_e_step_minimises_the_free_energy(seed):
    rng = np.random.default_rng(seed)
    log_p = log_softmax(rng.normal(size=(3, 3)), axis=1)
    q = rng.random((3, 3)) * SHARES
    q /= q.sum(axis=1, keepdims=True)
    joint = SHARES * np.exp(log_p)
    least = -np.log(joint.sum(axis=1)).sum()
    assert free_energy(q, log_p, SETS) == pytest.approx(rel_entr(q, joint).sum(), rel=1e-5)
    assert free_energy(q, log_p, SETS) > least
    assert free_energy(e_step(log_p, SETS), log_p, SETS) == pytest.approx(least, rel=1e-5)
    assert candidate_log_likelihood(log_p, SETS) == pytest.approx(-least, rel=1e-5)


def test_extreme_log_probabilities_stay_exact():
    log_p = np.array([[-1000.0, -1001.0, 0.0], [-np.inf, -np.inf, 0.0]])
    prior = np.array([[1, 1, 0], [0, 1, 1]])
    expected = -1000 + np.log1p(np.exp(-1)) + 2 * np.log(0.5)
    assert candidate_log_likelihood(log_p, prior) == pytest.approx(expected)
    assert free_energy(e_step(log_p, prior), log_p, prior) == pytest.approx(-expected)


def test_only_mass_on_an_excluded_class_is_infinite():
    assert free_energy(np.full((3, 3), 1 / 3), np.zeros((3, 3)), SETS) == np.inf


def test_derivatives_are_finite_at_zero_and_the_gradient_is_the_e_step():
    log_p = log_softmax(np.arange(9.0).reshape(3, 3), axis=1)

    @jax.jit
    def derivatives(q, log_p, prior):
        return (
            jax.grad(candidate_log_likelihood)(log_p, prior),
            jax.grad(free_energy, (0, 1, 2))(q, log_p, prior),
            jax.hessian(candidate_log_likelihood, (0, 1))(log_p, prior),
        )

    results = derivatives(SHARES, log_p, SETS)
    np.testing.assert_allclose(results[0], e_step(log_p, SETS), atol=1e-6)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_a_transposed_prior_is_named():
    with pytest.raises(ValueError, match="transposed"):
        candidate_log_likelihood(np.zeros((4, 2)), np.ones((2, 4)))
