import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial.distance import cdist

import jinforeg as jr
from experiments.reference import ReferenceCover
from jinforeg.covers.points import metric_points
from tests.problems import knn_membership, moons

X = moons(60)[0]
P = np.random.default_rng(0).dirichlet(np.ones(3), 60)


def assert_is(cover, reference, p=P):
    information = reference.information(p)
    np.testing.assert_allclose(jr.region_information(p, cover), information, rtol=1e-4, atol=1e-7)
    average = reference.coefficient("average") @ information
    np.testing.assert_allclose(jr.average_information(p, cover), average, rtol=1e-4)
    maximum = (reference.coefficient("minimax") * information).max()
    np.testing.assert_allclose(jr.max_information(p, cover), maximum, rtol=1e-4)


def n_components(cover):
    return len(np.unique(np.asarray(cover.component)[np.asarray(cover.rows.point)]))


def test_knn_cover_follows_its_definition_built_or_shrunk():
    reference = ReferenceCover.around(X, knn_membership(X, 4))
    assert_is(jr.knn_cover(X, 4), reference)
    assert_is(jr.knn_cover(X, 40).with_k(4), reference)


def test_soft_neighbour_edges():
    squared = cdist(X, X, "sqeuclidean")
    weights = knn_membership(X, 4) * np.exp(-3 * squared / np.sort(squared, axis=1)[:, [4]])
    reference = ReferenceCover.around(X, weights)
    assert_is(jr.knn_cover(X, 4, soft=True), reference)
    assert_is(jr.knn_cover(3 * X, 4, soft=True).with_features(X), reference)


@pytest.mark.parametrize("soft", [False, True])
def test_radius_cover_follows_its_definition_built_or_shrunk(soft):
    distances = cdist(X, X)
    for radius in (0.15, 0.6):  # The first leaves lone points and islands.
        weights = (distances <= radius) * ((1 - (distances / radius) ** 2) ** 2 if soft else 1)
        shrunk = jr.radius_cover(X, 0.8, soft=soft).with_radius(radius)
        assert_is(shrunk, ReferenceCover.around(X, weights))
        assert n_components(shrunk) == connected_components(weights > 0)[0]
    assert_is(jr.radius_cover(X, 0.6, soft=soft), ReferenceCover.around(X, weights))


def test_masses_given_at_the_build_or_later():
    mass = np.random.default_rng(0).uniform(0.1, 1, 60)
    membership = knn_membership(X, 4)
    variance = [np.cov(X[m].T, aweights=mass[m], bias=True).trace() for m in membership]
    matrix = scipy.sparse.csr_array(membership * 1.0)
    reference = ReferenceCover(matrix, mass / mass.sum(), np.array(variance))
    assert_is(jr.knn_cover(X, 4, mass=mass), reference)
    assert_is(jr.knn_cover(X, 4).with_mass(mass), reference)
    assert_is(jax.jit(lambda mass: jr.knn_cover(X, 4, mass=mass))(mass), reference)


def test_graph_cover_dense_sparse_or_directed():
    directed = knn_membership(X, 3) * np.random.default_rng(0).uniform(0.5, 2, (60, 60))
    np.fill_diagonal(directed, 0)
    both = np.maximum(directed, directed.T)
    membership = scipy.sparse.csr_array(both + np.diag(both.max(axis=1)))
    reference = ReferenceCover(membership, np.full(60, 1 / 60), np.ones(60))
    for adjacency in (both, scipy.sparse.coo_matrix(both), directed + 9 * np.eye(60)):
        assert_is(jr.graph_cover(adjacency), reference)


@given(st.integers(0, 1000), st.sampled_from([1, 2, 9]))
def test_the_connecting_radius_is_the_spanning_tree_s_longest_link(seed, n_features):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(120, n_features)) + 15 * rng.normal(size=(6, n_features)).repeat(
        20, 0
    )
    distances = cdist(points, points)
    assert jr.connecting_radius(points) == pytest.approx(minimum_spanning_tree(distances).max())
    centres = rng.choice(120, 15, replace=False)
    others = np.setdiff1d(np.arange(120), centres)
    distances[np.ix_(others, others)] = 0
    expected = minimum_spanning_tree(distances).max()
    assert jr.connecting_radius(points, centres=centres) == pytest.approx(expected)


