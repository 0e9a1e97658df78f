"""One region around each row, holding its nearest neighbours."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from jinforeg import devices
from jinforeg.checks import check_choice, check_count, check_length, forbid_gradient, is_traced
from jinforeg.covers.assemble import Layout, assemble, check_size
from jinforeg.covers.clumps import clump_leaders
from jinforeg.covers.cover import HARD_EDGES, Cover
from jinforeg.covers.device_cover import device_cover
from jinforeg.covers.geometry import neighbour_weight
from jinforeg.covers.neighbours import Neighbours, NeighbourSearch
from jinforeg.covers.points import Points, host_features, merged_points, metric_points
from jinforeg.features.checking import check_mass
from jinforeg.features.rows import listed_matrix, middle, squared_norms, squared_scale, unit_rows
from jinforeg.numerics import dense, float_type
from jinforeg.types import MatrixLike, Metric

# Rows this many times the data's scale from its middle would lose their neighbours in float32.
FARTHEST_NARROWED = 1e3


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
    other's regions and be cut off. On an accelerator the cover is built there. `X` and `mass` may
    be traced; input that would be an error then makes every result NaN.

    Args:
        X: Features `(n, d)`, dense or SciPy sparse.
        k: The neighbours in each region.
        mass: The non-negative mass of each row `(n,)`, in any unit. By default all are equal.
        soft: Weigh members by `exp(-3 d^2 / d_k^2)`, which gives the features gradients.
        metric: `"euclidean"` or `"cosine"`.
        exact: On a CPU, search large inputs exactly, instead of at 99% recall or better.

    Returns:
        A cover with `n` rows and `n` regions.

    >>> knn_cover([[0.0], [1.0], [3.0]], k=1)
    Cover(rows=3, regions=3)
    """
    check_count("k", k)
    check_choice("metric", metric, Metric)
    if is_traced(X):
        Z = X if soft else forbid_gradient(X, HARD_EDGES.format("features"))
        return _on_device(jnp.asarray(Z), mass, k, soft, metric)[0]
    if is_traced(mass):
        return knn_cover(X, k, soft=soft, metric=metric, exact=exact).with_mass(jnp.asarray(mass))
    if not devices.on_cpu() and not scipy.sparse.issparse(X):
        cover, usable = _on_device(X, mass, k, soft, metric)
        # The host names what is wrong with the input, or takes it in float64.
        if cover is not None and (is_traced(usable) or jax.device_get(usable)):
            return cover
    return _on_host(X, mass, k, soft, metric, exact)


def _on_device(X: Any, mass: Any, k: int, soft: bool, metric: Metric) -> tuple[Any, Any]:
    """The cover and whether the input was usable, after at most one upload of each argument."""
    ready = isinstance(X, jax.Array) or (type(X) is np.ndarray and X.dtype == np.float32)
    if not ready:
        X = dense(host_features(X))
        X, metric = unit_rows(X) if metric == "cosine" else X, "euclidean"
        X = X - middle(X)
        far = squared_norms(X).max() > FARTHEST_NARROWED**2 * squared_scale(X)
        if far and X.dtype != float_type():
            return None, False
        with np.errstate(over="ignore"):
            X = X.astype(float_type(), copy=False)
    if X.ndim not in (1, 2) or not X.size:
        raise ValueError(f"X must be a non-empty matrix, not shape {X.shape}.")
    if isinstance(mass, jax.Array):
        check_length("mass", mass.shape, len(X))
    elif mass is not None:
        mass = check_mass(mass, len(X)).astype(float_type())
    check_size(len(X) * min(k + 1, len(X)), "Lower k.")
    X, mass = jax.device_put((X, mass))
    return device_cover(X, mass, k, soft, metric == "cosine")


def _on_host(X: Any, mass: Any, k: int, soft: bool, metric: Metric, exact: bool) -> Cover:
    points = metric_points(X, metric)
    row_mass = check_mass(mass, len(points.of_row))
    check_size(points.features.shape[0] * min(k + 1, points.features.shape[0]), "Lower k.")

    def search(points: Points) -> Neighbours:
        others = min(k, points.features.shape[0] - 1)
        return NeighbourSearch(points.features, exact=exact).among_points(others)

    neighbours = search(points)
    leader = clump_leaders(points.features, *neighbours)
    if (leader != np.arange(len(leader))).any():
        del neighbours
        points = merged_points(points, leader)
        neighbours = search(points)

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
