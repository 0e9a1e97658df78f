"""One region around each row, holding its nearest neighbours."""

import numbers
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from jinforeg.covers.assemble import Placement, assemble, check_size, float_type
from jinforeg.covers.cover import Cover
from jinforeg.covers.features import (
    Points,
    check_mass,
    metric_points,
    squared_distances,
    squared_scale,
)
from jinforeg.covers.geometry import neighbour_weight
from jinforeg.covers.neighbours import Neighbours, NeighbourSearch


def knn_cover(
    X: Any,
    k: int = 10,
    *,
    mass: Any = None,
    soft: bool = False,
    metric: str = "euclidean",
    exact: bool = False,
) -> Cover:
    """One region per row: the row and its `k` nearest other rows (section 3.3).

    Equal rows are one point, and so is a clump of more than `k` nearly equal rows, which would
    otherwise fill its own regions and be cut off. `mass` weighs the rows. `soft` weighs members
    by `exp(-3 d^2 / d_k^2)`. `metric` is `"euclidean"` or `"cosine"`. Large inputs are searched
    at 99% recall or better, unless `exact` is set.

    >>> knn_cover([[0.0], [1.0], [3.0]], k=1)
    Cover(rows=3, regions=3)
    """
    if not isinstance(k, numbers.Integral) or k < 1:
        raise ValueError(f"k must be a positive integer, not {k!r}.")
    points = metric_points(X, metric)
    row_mass = check_mass(mass, len(points.of_row))
    check_size(points.features.shape[0] * min(k + 1, points.features.shape[0]), "Lower k.")

    def search(points: Points) -> Neighbours:
        others = min(k, points.features.shape[0] - 1)
        return NeighbourSearch(points.features, exact=exact).among_points(others)

    neighbours = search(points)
    merged = _merge_clumps(points, neighbours)
    if merged is not points:
        points, neighbours = merged, search(merged)

    indices, squared = neighbours
    weight = neighbour_weight(squared, squared[:, -1:]) if soft else np.ones(squared.shape)
    number = float_type().type
    edges = {"k": number(indices.shape[1] - 1), "built_k": number(k), "soft": soft}
    return assemble(
        _matrix(indices, weight),
        row_mass,
        variance=Placement(points.features, squared.ravel(), edges),
        row_point=points.of_row,
        given_region=points.of_row,
    )


def _matrix(indices: np.ndarray, values: np.ndarray) -> scipy.sparse.csr_array:
    n_points, width = indices.shape
    start = np.arange(0, indices.size + 1, width, dtype=np.int32)
    return scipy.sparse.csr_array((values.ravel(), indices.ravel(), start), (n_points, n_points))


def _merge_clumps(points: Points, neighbours: Neighbours) -> Points:
    """Make one point of each group of whole regions that is far smaller than the usual spacing."""
    indices, squared = neighbours
    n_points, k = len(indices), indices.shape[1] - 1
    if k == 0:
        return points
    # Even on a line, k rows fall this close by chance less than once in 100,000 regions.
    closeness = min(1e-2, 1e-5 ** (1 / k))
    # Where clumps are the rule, the spacing that the rows would have on a line stands in.
    line_spacing = squared_scale(points.features) * (k / n_points / 10) ** 2
    tolerance = closeness**2 * max(np.quantile(squared[:, -1], 0.75), line_spacing)
    tiny = squared[:, -1] < tolerance
    if not tiny.any():
        return points

    links = _matrix(indices.copy(), np.repeat(tiny, k + 1))
    links.eliminate_zeros()
    group = connected_components(links, directed=False)[1]
    own = np.arange(n_points)
    leader = np.unique(group, return_index=True)[1][group]
    # A dense area can chain tiny regions together without being a clump.
    wide = squared_distances(points.features, own, points.features, leader) > 16 * tolerance
    leader = np.where(np.isin(group, group[wide]), own, leader)
    kept, place = np.unique(leader, return_inverse=True)
    return points if len(kept) == n_points else Points(points.features[kept], place[points.of_row])