def test_the_default_radius_connects_and_a_smaller_one_names_it():
    assert n_components(jr.radius_cover(X)) == 1
    with pytest.warns(jr.UnreachedWarning, match=f"radius is {jr.connecting_radius(X):.8g}"):
        jr.radius_cover(X, 0.999 * jr.connecting_radius(X))


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("centres", [None, np.arange(0, 153, 2)])
def test_outliers_do_not_set_the_default_radius_but_are_joined(soft, centres):
    bulk = moons(150)[0]
    points = np.vstack([bulk, [[9, 9], [9.1, 9], [-20, 0]]])
    cover = jr.radius_cover(points, soft=soft, centres=centres)
    radius = jr.connecting_radius(bulk, centres=None if centres is None else centres[:75])
    assert float(cover.geometry.radius) == pytest.approx(radius * (1.5 if soft else 1))
    assert n_components(cover) == 1


def test_a_joined_outlier_is_in_its_nearest_point_s_ball_built_or_reshaped():
    points = np.vstack([X[:59], [[9, 9]]])
    distances = cdist(points, points)
    membership = distances <= minimum_spanning_tree(distances[:59, :59]).max()
    nearest = distances[59, :59].argmin()
    membership[59, nearest] = membership[nearest, 59] = True
    cover = jr.radius_cover(points)
    assert_is(cover, ReferenceCover.around(points, membership))
    assert_is(cover.with_radius(cover.geometry.radius), ReferenceCover.around(points, membership))


def test_reduced_centres():
    centres = jr.spaced_centres(X, 0.3)
    distances = cdist(X[centres], X)
    assert distances.min(axis=0).max() <= 0.3 < np.sort(distances[:, centres], axis=1)[:, 1].min()
    assert_is(jr.radius_cover(X, 0.7, centres=centres), ReferenceCover.around(X, distances <= 0.7))


@given(st.integers(0, 1000), st.sampled_from([1e-6, 1.0, 1e6]), st.sampled_from([0.0, 1e6]))
def test_order_scale_and_shift_change_nothing_even_with_ties(seed, scale, shift):
    rng = np.random.default_rng(seed)
    lattice = rng.integers(0, 9, (60, 2)).astype(float)
    order = rng.permutation(60)
    expected = np.asarray(jr.region_information(P, jr.knn_cover(lattice, 4)))[order]
    moved = jr.knn_cover((lattice[order] + shift) * (1 if shift else scale), 4)
    np.testing.assert_allclose(jr.region_information(P[order], moved), expected, atol=1e-6)


def test_duplicates_are_one_point_with_their_summed_mass():
    rows = np.concatenate([np.arange(60), np.zeros(20, int)])
    weighted = jr.knn_cover(X, 4, mass=np.bincount(rows))
    repeated = jr.knn_cover(X[rows], 4)
    expected = np.asarray(jr.region_information(P, weighted))[rows]
    np.testing.assert_allclose(jr.region_information(P[rows], repeated), expected, rtol=1e-5)
    assert jr.average_information(P[rows], repeated) == pytest.approx(
        float(jr.average_information(P, weighted)), rel=1e-5
    )


@pytest.mark.parametrize("copied", [[0] * 30, list(range(60)) * 14])
def test_near_duplicates_stay_connected(copied):
    jitter = 1e-8 * np.random.default_rng(0).normal(size=(len(copied), 2))
    cover = jr.knn_cover(np.vstack([X, X[copied] + jitter]))
    assert n_components(cover) == 1
    np.testing.assert_array_equal(cover.rows.point[60:], cover.rows.point[np.array(copied)])


@pytest.mark.parametrize(
    "form", [pd.DataFrame, np.ndarray.tolist, np.float16, np.int64, scipy.sparse.csc_matrix]
)
def test_every_form_of_features_gives_the_same_cover(form):
    whole = np.round(100 * X)
    expected = jr.average_information(P, jr.knn_cover(whole, 4))
    assert jr.average_information(P, jr.knn_cover(form(whole), 4)) == expected


def test_wide_sparse_features_stay_sparse_and_cosine_ignores_length():
    rng = np.random.default_rng(0)
    narrow = rng.random((60, 12)) * (rng.random((60, 12)) < 0.7)
    wide = scipy.sparse.hstack([narrow, scipy.sparse.csr_array((60, 2_000_000))])
    assert_is(jr.knn_cover(wide, 4), ReferenceCover.around(narrow, knn_membership(narrow, 4)))
    unit = narrow / np.linalg.norm(narrow, axis=1, keepdims=True)
    cosine = jr.knn_cover(wide, 4, metric="cosine")
    assert_is(cosine, ReferenceCover.around(unit, knn_membership(unit, 4)))


