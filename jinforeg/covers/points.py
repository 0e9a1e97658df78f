"""Reduce features to distinct rows, in an order that ignores the input's."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jinforeg.checks import check_choice, is_traced
from jinforeg.features.checking import check_features
from jinforeg.features.rows import (
    BLOCK_ENTRIES,
    LARGE_ENTRIES,
    Features,
    each_block,
    gathered,
    inverse_permutation,
    squared_norms,
    squared_scale,
    unit_rows,
)
from jinforeg.numerics import float_type
from jinforeg.types import Metric

# Squared lengths within this factor of one leave float32 room for sums and for near pairs.
SAFE_SQUARE = 1e18
# The same for the largest entry in float64.
SAFE_MAGNITUDE = 1e140


class Points(NamedTuple):
    """Distinct rows in canonical order."""

    features: Features
    of_row: np.ndarray


def metric_points(X: Any, metric: Metric = "euclidean") -> Points:
    """The distinct rows of `X`, placed so that Euclidean distance follows `metric`."""
    check_choice("metric", metric, Metric)
    X = host_features(X)
    X = unit_rows(X) if metric == "cosine" else X
    largest = max(X.max(), -X.min()) if X.dtype == float else 1
    if largest and not 1 / SAFE_MAGNITUDE < largest < SAFE_MAGNITUDE:
        raise ValueError(f"Features of size {largest:.1e} have no squares. Rescale the features.")
    return distinct_rows(X)


def host_features(X: Any) -> Features:
    """Checked features `(n, d)`: in float64, unless they are large and float32 serves."""
    X = X[:, None] if getattr(X, "ndim", 2) == 1 else X
    if getattr(X, "dtype", None) == np.float32 == float_type() and not scipy.sparse.issparse(X):
        X = X if is_traced(X) else np.asarray(X)
        if type(X) is np.ndarray and X.ndim == 2 and X.size > LARGE_ENTRIES:
            lengths = squared_norms(X)  # NaN fails both tests.
            if lengths.max() < SAFE_SQUARE and squared_scale(X) > 1 / SAFE_SQUARE:
                return np.ascontiguousarray(X)
    X = check_features(X)
    if scipy.sparse.issparse(X) and X.shape[0] * X.shape[1] <= max(8 * X.nnz, BLOCK_ENTRIES):
        return X.toarray()  # Hardly larger, and open to the faster searches.
    return X


def distinct_rows(X: Features) -> Points:
    """Merge equal rows, and sort by a fixed projection, which no shift or scale reorders."""
    keys, direction = row_keys(X.shape[1])
    if scipy.sparse.issparse(X):
        hashes = scipy.sparse.csr_array((_scrambled(X.data), X.indices, X.indptr), X.shape) @ keys
        projection = X @ direction
    else:
        hashes, projection = np.empty(len(X), np.uint64), np.empty(len(X))

        def measure(rows: slice) -> None:
            hashes[rows] = np.einsum("ij,j->i", _scrambled(X[rows]), keys)
            projection[rows] = np.einsum("ij,j->i", X[rows], direction)

        each_block(measure, len(X), 4 * X.shape[1])
    _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
    order = np.argsort(projection[first], kind="stable")
    return Points(gathered(X, first[order]), inverse_permutation(order)[group])


def merged_points(points: Points, group: np.ndarray) -> Points:
    """One point for each group of points, at the mean of its rows."""
    place, rows = np.unique(group, return_inverse=True)[1], np.bincount(points.of_row)
    share = rows / np.bincount(place, rows)[place]
    means = scipy.sparse.csr_array((share, (place, np.arange(len(place))))) @ points.features
    return Points(means.astype(points.features.dtype), place[points.of_row])


def row_keys(n_features: int) -> tuple[np.ndarray, np.ndarray]:
    """The odd multipliers that hash a row, and the direction along which points are ordered."""
    rng = np.random.default_rng(0)
    keys = rng.integers(1 << 63, size=n_features, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
    return keys, rng.uniform(1, 2, n_features)


def _scrambled(values: np.ndarray) -> np.ndarray:
    """The bits of each value, mixed so that sums of them do not collide. Zero stays zero."""
    values = values + 0.0  # Adding zero turns -0.0 into 0.0.
    if values.dtype == np.float32:  # Keys twice as long as these bits mix them by themselves.
        return values.view(np.uint32).astype(np.uint64)
    bits = values.view(np.uint64)
    bits ^= bits >> np.uint64(32)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(29)
    return bits
