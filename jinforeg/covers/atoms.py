"""Merge the unlabelled points of each atomic subregion (section 3)."""

import jax
import numpy as np
import scipy.sparse

from jinforeg.covers.assemble import assemble, membership_matrix
from jinforeg.covers.cover import Cover
from jinforeg.covers.points import distinct_rows
from jinforeg.evidence import as_evidence, has_evidence
from jinforeg.types import MatrixLike


def merge_atoms(cover: Cover, y: MatrixLike, n_classes: int | None = None) -> Cover:
    """A cover in which unlabelled points that lie in the same regions are one point.

    It has the same rows and regions, and `solve` with the same `y` finds the same optimum from
    fewer unknowns. It keeps no geometry, so merge after choosing the radius.

    Args:
        cover: The regions over `n` rows, such as `knn_cover(X)`.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        n_classes: `K`, if `y` is a traced label vector or its last class has no label.

    Returns:
        The merged cover.

    >>> from jinforeg import region_cover
    >>> merged = merge_atoms(region_cover([[1, 1, 1, 1]]), [0, -1, -1, 1])
    >>> len(set(merged.rows.point.tolist()))
    3
    """
    rows, mass, variance = jax.device_get((cover.rows, cover.mass, cover.variance))
    regions, given_region = np.unique(rows.region, return_inverse=True)
    by_point = scipy.sparse.csr_array(membership_matrix(cover)[regions].T)[rows.point]
    labelled = has_evidence(as_evidence(y, n_classes, n_rows=cover.n_rows))
    apart = np.isin(rows.point, rows.point[labelled]) | (mass[rows.point] == 0)
    identity = scipy.sparse.csr_array(np.where(apart, rows.point + 1.0, 0)[:, None])
    atoms = distinct_rows(scipy.sparse.hstack([by_point, identity], format="csr"))
    return assemble(
        scipy.sparse.csr_array(atoms.features[:, :-1].T),
        (rows.share * mass[rows.point]).astype(float),
        variance=variance[regions],
        row_point=atoms.of_row,
        given_region=given_region,
    )
