import matplotlib.pyplot as plt
import numpy as np
import pytest

import jinforeg as jr
from tests.problems import random_cover, random_evidence, two_bumps


@pytest.fixture(autouse=True)
def offscreen():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_three_circles_make_seven_atoms():
    X = np.random.default_rng(0).uniform(-1, 1, (400, 2))
    inside = np.linalg.norm(X - np.array([[[-0.3, 0]], [[0.3, 0]], [[0, 0.5]]]), axis=2) < 0.6
    kept = inside.any(axis=0)
    ax = jr.plot.cover(jr.region_cover(inside[:, kept]), X[kept])
    assert len(ax.patches) == 3
    assert len(np.unique(ax.collections[0].get_array())) == 7


def test_a_conditional_and_its_information_along_a_line():
    cover = jr.density_cover(two_bumps, (-1, 1), 10)
    p = np.linspace([0.9, 0.1], [0.1, 0.9], 11)
    drawn = jr.plot.conditional(cover.centres[::-1], p[::-1], two_bumps).lines[0]
    np.testing.assert_array_equal(drawn.get_ydata(), p[:, 1])
    heights = jr.plot.information(cover, p).lines[0].get_ydata()
    assert max(heights) == pytest.approx(float(jr.max_information(p, cover)))
    assert len(jr.plot.cover(cover).lines) == 10


def test_a_decision_map_has_x_across():
    ax = jr.plot.decision_map(lambda x: np.eye(2)[(x[:, 0] > 0.5) * 1], np.eye(2), [0, 1], 10)
    image = ax.images[0].get_array()
    assert (image[0] == image[-1]).all()
    assert (image[:, 0] != image[:, -1]).any()


def test_convergence_ends_at_the_solution():
    cover, y = random_cover(0)[0], random_evidence(0, "labels")
    values = jr.plot.convergence(cover, y, b=0.1).lines[0].get_ydata()
    assert values[0] > values[-1] == pytest.approx(float(jr.solve(cover, y, b=0.1).objective))


def test_the_heat_map_stars_the_best_setting():
    scores, axes = np.arange(6.0).reshape(2, 3), {"b": np.r_[0, 0.1], "k": np.r_[3, 4, 5]}
    ax = jr.plot.heat_map(jr.Selection(scores, scores, scores, scores, {"b": 0.1, "k": 5}, axes))
    assert ax.lines[0].get_xydata().tolist() == [[2, 1]]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("k", "b")


def test_annotators_are_drawn_with_their_confusions():
    fit = jr.fit_annotators(jr.read_votes([["a", "a", "b"], ["b", "b", "a"], ["a", None, "b"]]))
    drawn = jr.plot.annotators(fit, n_shown=2).images[0].get_array()
    np.testing.assert_allclose(
        drawn[:, [0, 1, 3, 4]], np.hstack(np.asarray(fit.confusions)[[0, 2]])
    )
