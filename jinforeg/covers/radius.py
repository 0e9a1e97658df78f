"""Balls of one radius around every row, or around a reduced set of centres."""

import warnings
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import NearestNeighbors

from jinforeg.checks import UnreachedWarning
from jinforeg.covers.assemble import Layout, assemble, check_size
from jinforeg.covers.cover import Cover
from jinforeg.covers.geometry import ball_weight, inside_ball
from jinforeg.covers.neighbours import NeighbourSearch
from jinforeg.covers.points import Points, metric_points
from jinforeg.features.checking import check_mass
from jinforeg.features.rows import Features, middle, sample_rows, squared_distances
from jinforeg.numerics import float_type
from jinforeg.types import MatrixLike, Metric

# Soft edges vanish at the radius, so the longest link needs room to keep a weight (0.3).
SOFT_MARGIN = 1.5


def radius_cover(
    X: MatrixLike,
    radius: float | None = None,
    *,
    centres: ArrayLike | None = None,
    mass: ArrayLike | None = None,
    soft: bool = False,
    metric: Metric = "euclidean",
) -> Cover:
    """One region per row: the closed ball around it (section 3.3).

    Args:
        X: Features `(n, d)`, dense or SciPy sparse.
        radius: By default the smallest that connects the cover; a smaller one warns.
        centres: The rows that get a ball, as indices or a mask. By default all do.
        mass: The non-negative mass of each row `(n,)`, in any unit. By default all are equal.
        soft: Weigh members by `(1 - d^2/r^2)^2`, which gives the radius and the features gradients,
            and widens the default radius by half.
        metric: `"euclidean"` or `"cosine"`.

    Returns:
        A cover with `n` rows and one region for each centre.

    >>> float(radius_cover([[0.0], [1.0], [3.0]]).geometry.radius)
    2.0
    """
    points = metric_points(X, metric)
    given = _centre_points(points, centres)
    if radius is None:
        radius = _connecting_radius(points.features, given) * (SOFT_MARGIN if soft else 1)
    cover = ball_cover(points, radius, given, mass=mass, soft=soft)
    weighty = np.asarray(cover.mass) > 0
    n_parts = len(np.unique(np.asarray(cover.component)[weighty]))
    if n_parts > 1:
        warnings.warn(
            f"A radius of {radius:g} leaves the cover in {n_parts} parts. The smallest "
            f"connecting radius is {_connecting_radius(points.features, given):.8g}.",
            UnreachedWarning,
            stacklevel=2,
        )
    return cover


def connecting_radius(
    X: MatrixLike, *, centres: ArrayLike | None = None, metric: Metric = "euclidean"
) -> float:
    """The smallest radius at which `radius_cover` is connected.

    Args:
        X: Features `(n, d)`, dense or SciPy sparse.
        centres: The rows that get a ball, as indices or a mask. By default all do.
        metric: `"euclidean"` or `"cosine"`.

    Returns:
        The radius.

    >>> connecting_radius([[0.0], [1.0], [3.0]])
    2.0
    """
    points = metric_points(X, metric)
    return _connecting_radius(points.features, _centre_points(points, centres))


def spaced_centres(X: MatrixLike, spacing: float, *, metric: Metric = "euclidean") -> np.ndarray:
    """Rows more than `spacing` apart, with every other row within `spacing` of one of them.

    Args:
        X: Features `(n, d)`, dense or SciPy sparse.
        spacing: The least distance between two centres.
        metric: `"euclidean"` or `"cosine"`.

    Returns:
        Row indices, for `centres`.

    >>> spaced_centres([[0.0], [1.0], [3.0]], 1.5).tolist()
    [0, 2]
    """
    points = metric_points(X, metric)
    search, features = _ball_search(points.features, _check_radius(spacing))
    covered = np.zeros(features.shape[0], bool)
    chosen = []
    for point in range(len(covered)):
        if not covered[point]:
            chosen.append(point)
            covered[search.radius_neighbors(features[[point]], return_distance=False)[0]] = True
    return np.unique(points.of_row, return_index=True)[1][chosen]


