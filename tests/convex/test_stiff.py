"""Covers whose density spans orders of magnitude: float32 against float64."""

import warnings

import jax
import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import jinforeg as jr

N = 120
# Each region holds five rows in line, so that all these covers share their programs.
WINDOWS = np.clip(np.arange(N) - 2, 0, N - 5)[:, None] + np.arange(5)


def line(x, mass=None):
    membership = np.zeros((N, N))
    np.put_along_axis(membership, WINDOWS, 1, axis=1)
    return membership, mass, x[WINDOWS].var(axis=1)


def random_problem(seed):
    """A density that is graded, bent or stepped, in the spacing of the rows or in their masses."""
    rng, t, kind = np.random.default_rng(seed), np.linspace(0, 1, N), seed % 4
    span = rng.choice([3, 4, 5, 6, 6, 6])
    if kind == 0:
        level = t
    elif kind == 1:
        level = np.interp(t, np.linspace(0, 1, 6), rng.random(6))
    else:
        level = rng.random(5)[np.searchsorted(np.sort(rng.random(4)), t)]
    density = 10 ** (span * (level - level.min()) / np.ptp(level))
    x = np.cumsum(1 / density if kind < 3 else np.ones(N))
    y, n_labels = np.full(N, -1), rng.integers(2, 7)
    y[rng.choice(N, n_labels, replace=False)] = np.arange(n_labels) % 3
    options = {"b": rng.choice([0, 0.05, 0.2]), "strength": 10 ** rng.uniform(-2, 1)}
    return line(x / x[-1], density if kind == 3 else None), y, options


def float32_converges(regions, y, **options):
    """Whether it says so, in which case it must have found the float64 answer."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        single = jr.solve(jr.region_cover(*regions), y, n_classes=3, **options)
    with jax.enable_x64(True):
        double = jax.device_get(jr.solve(jr.region_cover(*regions), y, n_classes=3, **options))
    assert double.converged
    if single.converged:
        np.testing.assert_allclose(single.probs, double.probs, atol=2e-3)
    return bool(single.converged)


FORMS = [(a, b) for a in ("average", "minimax") for b in ("fixed", "expected", "likelihood")]


@pytest.mark.parametrize(("criterion", "constraint"), FORMS)
def test_a_dense_end_that_no_label_holds(criterion, constraint):
    y = np.full(N, -1)
    y[[60, 119]] = 0, 1
    regions = line(np.geomspace(1e-5, 1, N))
    assert float32_converges(regions, y, b=0.05, criterion=criterion, constraint=constraint)


@pytest.mark.parametrize(("criterion", "constraint"), FORMS)
def test_float32_converges_to_the_float64_answer(criterion, constraint):
    form = {"criterion": criterion, "constraint": constraint}
    problems = map(random_problem, range(8))
    found = [float32_converges(regions, y, **form, **options) for regions, y, options in problems]
    # A step of six orders can put a budget's minimax solve beyond float32. It must then say so.
    assert found.count(False) <= (form == {"criterion": "minimax", "constraint": "expected"})


@pytest.mark.parametrize("seed", [26, 30, 54, 174, 330])
def test_stiff_clusters_and_vanished_classes_beside_soft_labels_reach_their_place(seed):
    regions, y, options = random_problem(seed)
    assert float32_converges(regions, y, criterion="minimax", constraint="likelihood", **options)
