"""One region around each row, holding its nearest neighbours."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import connected_components

from jinforeg.checks import check_count
from jinforeg.covers.assemble import Layout, assemble, check_size
from jinforeg.covers.cover import Cover
from jinforeg.covers.geometry import neighbour_weight
from jinforeg.covers.neighbours import Neighbours, NeighbourSearch
from jinforeg.covers.points import Points, metric_points
from jinforeg.features.checking import check_mass
from jinforeg.features.rows import listed_matrix, squared_distances, squared_scale
from jinforeg.numerics import float_type
from jinforeg.types import MatrixLike, Metric


def knn_cover(
    X: MatrixLike,
    k: int = 10,
    *,
    mass: ArrayLike | None = None,
    soft: bool = False,
    metric: Metric = "euclidean",
    exact: bool = False,
) -> Cover:
    """One region per row: the row and its `k` nearest other rows (section 3.3).

    Equal rows are one point, and so is a clump of more than `k` nearly equal rows, which would
    otherwise fill its own regions and be cut off.

    Args:
        X: Features `(n, d)`, dense or SciPy sparse.
        k: The neighbours in each region.
        mass: The non-negative mass of each row `(n,)`, in any unit. By default all are equal.
        soft: Weigh members by `exp(-3 d^2 / d_k^2)`, which gives the features gradients.
        metric: `"euclidean"` or `"cosine"`.
        exact: Search large inputs exactly, instead of at 99% recall or better.

    Returns:
        A cover with `n` rows and `n` regions.

    >>> knn_cover([[0.0], [1.0], [3.0]], k=1)
    Cover(rows=3, regions=3)
    """
    check_count("k", k)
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
        listed_matrix(indices, weight, len(indices)),
        row_mass,
        variance=Layout(points.features, squared.ravel(), edges),
        row_point=points.of_row,
        given_region=points.of_row,
    )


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

    links = listed_matrix(indices.copy(), np.repeat(tiny, k + 1), n_points)
    links.eliminate_zeros()
    group = connected_components(links, directed=False)[1]
    own = np.arange(n_points)
    leader = np.unique(group, return_index=True)[1][group]
    # A dense area can chain tiny regions together without being a clump.
    wide = squared_distances(points.features, own, points.features, leader) > 16 * tolerance
    leader = np.where(np.isin(group, group[wide]), own, leader)
    kept, place = np.unique(leader, return_inverse=True)
    return points if len(kept) == n_points else Points(points.features[kept], place[points.of_row])
