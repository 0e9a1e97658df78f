"""Balls of one radius around every row, or around a reduced set of centres."""

import warnings
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from jinforeg.checks import UnreachedWarning
from jinforeg.covers.assemble import Layout, assemble, check_size
from jinforeg.covers.cover import Cover
from jinforeg.covers.geometry import ball_weight, inside_ball
from jinforeg.covers.neighbours import TREE_CALL_ENTRIES, TREE_MAX_FEATURES
from jinforeg.covers.points import Points, metric_points
from jinforeg.covers.spanning import bulk_radius, connecting_links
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
        radius: By default the smallest that connects all but 2% of the points. Those outliers are
            joined by their shortest links. A given radius that leaves the cover in parts warns.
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
    bridges = None
    if radius is None:
        radius, bridges = bulk_radius(points.features, given)
        radius *= SOFT_MARGIN if soft else 1
    cover = ball_cover(points, radius, given, mass=mass, soft=soft, bridges=bridges)
    inner, component = np.asarray(cover.rows.point), np.asarray(cover.component)
    n_parts = len(np.unique(component[np.asarray(cover.mass) > 0]))
    if n_parts > 1:
        joined = np.empty(points.features.shape[0], np.int32)
        joined[points.of_row] = component[inner]
        needed = connecting_links(points.features, given, joined)[0]
        warnings.warn(
            f"A radius of {radius:g} leaves the cover in {n_parts} parts. The smallest "
            f"connecting radius is {needed:.8g}.",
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
    return connecting_links(points.features, _centre_points(points, centres))[0]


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
    points: Points,
    radius: float,
    given: np.ndarray,
    *,
    mass: Any = None,
    soft: bool = False,
    bridges: np.ndarray | None = None,
) -> Cover:
    """The cover of balls around the points listed in `given`, connected or not.

    Each end of the links in `bridges` also joins the other's ball, as if it lay just within it.
    """
    X, row_mass = points.features, check_mass(mass, len(points.of_row))
    centres, given_region = np.unique(given, return_inverse=True)
    number = float_type().type
    radius = _check_radius(radius)
    # The search casts a little wider; `inside_ball` decides, as it does for traced radii.
    centre, member, squared = _near_pairs(X, centres, radius * (1 + 1e-5))
    inside = inside_ball(squared.astype(number), number(radius))
    if not inside.all():
        centre, member, squared = centre[inside], member[inside], squared[inside]
    # Each centre leads its region, even where rounding hid it from the search.
    pairs = [(centres, centres, np.zeros(len(centres))), (centre, member, squared)]
    if bridges is not None:
        links = np.hstack([bridges, bridges[[1, 0, 2]]])
        wanted = np.isin(links[0], centres) & ~inside_ball(links[2].astype(number), number(radius))
        pairs.append(tuple(links[:, wanted]))
    centre, member = (
        np.concatenate([part[end] for part in pairs], dtype=np.int32, casting="unsafe")
        for end in (0, 1)
    )
    # Transposing a matrix with one entry a row is a stable sort in linear time.
    entries = np.concatenate([part[2] for part in pairs]), centre, np.arange(len(centre) + 1)
    by_centre = scipy.sparse.csr_array(entries, (len(centre), X.shape[0])).tocsc()
    squared, start = by_centre.data, by_centre.indptr[np.concatenate([centres, [X.shape[0]]])]
    nominal = squared.astype(number)
    if bridges is not None:
        nominal[~inside_ball(nominal, number(radius))] = (radius / SOFT_MARGIN**soft) ** 2

    weight = ball_weight(nominal, number(radius), soft).astype(float)
    membership = scipy.sparse.csr_array(
        (weight, member[by_centre.indices], start.astype(np.int32)), (len(centres), X.shape[0])
    )
    edges = {"radius": number(radius), "built_radius": number(radius), "soft": soft}
    return assemble(
        membership,
        row_mass,
        variance=Layout(X, squared, edges, nominal),
        row_point=points.of_row,
        given_region=given_region,
    )


def _check_radius(radius: float) -> float:
    if np.ndim(radius) or not 0 <= radius < np.inf:
        raise ValueError(f"The radius must be one non-negative, finite number, not {radius}.")
    return float(radius)


def _near_pairs(X: Features, centres: np.ndarray, radius: float) -> tuple[np.ndarray, ...]:
    """Each centre with each other point within the radius, and their squared distances."""
    remedy = "Lower the radius, pass fewer centres, or use knn_cover."
    sample = sample_rows(centres, 32)
    if scipy.sparse.issparse(X) or X.shape[1] > TREE_MAX_FEATURES or len(centres) < X.shape[0]:
        search, features = _ball_search(X, radius)
        balls = search.radius_neighbors(features[sample], return_distance=False)
        check_size(np.mean([len(ball) for ball in balls]) * len(centres), remedy)
        step = max(TREE_CALL_ENTRIES // X.size, 256)
        balls = [
            ball
            for some in np.split(centres, range(step, len(centres), step))
            for ball in search.radius_neighbors(features[some], return_distance=False)
        ]
        centre, member = np.repeat(centres, [len(ball) for ball in balls]), np.concatenate(balls)
        centre, member = centre[member != centre], member[member != centre]
        return centre, member, squared_distances(X, centre, X, member)

    from scipy.spatial import KDTree  # Slow to import, and most covers do without.

    tree = KDTree(X, balanced_tree=False)
    check_size(tree.query_ball_point(X[sample], radius, return_length=True).mean() * len(X), remedy)
    one, other = tree.query_pairs(radius, output_type="ndarray").T.astype(np.int32, order="C")
    squared = squared_distances(X, one, X, other)
    return np.append(one, other), np.append(other, one), np.append(squared, squared)


def _ball_search(X: Features, radius: float) -> tuple[Any, Features]:
    from sklearn.neighbors import NearestNeighbors  # Slow to import, and most covers do without.

    X = X if scipy.sparse.issparse(X) else X - middle(X).astype(float)
    return NearestNeighbors(radius=radius).fit(X), X


def _centre_points(points: Points, centres: Any) -> np.ndarray:
    if centres is None:
        return points.of_row
    centres = np.asarray(centres)
    if centres.ndim != 1 or centres.dtype.kind not in "iub" or not points.of_row[centres].size:
        raise ValueError("centres must pick at least one row of X, by indices or by a mask.")
    return points.of_row[centres]
