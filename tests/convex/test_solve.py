import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

import jinforeg as jr
from experiments.reference import objective, solve_with_cvxpy
from tests.problems import angle_solution, moons, random_cover, random_evidence, two_bumps

CRITERIA = ["average", "minimax"]
CONSTRAINTS = ["fixed", "expected", "likelihood"]


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_agrees_with_cvxpy_and_the_gap_bounds_the_error(criterion, constraint):
    kinds = ["labels", "sets", "priors" if constraint == "likelihood" else "sets"]
    for seed, (b, strength) in enumerate([(0.02, 0.1), (0.1, 1), (0.3, 5), (0, 0.5), (0, 30)]):
        (cover, reference), y = random_cover(seed), random_evidence(seed, kinds[seed % 3])
        options = {"criterion": criterion, "constraint": constraint, "strength": strength}
        exact = solve_with_cvxpy(reference, y, b=b, **options)
        optimum = objective(reference, exact, y, **options)
        solution = jr.solve(cover, y, b=b, **options)

        assert solution.converged
        assert solution.probs.dtype == np.float32
        np.testing.assert_allclose(solution.probs.sum(axis=1), 1, atol=1e-6)
        reached = objective(reference, solution.probs, y, **options)
        assert solution.objective == pytest.approx(reached, rel=1e-5)
        assert reached == pytest.approx(optimum, rel=1e-4 if criterion == "average" else 1e-3)
        assert reached - optimum <= solution.gap < 2e-3 * optimum
        if criterion == "average":
            np.testing.assert_allclose(solution.probs, exact, atol=2e-3)
        for max_iter in (0, 1):
            with pytest.warns(ConvergenceWarning):
                early = jr.solve(cover, y, b=b, max_iter=max_iter, **options)
            assert early.objective - optimum <= early.gap


def test_minimax_breaks_ties_towards_the_average():
    # The steep pair sets the maximum, so the chain beside it could take many shapes.
    membership = np.eye(7, 9) + np.eye(7, 9, 1)
    membership[6] = np.eye(9)[7] + np.eye(9)[8]
    cover = jr.region_cover(membership, variance=[1, 2, 1, 3, 1, 2, 1e-2])
    y = [0, -1, -1, -1, -1, -1, 1, 0, 1]
    minimax = jr.solve(cover, y, b=0.1, criterion="minimax")
    np.testing.assert_allclose(minimax.probs, jr.solve(cover, y, b=0.1).probs, atol=2e-3)


def test_minimax_settles_in_slack_regions_and_where_weights_swing():
    def solved(seed, constraint):
        options = {"criterion": "minimax", "constraint": constraint, "b": 0.05}
        return jr.solve(random_cover(seed)[0], random_evidence(seed, "sets"), **options)

    # Row 8 lies only in slack regions. The value is from float64 at tol=1e-10.
    np.testing.assert_allclose(solved(12, "expected").probs[8], [0.2905, 0.5242, 0.1853], atol=2e-3)
    assert solved(38, "likelihood").converged
    assert solved(40, "likelihood").converged


def test_minimax_in_float64_is_exact_in_slack_regions_at_the_default_tolerance(x64):
    cover, y = random_cover(12)[0], random_evidence(12, "sets")
    options = {"criterion": "minimax", "constraint": "expected", "b": 0.05}
    exact = jr.solve(cover, y, tol=1e-10, **options).probs
    np.testing.assert_allclose(jr.solve(cover, y, **options).probs, exact, atol=1e-4)


def test_minimax_in_float32_is_exact_where_only_the_tie_break_decides():
    # In these, the regions at the maximum are indifferent to how a candidate set is split.
    def solved(seed, tol=None):
        options = {"criterion": "minimax", "constraint": "likelihood", "tol": tol}
        return jr.solve(random_cover(seed)[0], random_evidence(seed, "sets"), **options).probs

    for seed in (4, 11, 15, 30, 33, 36):
        with jax.enable_x64(True):
            exact = np.asarray(solved(seed, 1e-9))
        np.testing.assert_allclose(solved(seed), exact, atol=2e-3)


@pytest.mark.parametrize("b", [0, 0.05])
def test_minimax_on_a_long_chain_in_float32(b):
    cover = jr.density_cover(two_bumps, (-1, 1), 4000)
    ends = cover.centres[[400, 3200]]
    solution = jr.solve(cover, cover.place_labels(ends, [0, 1]), b=b, criterion="minimax")
    exact = angle_solution(two_bumps, cover.centres, ends, b, power=0.5)
    np.testing.assert_allclose(solution.probs[:, 1], exact, atol=2e-4)


