"""Covers of a continuous density in one or two dimensions (section 3.2)."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from jinforeg.checks import refuse_rows
from jinforeg.covers.assemble import Layout, assemble, check_size
from jinforeg.covers.cover import Cover
from jinforeg.evidence import as_evidence, has_evidence
from jinforeg.features.rows import squared_distances
from jinforeg.types import MatrixLike

# Gauss-Legendre nodes per axis of each atom, by dimension.
QUADRATURE_NODES = {1: 8, 2: 4}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class DensityCover(Cover):
    """A cover whose rows are the atomic subregions of a grid of boxes, in row-major order.

    Attributes:
        edges: The atoms' boundaries along each axis.
    """

    edges: tuple[jax.Array, ...]

    @property
    def centres(self) -> np.ndarray:
        """The middle of each atom: shape `(atoms,)` in one dimension, else `(atoms, 2)`."""
        axes = [np.asarray(edges, float) for edges in self.edges]
        return _flat(grid_points([(edges[1:] + edges[:-1]) / 2 for edges in axes]))

    def locate(self, x: ArrayLike) -> np.ndarray:
        """The atom that holds each point, so that `probs[cover.locate(x)]` is `P(y|x)`.

        Args:
            x: Points `(m,)` or `(m, 2)` within the bounds.

        Returns:
            Row indices `(m,)`.
        """
        x = as_points(x, len(self.edges)).astype(self.edges[0].dtype)
        axes = [np.asarray(edges) for edges in self.edges]
        inside = [(x[:, i] >= e[0]) & (x[:, i] <= e[-1]) for i, e in enumerate(axes)]
        refuse_rows(~np.all(inside, axis=0), "x lies outside the cover's bounds")
        cells = [np.searchsorted(e[1:-1], x[:, i], side="right") for i, e in enumerate(axes)]
        return np.ravel_multi_index(cells, [len(edges) - 1 for edges in axes])

    def place_labels(self, x: ArrayLike, y: MatrixLike, n_classes: int | None = None) -> np.ndarray:
        """Evidence for `solve`. A point has no mass, so its label stands for its whole atom.

        Args:
            x: Points `(m,)` or `(m, 2)` within the bounds.
            y: Their class indices `(m,)` or evidence `(m, K)`.
            n_classes: `K`, if `y` is a traced label vector or its last class has no label.

        Returns:
            Evidence for each atom `(atoms, K)`.
        """
        atom = self.locate(x)
        given = as_evidence(y, n_classes, n_rows=len(atom))
        labelled = has_evidence(given)
        mass = np.asarray(self.mass)[np.asarray(self.rows.point)]
        refuse_rows(labelled & (mass[atom] == 0), "The density is zero around the label")
        evidence = np.zeros((self.n_rows, given.shape[1]))
        evidence[atom[labelled]] = given[labelled]
        clash = labelled & (evidence[atom] != given).any(axis=1)
        refuse_rows(clash, "Labels contradict another in the same atom", "Use more regions.")
        return evidence


def density_cover(
    pdf: Callable[[np.ndarray], Any], bounds: ArrayLike, n_regions: ArrayLike, overlap: float = 0.5
) -> DensityCover:
    """Equal, overlapping intervals or boxes under a density (section 3.2).

    Atoms where the density is zero carry no information, and join no others.

    Args:
        pdf: Maps `m` points, `(m,)` or `(m, 2)`, to `m` densities, which need not be normalised.
        bounds: `(low, high)`, or one such pair for each of two axes.
        n_regions: The regions along each axis.
        overlap: The part of its side that a region shares with the next, between 0 and 1.

    Returns:
        A cover whose rows are the atomic subregions.

    >>> cover = density_cover(np.ones_like, (0, 1), 3)
    >>> cover.centres.tolist()
    [0.125, 0.375, 0.625, 0.875]
    """
    bounds = np.atleast_2d(np.asarray(bounds, float))
    ordered = (np.diff(bounds) > 0).all() and np.isfinite(bounds).all()
    if bounds.shape not in ((1, 2), (2, 2)) or not ordered:
        raise ValueError("bounds must be a finite (low, high) for each of one or two axes.")
    counts = np.broadcast_to(n_regions, len(bounds))
    if counts.dtype.kind not in "iu" or counts.min() < 1:
        raise ValueError(f"n_regions must be a positive integer for each axis, not {counts}.")
    if not 0 < overlap < 1:
        raise ValueError(f"overlap must lie strictly between 0 and 1, not {overlap}.")
    check_size(math.prod(2 * int(n) / (1 - overlap) for n in counts), "Use fewer regions.")

    axes = [_intervals(ends, n, overlap) for ends, n in zip(bounds, counts, strict=True)]
    edges = [edges for edges, _ in axes]
    membership = scipy.sparse.csr_array(functools.reduce(scipy.sparse.kron, [m for _, m in axes]))
    membership.eliminate_zeros()
    mass, centroids = _integrate(pdf, edges)
    first = np.repeat(membership.indices[membership.indptr[:-1]], np.diff(membership.indptr))
    squared = squared_distances(centroids, first, centroids, membership.indices)
    cover = assemble(membership, mass / mass.sum(), variance=Layout(centroids, squared, {}))
    return DensityCover(**vars(cover), edges=jax.device_put(tuple(edges)))


def grid_points(axes: Sequence[np.ndarray]) -> np.ndarray:
    """Every combination of the axes' coordinates, as rows in row-major order."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def as_points(x: Any, dimension: int) -> np.ndarray:
    """`x` as an `(m, dimension)` array."""
    x = np.asarray(x, float)
    x = x.reshape(-1, 1) if dimension == 1 and x.ndim < 2 else np.atleast_2d(x)
    if x.shape[1:] != (dimension,):
        raise ValueError(f"Points must have {dimension} coordinates, not shape {x.shape}.")
    return x


