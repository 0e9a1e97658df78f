"""One region around each row, holding its nearest neighbours."""

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import connected_components

from jinforeg.checks import check_count
from jinforeg.covers.assemble import Layout, assemble, check_size
from jinforeg.covers.clumps import (
    NEAREST,
    WIDEST_CLUMP,
    distance_profile,
    probe_points,
    squared_noise,
)
from jinforeg.covers.cover import Cover
from jinforeg.covers.geometry import neighbour_weight
from jinforeg.covers.neighbours import Neighbours, NeighbourSearch
from jinforeg.covers.points import Points, metric_points
from jinforeg.features.checking import check_mass
from jinforeg.features.rows import listed_matrix, squared_distances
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

    Equal rows are one point, and so are noisy copies of a row, which would otherwise fill each
    other's regions and be cut off.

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
    """Make one point, at their mean, of each clump of noisy copies."""
    X, (indices, squared) = points.features, neighbours
    n_points, k = len(indices), indices.shape[1] - 1
    if n_points <= NEAREST:
        return points
    profile = distance_profile(X, probe_points(squared[:, -1], n_points))
    noise = squared_noise(profile, n_points, k)
    if not noise:
        return points

    links = listed_matrix(indices.copy(), squared <= noise, n_points)
    links.eliminate_zeros()
    group = connected_components(links, directed=False)[1]
    own = np.arange(n_points)
    leader = np.unique(group, return_index=True)[1][group]
    wide = squared_distances(X, own, X, leader) > WIDEST_CLUMP**2 * noise
    kept, place = np.unique(np.where(np.isin(group, group[wide]), own, leader), return_inverse=True)
    if len(kept) == n_points:
        return points
    rows = np.bincount(points.of_row)
    shares = scipy.sparse.csr_array((rows / np.bincount(place, rows)[place], (place, own)))
    return Points((shares @ X).astype(X.dtype), place[points.of_row])