def ball_cover(
    points: Points, radius: float, given: np.ndarray, *, mass: Any = None, soft: bool = False
) -> Cover:
    """The cover of balls around the points listed in `given`, connected or not."""
    row_mass = check_mass(mass, len(points.of_row))
    centres, given_region = np.unique(given, return_inverse=True)
    number = float_type().type
    radius = _check_radius(radius)
    # The search casts a little wider; `inside_ball` decides, as it does for traced radii.
    search, features = _ball_search(points.features, radius * (1 + 1e-5))
    sample = search.radius_neighbors(features[sample_rows(centres, 32)], return_distance=False)
    remedy = "Lower the radius, pass fewer centres, or use knn_cover."
    check_size(np.mean([len(ball) for ball in sample]) * len(centres), remedy)

    balls = search.radius_neighbors(features[centres], return_distance=False)
    region = np.repeat(np.arange(len(centres)), [len(ball) for ball in balls])
    member = np.concatenate(balls)
    # Each centre leads its region, even where rounding hid it from the search.
    others = member != centres[region]
    region, member = region[others], member[others]
    squared = squared_distances(points.features, centres[region], points.features, member)
    inside = inside_ball(squared.astype(number), number(radius))
    region, member, squared = region[inside], member[inside], squared[inside]
    start = np.searchsorted(region, np.arange(len(centres) + 1))
    member, squared = np.insert(member, start[:-1], centres), np.insert(squared, start[:-1], 0)

    weight = ball_weight(squared.astype(number), number(radius), soft).astype(float)
    membership = scipy.sparse.csr_array(
        (weight, member, start + np.arange(len(start))), (len(centres), features.shape[0])
    )
    edges = {"radius": number(radius), "built_radius": number(radius), "soft": soft}
    return assemble(
        membership,
        row_mass,
        variance=Layout(points.features, squared, edges),
        row_point=points.of_row,
        given_region=given_region,
    )


def _check_radius(radius: float) -> float:
    if np.ndim(radius) or not 0 <= radius < np.inf:
        raise ValueError(f"The radius must be one non-negative, finite number, not {radius}.")
    return float(radius)


def _ball_search(X: Features, radius: float) -> tuple[NearestNeighbors, Features]:
    X = X if scipy.sparse.issparse(X) else X - middle(X)
    return NearestNeighbors(radius=radius).fit(X), X


def _centre_points(points: Points, centres: Any) -> np.ndarray:
    if centres is None:
        return points.of_row
    centres = np.asarray(centres)
    if centres.ndim != 1 or centres.dtype.kind not in "iub" or not points.of_row[centres].size:
        raise ValueError("centres must pick at least one row of X, by indices or by a mask.")
    return points.of_row[centres]


def _connecting_radius(X: Features, centres: np.ndarray) -> float:
    """The longest link of a minimum spanning tree whose links all touch a centre.

    The shortest link out of any group is a lower bound, so groups are joined by those links,
    and by all known links below the bound, until one group is left.
    """
    everyone, centres = np.arange(X.shape[0]), np.unique(centres)

    def links(sources: np.ndarray, targets: np.ndarray, k: int) -> np.ndarray:
        k = min(k, len(targets))
        found = NeighbourSearch(X[targets], exact=True).query(X[sources], k)
        ends = np.repeat(sources, k), targets[found.indices.ravel()]
        return np.stack([*ends, found.squared_distances.ravel()])

    directions = [(everyone, centres)]
    if len(centres) < len(everyone):
        directions.append((centres, everyone))
    known = links(everyone, centres, 12)
    outward = known[2].reshape(len(everyone), -1)
    # Every point needs its nearest centre, and every point of a full cover its nearest other.
    bound = outward[:, 1 if 1 < len(centres) == len(everyone) else 0].max()
    while True:
        ends = known[:2, known[2] <= bound].astype(int)
        graph = scipy.sparse.coo_array((np.ones(ends.shape[1]), ends), (len(everyone),) * 2)
        n_groups, group = connected_components(graph, directed=False)
        if n_groups == 1:
            return float(np.sqrt(bound))
        # Any two groups differ in some bit of their labels, so these splits find every exit.
        exits = np.hstack(
            [
                links(sources[side[sources]], targets[~side[targets]], 1)
                for sources, targets in directions
                for bit in range(int(n_groups - 1).bit_length())
                for side in ((group >> bit) & 1 == 0, (group >> bit) & 1 == 1)
            ]
        )
        shortest = np.full(n_groups, np.inf)
        np.minimum.at(shortest, group[exits[0].astype(int)], exits[2])
        bound = max(bound, shortest.max())
        known = np.hstack([known, exits[:, exits[2] <= bound]])
