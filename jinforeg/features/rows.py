"""Blocks, samples and distances of the rows of dense or sparse features, on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from jinforeg.numerics import namespace, ratio
from jinforeg.threads import in_threads

# A float array or a CSR array.
Features = Any
# Entries in one block of host work: large enough for NumPy, small enough for the cache.
BLOCK_ENTRIES = 1 << 17
RUN_BLOCKS = 16
# Above this many entries float32 input stays so, which halves the time of every pass over it.
LARGE_ENTRIES = 1 << 20
# Rows enough to estimate a scale, and a centre.
SAMPLE_ROWS, MIDDLE_ROWS = 2048, 64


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


def unit_rows(X: Features) -> Features:
    """`X` with rows of length one, however small or large they were. Zero rows stay zero.

    It takes NumPy, SciPy sparse and JAX arrays, and returns a new one of the same kind.
    """
    if scipy.sparse.issparse(X):
        X = scipy.sparse.csr_array(X, dtype=float, copy=True)
        counts = np.diff(X.indptr)
        X.data = ratio(X.data, np.repeat(abs(X).max(axis=1).toarray(), counts))
        X.data = ratio(X.data, np.repeat(np.sqrt(squared_norms(X)), counts))
        return X
    xp = namespace(X)
    # Dividing by the largest entry first keeps the squares in range.
    X = ratio(X, xp.maximum(X.max(axis=1), -X.min(axis=1))[:, None])
    squared = squared_norms(X) if xp is np else (X * X).sum(axis=1)
    X /= xp.sqrt(squared + (squared == 0))[:, None]
    return X


def squared_scale(X: Features) -> float:
    """The typical squared distance of distinct rows from their middle."""
    sample = sample_rows(X)
    if not scipy.sparse.issparse(X):
        sample = np.subtract(sample, middle(X), dtype=float)
    spread = squared_norms(sample)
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


def listed_distances(A: Features, B: Features, columns: np.ndarray) -> np.ndarray:
    """`|A[i] - B[j]|^2` for each `j` in `columns[i]`; infinite where that overflows."""
    n_rows, width = columns.shape
    with np.errstate(over="ignore"):
        if scipy.sparse.issparse(B):
            own = np.repeat(np.arange(n_rows), width)
            return squared_distances(A, own, B, columns.ravel()).reshape(columns.shape)
        result, dtype = np.empty(columns.shape), np.result_type(A, B, np.float32)
        for rows in blocks(n_rows, width * B.shape[1]):
            gaps = B.take(columns[rows], axis=0).astype(dtype, copy=False)
            gaps -= A[rows, None]
            result[rows] = np.einsum("ijk,ijk->ij", gaps, gaps)
    return result


def inverse_permutation(order: np.ndarray) -> np.ndarray:
    """The place of each item in `order`."""
    place = np.empty(len(order), np.int32)
    place[order] = np.arange(len(order))
    return place


def listed_matrix(columns: np.ndarray, values: np.ndarray, n_columns: int) -> Features:
    """The sparse matrix whose row `i` has `values[i]` in the equally many `columns[i]`."""
    start = np.arange(0, columns.size + 1, columns.shape[1], dtype=np.int32)
    shape = len(columns), n_columns
    return scipy.sparse.csr_array((values.ravel(), columns.ravel(), start), shape)


def each_block(work: Callable[[slice], Any], n_rows: int, row_entries: float) -> None:
    """Call `work` on each of the `blocks`. Threads share them, in runs long enough to pay."""
    slices = blocks(n_rows, row_entries)
    runs = [slices[start : start + RUN_BLOCKS] for start in range(0, len(slices), RUN_BLOCKS)]
    in_threads(lambda run: [work(rows) for rows in run], runs)


def gathered(X: Features, rows: np.ndarray) -> Features:
    """`X[rows]`. Threads share a large copy, most of whose time goes to touching new memory."""
    if not isinstance(X, np.ndarray):
        return X[rows]
    result = np.empty((len(rows), X.shape[1]), X.dtype)
    each_block(lambda part: X.take(rows[part], 0, result[part], "clip"), *result.shape)
    return result
