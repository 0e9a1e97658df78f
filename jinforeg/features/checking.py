"""Check the features and masses that a caller gives."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils import check_array

from jinforeg.checks import check_length, is_traced, refuse_rows
from jinforeg.features.maps import WIDE_COLUMNS
from jinforeg.features.rows import Features
from jinforeg.numerics import normalised

# Narrow sparse data is made dense up to this many entries (1 GB), which lets it be whitened.
DENSE_ENTRIES = 1 << 27


def check_features(X: Any) -> Features:
    """`X` as a finite float64 array, or as a CSR array if it is sparse."""
    if is_traced(X):
        raise ValueError("Only knn_cover and cover.with_features take traced features.")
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


def check_weights(weights: Any, n_rows: int, name: str) -> np.ndarray:
    """One non-negative number for each row, not all zero."""
    weights = np.asarray(weights, float)
    check_length(name, weights.shape, n_rows)
    refuse_rows(
        ~(np.isfinite(weights) & (weights >= 0)), f"The {name} is negative, NaN or infinite"
    )
    if not weights.any():
        raise ValueError(f"The {name} is zero everywhere.")
    return weights


def check_mass(mass: Any, n_rows: int) -> np.ndarray:
    """Masses of the rows, summing to one; uniform by default."""
    return normalised(np.ones(n_rows) if mass is None else check_weights(mass, n_rows, "mass"))


def training_features(X: Any) -> Features:
    """Checked features: dense unless wide or huge, and in float32 if they came so."""
    checked = check_features(X)
    n_rows, n_columns = checked.shape
    if scipy.sparse.issparse(checked) and n_columns <= min(WIDE_COLUMNS, DENSE_ENTRIES / n_rows):
        return checked.toarray()
    return X if type(X) is np.ndarray and X.dtype == np.float32 else checked