def test_float64_is_far_more_exact(x64):
    cover, y = random_cover(0)[0], random_evidence(0, "sets")
    solution = jr.solve(cover, y, b=0.1)
    assert solution.probs.dtype == np.float64
    assert solution.gap < 1e-8 * solution.objective


def test_a_long_chain_in_float32():
    cover = jr.density_cover(two_bumps, (-1, 1), 4000)
    ends = cover.centres[[400, 3600]]
    solution = jr.solve(cover, cover.place_labels(ends, [0, 1]), b=0.05)
    exact = angle_solution(two_bumps, cover.centres, ends, 0.05)
    np.testing.assert_allclose(solution.probs[:, 1], exact, atol=1e-4)


def test_the_halves_of_a_chain_split_in_the_middle():
    solution = jr.solve(jr.knn_cover(np.arange(400.0)[:, None]), [0, *[-1] * 398, 1])
    np.testing.assert_array_equal(solution.probs.argmax(axis=1), np.arange(400) >= 200)


def test_expected_recovers_from_a_flipped_label_where_fixed_does_not():
    X, y, truth = moons(200, labels=10, noise=0.08)
    flipped = np.flatnonzero(y == 0)[0]
    y[flipped] = 1
    cover = jr.knn_cover(X, 8)
    fixed, expected = (
        np.asarray(jr.solve(cover, y, b=0.1, constraint=constraint).probs).argmax(axis=1)
        for constraint in ("fixed", "expected")
    )
    np.testing.assert_array_equal(expected, truth)
    assert fixed[flipped] != truth[flipped]


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_an_optimum_of_zero_converges(criterion, constraint):
    cover, y = random_cover(0)[0], np.zeros((20, 3))
    y[0], y[5], y[9] = [1, 0, 0], [1, 0, 0], [1, 0, 0]
    for b in (0.0, 0.1):
        solution = jr.solve(cover, y, b=b, criterion=criterion, constraint=constraint)
        assert solution.converged
        assert solution.objective < 1e-10
        assert (solution.probs[:, 0] > 1 - b - 1e-6).all()


def test_a_class_that_is_cheapest_to_drop_vanishes():
    cover, reference = random_cover(0)
    y = np.eye(4)[[0] * 6 + [1] * 6 + [2] + [3] * 7][:, :3]
    solution = jr.solve(cover, y, b=0.42, constraint="expected")
    exact = solve_with_cvxpy(reference, y, constraint="expected", b=0.42)
    np.testing.assert_allclose(solution.probs, exact, atol=2e-3)
    assert solution.probs[:, 2].max() < 1e-3


def test_an_island_is_uniform_and_counted():
    with pytest.warns(jr.UnreachedWarning, match="2 of 4 rows"):
        solution = jr.solve(jr.knn_cover([[0], [1], [50], [51]], 1), [0, 1, -1, -1])
    assert solution.reached.tolist() == [True, True, False, False]
    np.testing.assert_array_equal(solution.probs, [[1, 0], [0, 1], [0.5, 0.5], [0.5, 0.5]])


def test_identical_rows_with_opposite_labels():
    cover, y = jr.knn_cover([[0], [0], [0], [1]], 1), [0, 0, 1, -1]
    for constraint in ("fixed", "likelihood"):
        probs = jr.solve(cover, y, constraint=constraint).probs
        np.testing.assert_allclose(probs, [[2 / 3, 1 / 3]] * 4, atol=1e-4)
    with pytest.raises(ValueError, match="contradict"):
        jr.solve(cover, y, constraint="expected", b=0.1)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_merging_atoms_leaves_the_optimum_unchanged(criterion):
    X, y, _ = moons(200)
    centres = jr.spaced_centres(X, 0.4)
    cover = jr.radius_cover(X, 0.6, centres=centres)
    merged = jr.merge_atoms(cover, y)
    atoms = np.unique(cdist(X[y < 0], X[centres]) <= 0.6, axis=0)
    assert len(np.unique(merged.rows.point)) == len(atoms) + (y >= 0).sum() < 100
    whole, small = (jr.solve(c, y, b=0.05, criterion=criterion) for c in (cover, merged))
    assert small.objective == pytest.approx(float(whole.objective), rel=1e-4)
    np.testing.assert_allclose(small.probs, whole.probs, atol=2e-3)


