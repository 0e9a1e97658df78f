import jax
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import jinforeg as jr
from tests.problems import angle_solution, two_bumps


def test_it_satisfies_equation_9_between_labels_and_is_constant_outside(x64):
    x = np.linspace(-1, 1, 2001)
    p = np.asarray(jr.solve_continuum(two_bumps, x, [0.8, -0.8, 0.2], [0, 0, 1], b=0.05))[:, 1]
    slope, density = np.gradient(p, x), two_bumps(x)
    right = slope**2 * (1 - 2 * p) / (2 * p * (1 - p)) - np.gradient(density, x) * slope / density
    smooth = np.abs(x[:, None] - [-0.8, 0.2, 0.8]).min(axis=1) > 0.005
    np.testing.assert_allclose(np.gradient(slope, x)[smooth], right[smooth], atol=5e-3)
    assert np.abs(right).max() > 5
    np.testing.assert_allclose(p[[0, 200, 1200, 1800, 2000]], [0.05, 0.05, 0.95, 0.05, 0.05])


def test_a_coarse_grid_is_exact_and_b_may_be_traced():
    x, b = np.linspace(-1, 1, 7), np.array([0.0, 0.2])
    found = jax.vmap(lambda b: jr.solve_continuum(two_bumps, x, [-0.7, 0.9], [0, 1], b=b).probs)(b)
    for lane in range(2):
        exact = angle_solution(two_bumps, x, (-0.7, 0.9), b[lane])
        np.testing.assert_allclose(found[lane, :, 1], exact, atol=1e-5)


def test_three_classes_and_a_set_agree_with_a_fine_cover():
    cover = jr.density_cover(two_bumps, (-1, 1), 250)
    x = cover.centres[[20, 100, 170, 230]]
    y = [[1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0]]
    finite = jr.solve(cover, cover.place_labels(x, y), b=0.1)
    limit = jr.solve_continuum(two_bumps, [-1, *cover.centres, 1], x, y, b=0.1)
    np.testing.assert_allclose(limit[1:-1], finite.probs, atol=3e-4)
    assert limit.objective == pytest.approx(2 * float(finite.objective), rel=1e-3)


@pytest.mark.parametrize("strength", [0.01, 1.0])
def test_equation_7_on_a_uniform_density(strength):
    def value(theta):  # p = sin^2(theta) at one label, and cos^2(theta) at the other
        return -np.log(np.cos(theta) ** 2) + strength * 4 * (np.pi / 2 - 2 * theta) ** 2

    best = minimize_scalar(value, bounds=(0, np.pi / 4), options={"xatol": 1e-9})
    found = jr.solve_continuum(
        np.ones_like, [0, 1], [0, 1], [0, 1], constraint="likelihood", strength=strength
    )
    assert found.objective == pytest.approx(best.fun, rel=1e-4)
    assert found.probs[0, 1] == pytest.approx(np.sin(best.x) ** 2, abs=2e-4)


def test_the_change_happens_where_the_density_is_zero():
    found = jr.solve_continuum(lambda x: np.abs(x) > 0.2, [-1, -0.21, 0, 0.21, 1], [-1, 1], [0, 1])
    np.testing.assert_allclose(found[:, 1], [0, 0, 0.5, 1, 1], atol=1e-3)


def test_two_discs_in_the_plane_give_the_bipolar_solution():
    axis = np.sinh(np.linspace(-6.5, 6.5, 241)) / 2  # Fine near the discs, with walls far away.
    found = jr.solve_continuum(
        lambda x: np.ones(len(x)), (axis, axis), [[-1, 0], [1, 0]], [0, 1], b=0.1, radius=0.5
    )
    z, focus = axis[:, None] + 1j * axis[None, :], np.sqrt(0.75)
    potential = np.log(np.abs((z + focus) / (z - focus))) / np.arccosh(2)
    theta = np.pi / 4 + np.clip(potential, -1, 1) * (np.pi / 4 - np.arcsin(0.1**0.5))
    assert found.converged
    assert np.abs(found[..., 1] - np.sin(theta) ** 2).max() < 0.02


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((np.ones_like, [0, 1], [0, 2], [0, 1]), {}, "outside the grid"),
        ((np.ones_like, [1, 0], [0, 1], [0, 1]), {}, "increasing"),
        ((np.negative, [0, 1], [0, 1], [0, 1]), {}, "negative"),
        ((np.sum, [[0, 1], [0, 1]], [[0, 0], [1, 1]], [0, 1]), {}, "radius"),
        ((np.sum, [[0, 1], [0, 1]], [[0, 0], [1, 1]], [0, 1]), {"radius": 1}, "contradictory"),
    ],
)
def test_bad_input_names_its_cause(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        jr.solve_continuum(*arguments, **options)
