"""Merge the unlabelled points of each atomic subregion (section 3)."""

from typing import Any

import jax
import numpy as np
import scipy.sparse

from jinforeg.covers.assemble import assemble, membership_matrix
from jinforeg.covers.cover import Cover
from jinforeg.covers.features import distinct_rows
from jinforeg.evidence import as_evidence, has_evidence


def merge_atoms(cover: Cover, y: Any, n_classes: int | None = None) -> Cover:
    """A cover in which unlabelled points that lie in the same regions are one point.

    It has the same rows and regions, and `solve` with the same `y` finds the same optimum from
    fewer unknowns. It keeps no geometry, so merge after choosing the radius.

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
