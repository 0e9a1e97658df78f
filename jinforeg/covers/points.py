"""Reduce features to distinct rows, in an order that ignores the input's."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jinforeg.checks import check_choice
from jinforeg.features.checking import check_features
from jinforeg.features.rows import BLOCK_ENTRIES, Features, blocks, inverse_permutation, unit_rows
from jinforeg.types import Metric


class Points(NamedTuple):
    """Distinct rows in canonical order."""

    features: Features
    of_row: np.ndarray


def metric_points(X: Any, metric: Metric = "euclidean") -> Points:
    """The distinct rows of `X`, placed so that Euclidean distance follows `metric`."""
    check_choice("metric", metric, Metric)
    X = check_features(X[:, None] if getattr(X, "ndim", 2) == 1 else X)
    if scipy.sparse.issparse(X) and X.shape[0] * X.shape[1] <= max(8 * X.nnz, BLOCK_ENTRIES):
        X = X.toarray()  # Hardly larger, and open to the faster searches.
    return distinct_rows(unit_rows(X) if metric == "cosine" else X)


def distinct_rows(X: Features) -> Points:
    """Merge equal rows, and sort by a fixed projection, which no shift or scale reorders."""
    rng = np.random.default_rng(0)
    keys = rng.integers(1 << 63, size=X.shape[1], dtype=np.uint64) * np.uint64(2) + np.uint64(1)
    if scipy.sparse.issparse(X):
        hashes = scipy.sparse.csr_array((_scrambled(X.data), X.indices, X.indptr), X.shape) @ keys
    else:
        hashes = np.concatenate([_scrambled(X[rows]) @ keys for rows in blocks(*X.shape)])
    _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
    projection = X[first] @ rng.uniform(1, 2, X.shape[1])
    order = np.argsort(projection, kind="stable")
    return Points(X[first[order]], inverse_permutation(order)[group])


def _scrambled(values: np.ndarray) -> np.ndarray:
    """The bits of each value, mixed so that sums of them do not collide. Zero stays zero."""
    bits = (values + 0.0).view(np.uint64)  # Adding zero turns -0.0 into 0.0.
    bits ^= bits >> np.uint64(32)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(29)
    return bits
