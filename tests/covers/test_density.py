import numpy as np
import pytest
from scipy.stats import norm

import jinforeg as jr
from tests.problems import angle_solution, two_bumps


def test_atoms_have_the_density_s_mass():
    cover = jr.density_cover(norm.pdf, (-2, 3), 40)
    expected = np.diff(norm.cdf(np.linspace(-2, 3, 42)))
    np.testing.assert_allclose(cover.to_rows(cover.mass), expected / expected.sum(), rtol=1e-5)
    assert cover.locate([-2, -1.8, 3]).tolist() == [0, 1, 40]


@pytest.mark.parametrize(("criterion", "power"), [("average", 1.0), ("minimax", 0.5)])
def test_finite_covers_converge_at_second_order(x64, criterion, power):
    errors = []
    for n_regions in (14, 29, 59):
        cover = jr.density_cover(two_bumps, (-1, 1), n_regions)
        ends = cover.centres[cover.locate([-0.79, 0.79])]
        y = cover.place_labels(ends, [0, 1])
        probs = jr.solve(cover, y, b=0.05, criterion=criterion, tol=1e-7).probs
        exact = angle_solution(two_bumps, cover.centres, ends, 0.05, power)
        errors.append(np.abs(probs[:, 1] - exact).max())
    assert (-np.diff(np.log2(errors)) > 1.7).all()
    assert errors[-1] < 1e-3


@pytest.mark.parametrize("dimension", [1, 2])
def test_the_average_tends_to_fisher_information_over_twice_the_dimension(dimension):
    cover = jr.density_cover(lambda x: np.ones(len(x)), [(0, 1)] * dimension, 150)
    theta = 0.3 + cover.centres.reshape(cover.n_rows, -1) @ [0.5, 0.4][:dimension]
    p = np.stack([np.cos(theta) ** 2, np.sin(theta) ** 2], axis=1)
    fisher = 4 * sum([0.25, 0.16][:dimension])
    assert jr.average_information(p, cover) == pytest.approx(fisher / 2 / dimension, rel=1e-3)


def test_a_gap_in_the_density_separates_the_classes():
    cover = jr.density_cover(lambda x: np.abs(x) > 0.3, (-1, 1), 39)
    # Of the twelve empty atoms, the outer two share a region with a full one, and follow it.
    with pytest.warns(jr.UnreachedWarning, match="10 of 40 rows"):
        solution = jr.solve(cover, cover.place_labels([-0.9, 0.9], [0, 1]), b=0.1)
    found = solution.probs[cover.locate([-0.4, 0, 0.4]), 1]
    np.testing.assert_allclose(found, [0.1, 0.5, 0.9], atol=1e-6)
    with pytest.raises(ValueError, match="zero around the label"):
        cover.place_labels([0.0, 0.9], [0, 1])


@pytest.mark.parametrize("criterion", ["average", "minimax"])
def test_faint_tails_and_gaps_are_solved_too(criterion):
    def pdf(x):
        return np.exp(-((np.abs(x) - 0.4) ** 2) / 0.012)  # 1e-6 in the gap, 1e-13 at the ends

    def solved():
        cover = jr.density_cover(pdf, (-1, 1), 59)
        return jr.solve(
            cover, cover.place_labels([-0.4, 0.45], [0, 1]), b=0.05, criterion=criterion
        )

    probs = solved().probs[:, 1]
    np.testing.assert_allclose(probs[:18], 0.05, atol=2e-3)
    np.testing.assert_allclose(probs[44:], 0.95, atol=2e-3)
    assert probs[29] + probs[30] == pytest.approx(1, abs=4e-3)


@pytest.mark.parametrize(
    ("pdf", "message"),
    [(np.negative, "negative at x"), (lambda x: x * np.nan, "NaN"), (np.zeros_like, "zero every")],
)
def test_a_bad_density_is_named(pdf, message):
    with pytest.raises(ValueError, match=message):
        jr.density_cover(pdf, (0, 1), 10)


def test_bad_labels_and_sizes_are_named():
    cover = jr.density_cover(np.ones_like, (0, 1), 3)
    with pytest.raises(ValueError, match="contradict"):
        cover.place_labels([0.1, 0.11], [0, 1])
    with pytest.raises(ValueError, match="outside"):
        cover.locate(1.5)
    with pytest.raises(ValueError, match="fewer regions"):
        jr.density_cover(np.ones_like, [(0, 1), (0, 1)], 100_000)
