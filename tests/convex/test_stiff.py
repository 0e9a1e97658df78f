"""Covers whose density spans orders of magnitude: float32 against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.benchmarks.stiff import CONSTRAINTS, CRITERIA, Case, N, chain, line, plane
from jinforeg.convex.constraints import Likelihood
from jinforeg.numerics import in_any_lane

FORMS = [(criterion, constraint) for criterion in CRITERIA for constraint in CONSTRAINTS]


def assert_float32_finds_the_optimum(case, criterion, constraint, **reference):
    form = {"criterion": criterion, "constraint": constraint}
    single, double = case.solved(False, **form), case.solved(True, **form, **reference)
    assert single.converged and double.converged
    np.testing.assert_allclose(single.probs, double.probs, atol=2e-3)


@pytest.mark.parametrize(("criterion", "constraint"), FORMS)
def test_a_dense_end_that_no_label_holds(criterion, constraint):
    y = np.full(N, -1)
    y[[60, 119]] = 0, 1
    case = Case(lambda: line(np.geomspace(1e-5, 1, N)), y, {"b": 0.05})
    assert_float32_finds_the_optimum(case, criterion, constraint)


@pytest.mark.parametrize(("criterion", "constraint"), FORMS)
def test_float32_converges_to_the_float64_answer(criterion, constraint):
    for seed in range(8):
        assert_float32_finds_the_optimum(chain(seed), criterion, constraint)


@pytest.mark.parametrize(
    ("criterion", "constraint", "seed"),
    [("average", "expected", seed) for seed in (194, 550, 730, 769)]
    + [("average", "fixed", 1479), ("average", "likelihood", 10167)]
    + [("minimax", "likelihood", seed) for seed in (26, 30, 54, 174, 330, 509)]
    + [("minimax", "fixed", 648), ("minimax", "expected", 437), ("minimax", "expected", 626)],
)
def test_stiff_clusters_and_vanished_classes_reach_their_place(criterion, constraint, seed):
    assert_float32_finds_the_optimum(chain(seed), criterion, constraint)


@pytest.mark.parametrize(
    ("constraint", "seed"), [("fixed", 667), ("likelihood", 419), ("likelihood", 675)]
)
def test_minimax_waits_for_the_weights_of_regions_just_below_the_maximum(constraint, seed):
    assert_float32_finds_the_optimum(chain(seed), "minimax", constraint, tol=1e-7)


@pytest.mark.parametrize(
    ("criterion", "constraint", "seed"), [("average", "expected", 360), ("minimax", "fixed", 10232)]
)
def test_a_wide_cluster_that_hangs_by_a_few_links_on_narrow_ones(criterion, constraint, seed):
    assert_float32_finds_the_optimum(plane(seed), criterion, constraint)


@pytest.mark.parametrize("miss", [1e-9, 1e-5, 0.3, 0.9])
def test_the_likelihood_keeps_its_digits_near_a_chance_of_one(miss):
    likelihood = Likelihood(jnp.array([[1.0, 0.0]]), jnp.array([0]), jnp.array([1.0]))
    found = likelihood.value(jnp.array([[1 - miss, miss]]))
    np.testing.assert_allclose(found, -np.log1p(-miss), rtol=1e-6)


def test_one_stiff_lane_sends_all_down_the_exact_branch():
    nested = jax.vmap(jax.vmap(in_any_lane))
    assert nested(jnp.array([[False, False], [False, True]])).all()
    assert not nested(jnp.zeros((2, 2), bool)).any()