def test_order_scale_and_class_names_change_nothing_and_do_not_recompile(compilations):
    X, y, _ = moons(200)
    expected = np.asarray(jr.solve(jr.knn_cover(X, 8), y, b=0.1).probs)
    order = np.random.default_rng(0).permutation(200)
    compilations.clear()
    for moved in (X * 1e-6, X * 1e6, X + 1e6):
        probs = jr.solve(
            jr.knn_cover(moved[order], 8), np.where(y < 0, y, 1 - y)[order], b=0.1
        ).probs
        np.testing.assert_allclose(np.asarray(probs)[:, ::-1], expected[order], atol=1e-4)
    jr.solve(jr.knn_cover(X[:-3], 8), y[:-3], b=0.2)
    assert "jit(resume)" not in compilations


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_a_bad_lane_under_vmap_spoils_no_other(criterion, constraint, compilations):
    cover, y = random_cover(0)[0], random_evidence(0, "sets")
    options = {"criterion": criterion, "constraint": constraint}
    lanes = jax.jit(jax.vmap(lambda y, b, s: jr.solve(cover, y, b=b, strength=s, **options)))
    ys = np.stack([y, y, -y, y[::-1]])
    b, strength = np.array([0.1, 0.7, 0.1, 0.2]), np.array([1.0, 1.0, 1.0, 3.0])
    compilations.clear()
    found = lanes(ys, b, strength)
    lanes(ys, b / 2, 2 * strength)
    assert len(compilations) == 1
    assert found.converged.tolist() == [True, False, False, True]
    for lane in (0, 3):
        single = jr.solve(cover, ys[lane], b=b[lane], strength=strength[lane], **options)
        np.testing.assert_allclose(found.probs[lane], single.probs, atol=2e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": 0.5}, r"\[0, 0.5\)"),
        ({"b": -0.1}, r"\[0, 0.5\)"),
        ({"b": [0.1, 0.2]}, "vmap or sweep"),
        ({"strength": 0}, "positive"),
        ({"criterion": "mean"}, "criterion must be"),
        ({"constraint": "soft"}, "constraint must be"),
        ({"y": [0, 1]}, "Lengths differ"),
        ({"y": [-1] * 20}, "no labels"),
        ({"y": np.zeros((20, 2))}, "no labels"),
        ({"y": random_evidence(0, "priors")}, "likelihood"),
        ({"y": random_evidence(0, "sets").T}, "transposed"),
    ],
)
def test_bad_arguments_name_their_cause(change, message):
    with pytest.raises(ValueError, match=message):
        jr.solve(random_cover(0)[0], **{"y": random_evidence(0, "labels"), **change})


def test_projected_gradient_finds_the_same_optimum():
    cover, y = random_cover(1)[0], random_evidence(1, "sets")
    general = jr.minimize_on_simplices(lambda p: jr.average_information(p, cover), y, b=0.1)
    fast = jr.solve(cover, y, b=0.1)
    assert general.converged
    assert general.objective == pytest.approx(float(fast.objective), rel=1e-4)
    np.testing.assert_allclose(general.probs, fast.probs, atol=2e-3)


@pytest.mark.parametrize("n_regions", [40, 100])
def test_projected_gradient_converges_where_rounding_keeps_the_gap_loose(n_regions):
    cover = jr.density_cover(two_bumps, (-1, 1), n_regions)
    y = cover.place_labels([-0.8, 0.8], [0, 1])
    general = jr.minimize_on_simplices(lambda p: jr.average_information(p, cover), y, b=0.05)
    assert general.converged
    np.testing.assert_allclose(general.probs, jr.solve(cover, y, b=0.05).probs, atol=2e-3)


def test_projected_gradient_takes_a_written_out_likelihood():
    cover, y = random_cover(1)[0], random_evidence(1, "priors")

    def equation_7(p):
        loss = -jr.candidate_log_likelihood(jax.numpy.log(p[:9]), y[:9]) / 9
        return loss + 5 * jr.average_information(p, cover)

    general = jr.minimize_on_simplices(equation_7, np.full(20, -1), n_classes=3)
    fast = jr.solve(cover, y, constraint="likelihood", strength=5)
    assert general.objective == pytest.approx(float(fast.objective), rel=1e-4)
