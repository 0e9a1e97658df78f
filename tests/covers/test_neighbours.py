import pickle

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

from jinforeg.covers import neighbours
from jinforeg.covers.neighbours import NeighbourSearch


def true_neighbours(queries, points, k):
    return np.argsort(cdist(queries, points), axis=1, kind="stable")[:, :k]


@pytest.mark.parametrize("n_features", [2, 30])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_small_searches_are_exact(n_features, form):
    rng = np.random.default_rng(0)
    X, queries = rng.normal(size=(300, n_features)), rng.normal(size=(7, n_features))
    search = NeighbourSearch(form(X))
    np.testing.assert_array_equal(search.among_points(5).indices, true_neighbours(X, X, 6))
    found = search.query(queries, 4)
    np.testing.assert_array_equal(found.indices, true_neighbours(queries, X, 4))
    expected = np.sort(cdist(queries, X, "sqeuclidean"), axis=1)[:, :4]
    np.testing.assert_allclose(found.squared_distances, expected)


def test_clusters_too_far_apart_for_float32_are_still_exact():
    X = np.random.default_rng(0).normal(size=(200, 12))
    X[:80] += 1e5
    found = NeighbourSearch(X).among_points(5)
    np.testing.assert_array_equal(found.indices, true_neighbours(X, X, 6))


def test_the_device_search_is_exact(monkeypatch):
    monkeypatch.setattr(neighbours, "EXACT_MAX_PAIRS", 0)
    X = np.random.default_rng(0).normal(size=(1500, 12))
    found = NeighbourSearch(X, exact=True).among_points(10)
    np.testing.assert_array_equal(found.indices, true_neighbours(X, X, 11))


def test_the_index_has_99_percent_recall_repeats_and_pickles(monkeypatch):
    monkeypatch.setattr(neighbours, "EXACT_MAX_PAIRS", 0)
    monkeypatch.setattr(neighbours, "on_cpu", lambda: True)  # Only a CPU uses it.
    rng = np.random.default_rng(0)
    X = np.tanh(rng.normal(size=(4000, 6)) @ rng.normal(size=(6, 24)))
    search = NeighbourSearch(X)
    found, true = search.among_points(10).indices, true_neighbours(X, X, 11)
    assert 0.99 <= (found[:, 1:, None] == true[:, None, 1:]).any(axis=2).mean() < 1
    np.testing.assert_array_equal(NeighbourSearch(X).among_points(10).indices, found)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).among_points(10)[0], found)
