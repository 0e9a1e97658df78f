import itertools

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_digits, make_blobs, make_moons
from sklearn.metrics import adjusted_rand_score

import jinforeg as jr
from experiments.common import clusters
from tests.problems import few_labels

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(300, 16))


def n_points(X, k=10):
    return len(np.unique(jr.knn_cover(X, k).rows.point))


@pytest.mark.parametrize("copies", [2, 5, 14, 60, RNG.geometric(0.1, 300)])
def test_noisy_copies_of_a_row_are_one_point(copies):
    source = np.arange(300).repeat(copies)
    X = ROWS[source] + 0.1 * np.random.default_rng(1).normal(size=(len(source), 16))
    point = np.asarray(jr.knn_cover(X).rows.point)
    assert len(set(zip(point, source, strict=True))) == len(set(point))  # No two rows are joined.
    assert adjusted_rand_score(source, point) > 0.9


def test_copies_are_found_in_sparse_rows_and_beside_an_outlier():
    source = np.arange(100).repeat(14)
    X = ROWS[source] + 0.1 * np.random.default_rng(1).normal(size=(len(source), 16))
    assert n_points(scipy.sparse.hstack([X, scipy.sparse.csr_array((len(X), 100_000))])) == 100
    assert n_points(np.vstack([X, np.full(16, 1e6)])) == 101


def test_copies_are_classified_as_well_as_their_rows():
    X, truth = clusters(300, n_classes=4)
    y, rng = few_labels(truth, 5), np.random.default_rng(0)
    copies = np.tile(X, (14, 1)) + 0.02 * rng.normal(size=(14 * 300, 20))
    plain = jr.classify(jr.knn_cover(X), y).probs.argmax(axis=1)
    copied = jr.classify(jr.knn_cover(copies), np.pad(y, (0, 13 * 300), constant_values=-1))
    right = copied.probs.argmax(axis=1) == np.tile(truth, 14)
    assert right.mean() > (plain == truth).mean() - 0.02


@pytest.mark.parametrize(
    "X",
    [
        make_blobs(300, 8, centers=20, cluster_std=0.2, random_state=0)[0],
        make_blobs(60, 8, centers=3, cluster_std=1e-3, random_state=0)[0],
        np.vstack([ROWS, 0.05 * RNG.normal(size=(60, 16)) + ROWS[:4].repeat(15, axis=0)]),
        np.vstack([ROWS[:270], ROWS[270:] + 1e5 * np.eye(16)[0]]),
        load_digits().data,
        make_moons(2000, noise=0.05, random_state=0)[0],
        np.geomspace(1e-6, 1, 120),
        np.arange(500.0),
        np.array(list(itertools.product([0, 1], repeat=9))),
        *(RNG.normal(size=(n, d)) for n in (30, 1000) for d in (1, 2)),
    ],
)
@pytest.mark.parametrize("k", [2, 10])
def test_a_few_clusters_lattices_and_scattered_rows_stay_as_they_are(X, k):
    assert n_points(X, k) == len(X)