def evaluate_density(pdf: Callable[[np.ndarray], Any], points: np.ndarray) -> np.ndarray:
    """The density at each row of `points`, checked."""
    values = np.asarray(pdf(_flat(points)), float)
    if values.size not in (1, len(points)):
        raise ValueError(
            f"pdf must give one value for each of {len(points)} points: {values.shape}."
        )
    values = np.broadcast_to(values.ravel(), len(points))
    for name, bad in (("NaN or infinite", ~np.isfinite(values)), ("negative", values < 0)):
        if bad.any():
            raise ValueError(f"The density is {name} at x = {_flat(points)[bad.argmax()]}.")
    if not values.any():
        raise ValueError("The density is zero everywhere within the bounds.")
    return values


def _flat(points: np.ndarray) -> np.ndarray:
    return points[:, 0] if points.shape[1] == 1 else points


def _intervals(bounds: np.ndarray, count: int, overlap: float) -> tuple[np.ndarray, Any]:
    """The atoms' edges, and which atoms each interval holds."""
    starts = np.arange(count) * (1 - overlap)  # in units of the interval's width
    cuts = np.sort(np.concatenate([starts, starts + 1]))
    cuts = cuts[np.diff(cuts, prepend=-1) > 1e-8]
    first, last = (np.searchsorted(cuts, ends - 1e-8) for ends in (starts, starts + 1))
    start = np.concatenate([[0], np.cumsum(last - first)])
    atoms = np.arange(start[-1]) - np.repeat(start[:-1] - first, last - first)
    membership = scipy.sparse.csr_array((np.ones(len(atoms)), atoms, start))
    return np.interp(cuts, [0, cuts[-1]], bounds), membership


def _integrate(pdf: Callable, edges: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each atom's mass and centroid."""
    nodes, weights = np.polynomial.legendre.leggauss(QUADRATURE_NODES[len(edges)])
    offsets = grid_points([(nodes + 1) / 2] * len(edges))
    weights = grid_points([weights] * len(edges)).prod(axis=1)
    corner, side = grid_points([e[:-1] for e in edges]), grid_points([np.diff(e) for e in edges])
    points = corner[:, None] + side[:, None] * offsets
    held = evaluate_density(pdf, points.reshape(-1, len(edges))).reshape(len(corner), -1) * weights
    total = held.sum(axis=1, keepdims=True)
    within = np.divide(held @ offsets, total, out=np.full(side.shape, 0.5), where=total > 0)
    return total[:, 0] * side.prod(axis=1), corner + side * within