@pytest.mark.parametrize("scale", [1e-17, 1e-200, 1e200])
@pytest.mark.parametrize("n_empty", [0, 100_000])
def test_cosine_ignores_any_scale(scale, n_empty):
    rows = np.random.default_rng(0).normal(size=(60, 5))
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    scaled = scipy.sparse.hstack([rows * scale, scipy.sparse.csr_array((60, n_empty))])
    cover = jr.knn_cover(scaled, 4, metric="cosine")
    assert_is(cover, ReferenceCover.around(unit, knn_membership(unit, 4)))


@pytest.mark.parametrize("soft", [False, True])
def test_covers_of_wide_sparse_features_reshape_as_dense_ones_do(soft):
    rng = np.random.default_rng(0)
    narrow, mass = rng.random((60, 12)) * (rng.random((60, 12)) < 0.7), rng.uniform(0.1, 1, 60)
    wide = scipy.sparse.hstack([narrow, scipy.sparse.csr_array((60, 2_000_000))])
    shrunk = jr.knn_cover(wide, 40, soft=soft).with_mass(mass).with_k(4)
    expected = jr.average_information(P, jr.knn_cover(narrow, 4, soft=soft, mass=mass))
    np.testing.assert_allclose(jr.average_information(P, shrunk), expected, rtol=1e-4)
    shrunk = jr.radius_cover(wide, 2.0, soft=soft).with_radius(1.5)
    expected = jr.average_information(P, jr.radius_cover(narrow, 1.5, soft=soft))
    np.testing.assert_allclose(jr.average_information(P, shrunk), expected, rtol=1e-4)


def test_a_sweep_over_k_takes_wide_sparse_features():
    wide, y = scipy.sparse.hstack([X, scipy.sparse.csr_array((60, 100_000))]), moons(60)[1]
    result = jr.sweep(wide, y, k=[6, 10])
    found, pairs = result.objective[0], zip([6, 10], result.probs[0], strict=True)
    expected = [jr.average_information(p, jr.knn_cover(X, k)) for k, p in pairs]
    assert result.converged.all()
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_large_float32_features_give_float64_s_cover(monkeypatch):
    narrow = np.float32(np.vstack([X[:50], X[:10]]))
    expected = jr.region_information(P, jr.knn_cover(narrow, 4))
    monkeypatch.setattr("jinforeg.covers.points.LARGE_ENTRIES", 0)
    assert metric_points(narrow).features.dtype == np.float32
    for scale in (1, 2.0**-40):  # Squares of near pairs would soon underflow at the second.
        found = jr.region_information(P, jr.knn_cover(narrow * np.float32(scale), 4))
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="NaN"):
        jr.knn_cover(narrow * np.float32(np.nan))


def test_a_radius_above_the_built_one_raises_or_fails_its_lane():
    cover = jr.radius_cover(X, 0.8)
    with pytest.raises(ValueError, match="built with"):
        cover.with_radius(0.9)
    values = jax.vmap(lambda r: jr.average_information(P, cover.with_radius(r)))(np.r_[0.7, 0.9])
    assert np.isnan(values).tolist() == [False, True]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jr.knn_cover([[0.0], [np.nan], [np.inf]]), r"NaN or infinity in 2 rows \(1, 2\)"),
        (lambda: jr.knn_cover(scipy.sparse.csr_array([[0.0], [np.inf]])), r"1 row \(1\)"),
        (lambda: jr.knn_cover(X, 0), "positive integer"),
        (lambda: jr.knn_cover(X, mass=[1, 2]), "Lengths differ"),
        (lambda: jr.knn_cover(X * 1e30), "Rescale"),
        (lambda: jr.knn_cover(X * 1e-200), "Rescale"),
        (lambda: jr.knn_cover(np.vstack([X, [1e200, 0]])), "Rescale"),
        (lambda: jr.radius_cover(X, -1), "non-negative"),
        (lambda: jr.radius_cover(moons(20_000)[0], 10), "400,000,000 memberships.*Lower the"),
        (lambda: jr.graph_cover([[0, -1], [1, 0]]), "negative"),
        (lambda: jr.graph_cover(np.ones((2, 3))), "square"),
        (lambda: jr.region_cover([[1, 1]], variance=[0]), "variance"),
        (lambda: jr.knn_cover(X).with_radius(1), "radius_cover"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build()
