import warnings

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

import jinforeg as jr
from jinforeg.covers.trimming import nearest_first, trimmed
from jinforeg.sweeps import lanes
from tests.problems import moons, two_devices

X, Y, TRUTH = moons(60, labels=4)
B, RADII = [0.0, 0.05, 0.3], [0.2, 0.6, 0.62]


def test_every_lane_equals_a_single_solve_and_all_compile_once(compilations):
    found = jr.sweep(X, Y, b=B, radius=RADII)
    again = jr.sweep(X, Y, b=[0.1, 0.2, 0.4], radius=[0.3, 0.4, 0.5, 0.62])
    assert compilations.count("jit(solve_groups)") == 1
    assert again.probs.shape == (3, 4, 60, 2)
    assert found.converged.all()
    assert found.reached.all(axis=2)[0].tolist() == [False, True, True]
    with warnings.catch_warnings(action="ignore", category=jr.UnreachedWarning):
        for i, j in np.ndindex(3, 3):
            single = jr.solve(jr.radius_cover(X, RADII[j]), Y, b=B[i])
            np.testing.assert_allclose(found.probs[i, j], single.probs, atol=1e-4)
            np.testing.assert_array_equal(found.reached[i, j], single.reached)
            assert found.objective[i, j] == pytest.approx(
                float(single.objective), rel=1e-4, abs=1e-9
            )


def test_k_and_strength_in_small_chunks_keeping_only_scores(monkeypatch):
    monkeypatch.setitem(lanes.CHUNK_WORK, "cpu", 2 * 9 * 64 * 2)  # Two lanes to a chunk.
    strength = [0.01, 0.1, 1.0]
    options = {"constraint": "likelihood", "score": lambda p: p[10, 1], "keep_probs": False}
    found = jr.sweep(X, Y, k=[7, 8], strength=strength, **options)
    assert found.probs is None
    assert found.scores.shape == found.converged.shape == (1, 2, 3)
    for i, j in np.ndindex(2, 3):
        single = jr.solve(jr.knn_cover(X, 7 + i), Y, constraint="likelihood", strength=strength[j])
        assert found.scores[0, i, j] == pytest.approx(float(single.probs[10, 1]), abs=1e-4)


def test_a_trimmed_cover_skips_slots_and_keeps_its_products():
    cover = jr.radius_cover(X, 1.2)
    small, expected = trimmed(nearest_first(cover).with_radius(0.4)), cover.with_radius(0.4)
    largest_ball = (cdist(X, X) <= 0.4).sum(axis=1).max()
    assert small.members.n_used == small.holders.n_used == largest_ball < len(cover.weight)
    u = np.random.default_rng(0).normal(size=(len(cover.mass), 2)).astype("f")
    np.testing.assert_allclose(small.region_means(u), expected.region_means(u), atol=1e-6)
    np.testing.assert_allclose(small.point_sums(u), expected.point_sums(u), atol=1e-6)


def test_lanes_spread_over_a_mesh():
    spread = jr.sweep(X, Y, b=B, radius=RADII, mesh=two_devices())
    np.testing.assert_allclose(spread.probs, jr.sweep(X, Y, b=B, radius=RADII).probs, atol=1e-5)


def test_inside_a_mesh_that_the_caller_has_set():
    mesh, expected = two_devices(), jr.sweep(X, Y, b=B, radius=RADII).probs
    with jax.set_mesh(mesh):
        for given in (mesh, None):
            found = jr.sweep(X, Y, b=B, radius=RADII, mesh=given)
            np.testing.assert_allclose(found.probs, expected, atol=1e-5)
        cover = jr.radius_cover(X, RADII[-1])
        found = jr.sweep(cover, Y, b=B, radius=RADII, mesh=mesh)
        np.testing.assert_allclose(found.probs, expected, atol=1e-5)


def test_lanes_go_on_over_many_short_calls(monkeypatch):
    expected = jr.sweep(X, Y, b=B, radius=RADII)
    monkeypatch.setattr(lanes, "iterations_per_call", lambda *_: np.int32(3))
    found = jr.sweep(X, Y, b=B, radius=RADII)
    np.testing.assert_array_equal(found.probs, expected.probs)
    np.testing.assert_array_equal(found.n_iter, expected.n_iter)


def test_lanes_and_radii_run_at_once_as_on_an_accelerator(monkeypatch):
    expected = jr.sweep(X, Y, b=B, radius=RADII)
    monkeypatch.setattr(lanes, "on_cpu", lambda mesh: False)
    found = jr.sweep(X, Y, b=B, radius=RADII, mesh=two_devices())
    np.testing.assert_allclose(found.probs, expected.probs, atol=1e-4)


def test_a_failed_lane_warns_and_spoils_no_other():
    doubled, y = np.vstack([X, X[Y == 0][:1]]), np.append(Y, 1)
    with pytest.warns(ConvergenceWarning, match="1 of 2 lanes"):
        found = jr.sweep(doubled, y, b=[0.01, 0.3], radius=0.6, constraint="expected")
    assert found.converged[:, 0].tolist() == [False, True]
    assert np.isfinite(found.probs[1]).all()


def test_leave_one_out_scores_match_a_plain_loop_in_any_row_order():
    selection = jr.cross_validate_sweep(X, Y, b=[0.05, 0.3], radius=[0.01, 0.6], n_folds=8)
    cover, chances = jr.radius_cover(X, 0.6), []
    for row in np.flatnonzero(Y >= 0):
        hidden = np.where(np.arange(60) == row, -1, Y)
        chances.append(float(jr.solve(cover, hidden, b=0.05).probs[row, Y[row]]))
    assert selection.accuracy[0].tolist() == [0.5, np.mean(np.array(chances) > 0.5)]
    assert selection.log_likelihood[0, 1] == pytest.approx(np.log(chances).mean(), abs=1e-4)
    error = np.log(chances).std(ddof=1) / 8**0.5
    assert selection.log_likelihood_error[0, 1] == pytest.approx(error, abs=1e-4)
    assert selection.best == {"b": 0.05, "radius": 0.6}

    order, grid = (
        np.random.default_rng(0).permutation(60),
        {"b": B[1:], "radius": 0.6, "n_folds": 8},
    )
    renamed = np.where(Y < 0, Y, 1 - Y)
    one, other = (
        jr.cross_validate_sweep(*data, **{**grid, "n_folds": 3}).log_likelihood
        for data in ((X, Y), (X[order], renamed[order]))
    )
    np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": [0.1, 0.6], "radius": 1}, "noise b"),
        ({"radius": [-1, 1]}, "non-negative"),
        ({"radius": 1, "k": 3}, "either radius or k"),
        ({"k": [2.5]}, "integers"),
        ({"b": np.zeros(10_000), "radius": np.ones(1000)}, "keep_probs=False"),
    ],
)
def test_bad_grids_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jr.sweep(X, Y, **options)
