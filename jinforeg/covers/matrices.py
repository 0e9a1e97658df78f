"""Covers given as matrices: a graph's adjacency, or any memberships."""

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from jinforeg.checks import check_length, refuse_rows
from jinforeg.covers.assemble import assemble, check_size
from jinforeg.covers.cover import Cover
from jinforeg.features.checking import check_mass
from jinforeg.types import MatrixLike


def graph_cover(adjacency: MatrixLike, *, mass: ArrayLike | None = None) -> Cover:
    """One region per node: the node and its neighbours, with `V_Q = 1`.

    `P(i|Q)` is proportional to edge weight times mass, and a node's own weight is that of its
    heaviest edge, so self-loops are ignored. A directed edge counts both ways; where both
    directions are given, the heavier counts.

    Args:
        adjacency: Non-negative edge weights `(n, n)`, dense or SciPy sparse.
        mass: The non-negative mass of each row `(n,)`, in any unit. By default all are equal.

    Returns:
        A cover with `n` rows and `n` regions.

    >>> graph_cover([[0, 1, 0], [1, 0, 2], [0, 2, 0]])
    Cover(rows=3, regions=3)
    """
    edges = _weights(adjacency, "adjacency")
    n_nodes = edges.shape[0]
    if edges.shape != (n_nodes, n_nodes):
        raise ValueError(f"adjacency must be square, not shape {edges.shape}.")
    edges = edges - scipy.sparse.diags_array(edges.diagonal())
    edges = scipy.sparse.csr_array(edges.maximum(edges.T))
    edges.sort_indices()
    check_size(edges.nnz + n_nodes, "Keep only each node's heaviest edges.")
    heaviest = edges.max(axis=1).toarray()
    own = np.where(heaviest > 0, heaviest, 1.0)
    first = edges.indptr[:-1]
    data = np.insert(edges.data, first, own)
    columns = np.insert(edges.indices, first, np.arange(n_nodes))
    membership = scipy.sparse.csr_array(
        (data, columns, edges.indptr + np.arange(n_nodes + 1)), edges.shape
    )
    return assemble(membership, check_mass(mass, n_nodes), variance=np.ones(n_nodes))


def region_cover(
    membership: MatrixLike, mass: ArrayLike | None = None, variance: ArrayLike | None = None
) -> Cover:
    """The cover of any matrix of memberships.

    Args:
        membership: How much each region holds each row `(regions, n)`, dense or SciPy sparse.
        mass: The non-negative mass of each row `(n,)`, in any unit. By default all are equal.
        variance: `V_Q` of each region `(regions,)`, or one for all. By default 1.

    Returns:
        A cover with `n` rows.

    >>> region_cover([[1, 1, 0], [0, 1, 1]])
    Cover(rows=3, regions=2)
    """
    membership = _weights(membership, "membership")
    n_regions, n_points = membership.shape
    check_size(membership.nnz, "Use fewer or smaller regions.")
    variance = np.asarray(1.0 if variance is None else variance, float)
    check_length("variance", variance.shape or (n_regions,), n_regions)
    # A region of one point carries no information, so its zero variance is never used.
    variance = np.where((np.diff(membership.indptr) < 2) & (variance == 0), 1, variance)
    refuse_rows(~(np.isfinite(variance) & (variance > 0)), "The variance is not a positive number")
    return assemble(membership, check_mass(mass, n_points), variance=variance)


def _weights(matrix: Any, name: str) -> scipy.sparse.csr_array:
    if np.ndim(matrix) != 2 or 0 in np.shape(matrix):
        raise ValueError(f"{name} must be a non-empty matrix, not shape {np.shape(matrix)}.")
    matrix = scipy.sparse.csr_array(matrix, dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    row = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    bad = ~(np.isfinite(matrix.data) & (matrix.data > 0))
    refuse_rows(np.bincount(row[bad]), f"{name} has negative, NaN or infinite weights")
    return matrix
