"""Each hand-derived derivative, against autodiff of the public objectives."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jinforeg as jr
from jinforeg.convex.constraints import label_terms
from jinforeg.convex.hessian import Hessian
from jinforeg.convex.newton import patches_of
from jinforeg.convex.problem import Problem
from jinforeg.convex.reweighting import DualModel, ReweightedHessian
from tests.problems import random_cover, random_evidence

pytestmark = pytest.mark.usefixtures("x64")


def setting(n_classes):
    """A problem with a likelihood term, and a point and a tangent direction on its rows."""
    rng, cover = np.random.default_rng(0), random_cover(0)[0]
    evidence = jr.as_evidence(random_evidence(0, "priors")[:, :n_classes])
    terms = jax.jit(label_terms, static_argnums=3)(
        cover, evidence, cover.rows.point, "likelihood", 0.0
    )
    p, dp = rng.dirichlet([2] * n_classes, 20), rng.normal(size=(20, n_classes))

    def loss(p):
        labelled = evidence.any(axis=1)
        return -jnp.log((evidence * p)[labelled].sum(axis=1)).mean()

    problem = jax.jit(lambda: Problem.weighted(cover, terms, cover.average_coefficient))()
    return problem, loss, p, dp - dp.mean(axis=1, keepdims=True)


def on_points(cover, p):
    return jnp.where(cover.mass[:, None] > 0, cover.to_points(p), 1 / p.shape[1])


def assert_equal_on_the_simplex(found, expected):
    gap = np.asarray(found) - np.asarray(expected)
    np.testing.assert_allclose(gap - gap.mean(axis=1, keepdims=True), 0, atol=1e-9)
    assert np.ptp(expected, axis=1).max() > 1e-3


def assert_both_products_agree(both):
    for stiff in (False, True):
        for found, expected in zip(*both(stiff), strict=True):
            assert_equal_on_the_simplex(found, expected)


def test_the_gradient_and_the_hessian_of_the_average_criterion():
    problem, loss, p, dp = setting(3)
    cover = problem.cover

    @jax.jit
    def both(stiff):
        at = on_points(cover, p)
        hessian = Hessian(problem, at, 1.0, problem.gradient(at), patches_of(problem), stiff)
        change = cover.to_points(dp) / at
        ours = problem.gradient(at), hessian.times(change) - hessian.damping * change
        gradient = jax.grad(lambda p: jr.average_information(p, cover) + loss(p))
        return jax.tree.map(cover.to_rows, ours), jax.jvp(gradient, (p,), (dp,))

    assert_both_products_agree(both)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_minimax_system_is_gauss_newton_on_the_augmented_lagrangian(n_classes):
    problem, loss, p, dp = setting(n_classes)
    cover, rng = problem.cover, np.random.default_rng(1)
    region, used = cover.rows.region, np.asarray(cover.informative)
    dual, violation, sensitivity = rng.random((3, len(used))) * used

    @jax.jit
    def both(stiff):
        scale, at = cover.max_coefficient, on_points(cover, p)
        model = DualModel(scale, dual, violation, sensitivity)
        weighted = Problem.weighted(cover, problem.labels, dual * scale)
        nothing = dataclasses.replace(problem, coefficient=0 * scale)
        patch, change = patches_of(problem).patch, cover.to_points(dp) / at
        hessian = ReweightedHessian(weighted, at, 1.0, patch, model, nothing, stiff)
        ours = hessian.gradient, hessian.times(change) - hessian.damping * change

        def f(p):
            return scale[region] * jr.region_information(p, cover)

        def lagrangian(moved):
            predicted = violation[region] + jax.jvp(f, (p,), (moved - p,))[1]
            predicted -= jnp.average(predicted, weights=sensitivity[region])
            return dual[region] @ f(moved) + loss(moved) + sensitivity[region] @ predicted**2 / 2

        return jax.tree.map(cover.to_rows, ours), jax.jvp(jax.grad(lagrangian), (p,), (dp,))

    assert_both_products_agree(both)
