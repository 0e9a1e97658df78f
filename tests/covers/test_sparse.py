import numpy as np
import pytest
import scipy.sparse

from jinforeg import graph_cover, region_cover


@pytest.mark.parametrize("columns", [3, 9])
@pytest.mark.parametrize("density", [0.02, 0.6])
def test_both_products_match_scipy_with_hubs_and_empty_rows(density, columns):
    rng = np.random.default_rng(0)
    membership = rng.random((90, 150)) * (rng.random((90, 150)) < density)
    membership[3], membership[:, 7] = 1, 1
    membership[5] = 0
    cover = region_cover(membership)
    W = membership / np.maximum(membership.sum(axis=1, keepdims=True), 1e-30)
    u = rng.normal(size=(len(cover.mass), columns)).astype("f")
    v = rng.normal(size=(len(cover.variance), columns)).astype("f")
    point, region = np.asarray(cover.rows.point), np.asarray(cover.rows.region)
    np.testing.assert_allclose(np.asarray(cover.region_means(u))[region], W @ u[point], atol=1e-5)
    np.testing.assert_allclose(np.asarray(cover.point_sums(v))[point], W.T @ v[region], atol=1e-5)


def test_points_are_ordered_breadth_first_from_the_first_of_each_component():
    ends = [0, 4, 4, 2, 1], [4, 2, 5, 6, 3]
    cover = graph_cover(scipy.sparse.coo_array((np.ones(5), ends), (7, 7)))
    assert np.argsort(cover.rows.point).tolist() == [0, 4, 2, 5, 6, 1, 3]


def test_a_hub_costs_memory_in_proportion_to_its_memberships():
    n = 20_000
    star = scipy.sparse.coo_array((np.ones(n - 1), (np.zeros(n - 1), np.arange(1, n))), (n, n))
    cover = graph_cover(star)
    assert cover.weight.size + cover.holder_weight.size < 6 * 3 * n
