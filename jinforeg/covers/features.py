"""Check features, and reduce them to distinct rows in an order that ignores the input's."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.preprocessing import normalize
from sklearn.utils import check_array

from jinforeg.checks import is_traced, refuse_rows

# A float64 array or a CSR array.
Features = Any
# Entries in one block of host work: large enough for NumPy, small enough for the cache.
BLOCK_ENTRIES = 1 << 17
# Rows enough to estimate a scale, and a centre.
SAMPLE_ROWS, MIDDLE_ROWS = 2048, 64


class Points(NamedTuple):
    """Distinct rows in canonical order."""

    features: Features
    of_row: np.ndarray


def check_features(X: Any) -> Features:
    """`X` as a finite float64 array, or as a CSR array if it is sparse."""
    if is_traced(X):
        raise ValueError("Build covers outside jit and grad; cover.with_features takes traced X.")
    X = check_array(X, accept_sparse="csr", dtype=np.float64, ensure_all_finite=False, order="C")
    if scipy.sparse.issparse(X):
        X = scipy.sparse.csr_array(X, copy=True)
        X.sum_duplicates()
        X.eliminate_zeros()
    if not np.isfinite(X.data if scipy.sparse.issparse(X) else X).all():
        with np.errstate(invalid="ignore"):
            bad = np.isnan((X * 0.0).sum(axis=1))
        refuse_rows(bad, "X contains NaN or infinity", "Impute or drop those rows.")
    return X


def check_mass(mass: Any, n_rows: int) -> np.ndarray:
    """Masses of the rows, summing to one; uniform by default."""
    mass = np.ones(n_rows) if mass is None else np.asarray(mass, float)
    if mass.shape != (n_rows,):
        raise ValueError(f"Lengths differ: mass has shape {mass.shape} for {n_rows} rows.")
    refuse_rows(~(np.isfinite(mass) & (mass >= 0)), "The mass is negative, NaN or infinite")
    if not mass.any():
        raise ValueError("The mass is zero everywhere.")
    return mass / mass.sum()


def metric_points(X: Any, metric: str = "euclidean") -> Points:
    """The distinct rows of `X`, placed so that Euclidean distance follows `metric`."""
    if metric not in ("euclidean", "cosine"):
        raise ValueError(f"metric must be 'euclidean' or 'cosine', not {metric!r}.")
    X = check_features(X[:, None] if getattr(X, "ndim", 2) == 1 else X)
    if scipy.sparse.issparse(X) and X.shape[0] * X.shape[1] <= max(8 * X.nnz, BLOCK_ENTRIES):
        X = X.toarray()  # Hardly larger, and open to the faster searches.
    return distinct_rows(normalize(X) if metric == "cosine" else X)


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


def inverse_permutation(order: np.ndarray) -> np.ndarray:
    """The place of each item in `order`."""
    place = np.empty(len(order), np.int32)
    place[order] = np.arange(len(order))
    return place


def blocks(n_rows: int, row_entries: float) -> list[slice]:
    """Slices of rows that hold about `BLOCK_ENTRIES` entries each."""
    step = max(int(BLOCK_ENTRIES / max(row_entries, 1)), 1)
    return [slice(start, start + step) for start in range(0, n_rows, step)]


def row_entries(X: Features) -> float:
    """The mean number of stored entries in a row, or a size that keeps sparse blocks large."""
    return X.nnz / X.shape[0] / 16 if scipy.sparse.issparse(X) else X.shape[1]


def sample_rows(X: Features, size: int = SAMPLE_ROWS) -> Features:
    """Evenly spaced rows."""
    return X[:: max(X.shape[0] // size, 1)]


def middle(X: np.ndarray) -> np.ndarray:
    """A centre of the rows that no outlier moves."""
    return np.median(sample_rows(X, MIDDLE_ROWS), axis=0)


def squared_norms(X: Features) -> np.ndarray:
    """The squared length of each row."""
    return X.multiply(X).sum(axis=1) if scipy.sparse.issparse(X) else np.einsum("ij,ij->i", X, X)


def squared_scale(X: Features) -> float:
    """The typical squared distance of distinct rows from their middle."""
    sample = sample_rows(X)
    spread = squared_norms(sample if scipy.sparse.issparse(X) else sample - middle(X))
    return float(np.median(spread[spread > 0])) if spread.any() else 1.0


def squared_distances(A: Features, i: np.ndarray, B: Features, j: np.ndarray) -> np.ndarray:
    """`|A[i] - B[j]|^2` for each pair, from differences, which keeps small distances exact."""
    result = np.empty(len(i))
    for pairs in blocks(len(i), row_entries(B)):
        if scipy.sparse.issparse(B):
            gaps = A[i[pairs]] - B[j[pairs]]
        else:
            gaps = B.take(j[pairs], axis=0)
            gaps -= A.take(i[pairs], axis=0)
        result[pairs] = squared_norms(gaps)
    return result


def _scrambled(values: np.ndarray) -> np.ndarray:
    """The bits of each value, mixed so that sums of them do not collide. Zero stays zero."""
    bits = (values + 0.0).view(np.uint64)  # Adding zero turns -0.0 into 0.0.
    bits ^= bits >> np.uint64(32)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(29)
    return bits
