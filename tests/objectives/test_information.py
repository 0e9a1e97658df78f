import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jinforeg as jr
from tests.problems import random_cover


@pytest.mark.parametrize(("n_minus", "bits"), [(0, 0.0), (1, 0.65), (3, 1.0)])
def test_figure_1(n_minus, bits):
    labels = np.eye(2)[(np.arange(6) < n_minus).astype(int)]
    for arrangement in (labels, labels[[0, 3, 1, 4, 2, 5]]):
        found = jr.region_information(arrangement, jr.region_cover(np.ones((1, 6))))[0]
        assert found / np.log(2) == pytest.approx(bits, abs=1e-4)


def test_the_gradient_is_equation_4():
    cover, reference = random_cover(0)
    p = np.random.default_rng(0).uniform(0.05, 0.95, 20)
    W = reference.weights.toarray()
    q = W @ p
    expected = W * np.log(p / (1 - p) * ((1 - q) / q)[:, None])
    for jacobian in (jax.jacfwd, jax.jacrev):
        found = jacobian(lambda p: jr.region_information(jnp.stack([p, 1 - p], 1), cover))(p)
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_hessian_is_the_closed_form_even_at_a_constant():
    cover, reference = random_cover(0)
    W, c = reference.weights.toarray(), reference.coefficient("average")
    hessian = jax.jit(jax.hessian(jr.average_information))
    for p in (np.random.default_rng(0).dirichlet([3, 3], 20), np.full((20, 2), 0.5)):
        expected = np.diag(W.T @ c / p[:, 0]) - W.T @ ((c / (W @ p[:, 0]))[:, None] * W)
        np.testing.assert_allclose(hessian(p, cover)[:, 0, :, 0], expected, atol=1e-5)


@pytest.mark.parametrize("objective", [jr.average_information, jr.max_information])
def test_zeros_give_finite_gradients_under_jit_and_vmap(objective):
    cover, reference = random_cover(0)
    p = np.eye(3)[np.random.default_rng(0).integers(2, size=(4, 20))]
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda p: objective(p, cover))))(p)
    information = np.array([reference.information(one) for one in p])
    if objective is jr.average_information:
        expected = information @ reference.coefficient("average")
    else:
        expected = (information * reference.coefficient("minimax")).max(axis=1)
    np.testing.assert_allclose(values, expected, rtol=1e-5)
    assert np.isfinite(gradients).all()


@pytest.mark.parametrize("spread", [1e-4, 1e-2, 0.1, 0.45])
def test_float32_keeps_its_digits_where_rows_nearly_agree(spread):
    cover, reference = random_cover(0)
    p = np.round((0.5 + spread * np.random.default_rng(0).uniform(-1, 1, 20)) * 2**23) / 2**23
    p = np.stack([p, 1 - p], axis=1)
    np.testing.assert_allclose(jr.region_information(p, cover), reference.information(p), rtol=2e-5)


def test_fisher_information_of_a_softmax_model():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(9, 4)), rng.random(9)
    for n_classes in (3, 6):
        A = rng.normal(size=(n_classes, 4))
        p = np.exp(X @ A.T) / np.exp(X @ A.T).sum(axis=1, keepdims=True)
        expected = (p * ((A[None] - (p @ A)[:, None]) ** 2).sum(axis=2)).sum(axis=1)
        found = jr.fisher_information(lambda x, A=A: jax.nn.softmax(A @ x), X, weights)
        assert found == pytest.approx(np.average(expected, weights=weights), rel=1e-5)


def test_fisher_information_of_a_saturated_model_has_a_finite_gradient():
    def fisher(slope):
        return jr.fisher_information(lambda x: jax.nn.softmax(slope * jnp.append(x, 0)), np.eye(1))

    value, gradient = jax.value_and_grad(fisher)(500.0)
    assert value == 0
    assert gradient == 0
