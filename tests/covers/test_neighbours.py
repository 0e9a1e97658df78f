import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

from jinforeg.covers import neighbours, scanning, tuning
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


def test_rare_and_common_sparse_columns_both_count():
    rng = np.random.default_rng(0)
    X = rng.random((300, 400)) * (rng.random((300, 400)) < 4 / np.arange(1, 401))
    found = NeighbourSearch(scipy.sparse.csr_array(X)).among_points(5)
    np.testing.assert_array_equal(found.indices, true_neighbours(X, X, 6))


@pytest.mark.parametrize("offset", [1e5, 1e9])
def test_clusters_too_far_apart_for_products_are_still_exact(offset):
    X = np.random.default_rng(0).normal(size=(240, 12))
    X[:80] += offset
    found = NeighbourSearch(X, exact=True).among_points(5)
    np.testing.assert_array_equal(found.indices, true_neighbours(X, X, 6))


def test_ties_go_to_the_lower_index():
    X = np.unique(np.random.default_rng(0).integers(2, size=(1500, 12)), axis=0).astype(float)
    np.testing.assert_array_equal(NeighbourSearch(X).among_points(5)[0], true_neighbours(X, X, 6))


@pytest.fixture
def indexed(monkeypatch):
    monkeypatch.setattr(neighbours, "EXACT_MAX_POINTS", 1000)


@pytest.mark.parametrize("shape", [(50, 2), (50, 12), (1200, 12)])
@pytest.mark.parametrize("form", [np.asarray, np.float32, scipy.sparse.csr_array])
def test_a_huge_query_is_far_from_valid_points(shape, form, indexed):
    X = np.random.default_rng(0).normal(size=shape)
    queries = X[:4].copy()
    queries[:3, 0] = 1e200, -1.7e308, 1e30
    indices, squared = NeighbourSearch(form(X)).query(queries, 3)
    assert indices.min() >= 0
    assert indices.max() < len(X)
    assert (squared[:3] > 1e59).all()
    assert indices[3, 0] == 3


def sheet(n_rows, n_features):
    rng = np.random.default_rng(0)
    return np.tanh(rng.normal(size=(n_rows, 6)) @ rng.normal(0, 0.5, (6, n_features)))


def recall(found, true):
    return (found[:, :, None] == true[:, None, :]).any(axis=2).mean()


def test_the_index_has_99_percent_recall_and_repeats(indexed, monkeypatch):
    X = sheet(4000, 24)
    found, true = NeighbourSearch(X).among_points(10).indices, true_neighbours(X, X, 11)
    assert 0.99 <= recall(found[:, 1:], true[:, 1:]) < 1
    monkeypatch.setattr(scanning, "MAX_PAIRS", 1000)  # Pruning on the way changes nothing.
    np.testing.assert_array_equal(NeighbourSearch(X).among_points(10).indices, found)


@pytest.mark.parametrize("noise", [0.01, 0.5, 5.0])
def test_queries_have_99_percent_recall_in_any_batch_and_after_pickling(noise, indexed):
    X = sheet(4000, 24)
    queries = X[:600] + noise * np.random.default_rng(1).normal(size=(600, 24))
    search = NeighbourSearch(X)
    found = search.query(queries, 10).indices
    assert recall(found, true_neighbours(queries, X, 10)) >= 0.99
    for other in (NeighbourSearch(X), pickle.loads(pickle.dumps(search))):
        parts = [other.query(part, 10).indices for part in np.split(queries, [1, 2, 50])]
        np.testing.assert_array_equal(np.concatenate(parts), found)


@pytest.mark.parametrize("noise", [0.05, 3.0])
def test_wide_features_are_searched_on_components_only_if_those_serve(noise, indexed, monkeypatch):
    monkeypatch.setattr(tuning, "GATHER_COST", 20)  # As if there were ten times the rows.
    X = np.float32(sheet(3000, 160) + noise * np.random.default_rng(1).normal(size=(3000, 160)))
    plan = tuning.tuned_plan(scanning.with_norms(X), 11, 3, project=True)
    assert (plan.components is not None) == (noise < 1)
    indices, squared = NeighbourSearch(X).among_points(10)
    distances = cdist(X[:500], X, "sqeuclidean")
    assert recall(indices[:500, 1:], np.argsort(distances, axis=1)[:, 1:11]) >= 0.99
    expected = np.take_along_axis(distances, indices[:500], axis=1)
    np.testing.assert_allclose(squared[:500], expected, rtol=1e-5)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_search_loads_no_other_thread_pool_and_works_in_a_forked_child():
    script = """
import os, signal, sys
import numpy as np
from jinforeg.covers import neighbours
neighbours.EXACT_MAX_POINTS = 1000
X = np.random.default_rng(0).normal(size=(3000, 20))
search = neighbours.NeighbourSearch(X)
found = search.query(X, 3).indices
assert "faiss" not in sys.modules
if not os.fork():
    signal.alarm(60)
    os._exit(int((search.query(X, 3).indices != found).any()))
assert os.wait()[1] == 0
"""
    threads = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | threads)
