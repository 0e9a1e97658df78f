"""Labels, candidate sets, priors and votes as one `(n, K)` matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jinforeg.checks import check_length, is_traced, refuse_rows
from jinforeg.numerics import dense, namespace, normalised
from jinforeg.types import MatrixLike

UNLABELLED = -1
# What -1 becomes in each unsigned type.
WRAPPED_MARKERS = tuple(float(2**bits - 1) for bits in (8, 16, 32, 64))


def as_evidence(y: MatrixLike, n_classes: int | None = None, *, n_rows: int | None = None) -> Any:
    """The evidence matrix of `y`: labelled rows sum to one, unlabelled rows are zero.

    Args:
        y: Class indices `(n,)` with -1 for unlabelled, or a non-negative matrix `(n, K)` whose rows
            are labels, candidate sets, priors or votes. A row of equal entries is unlabelled.
        n_classes: `K`, if `y` is a traced label vector or its last class has no label.
        n_rows: `n`, to have it checked.

    Returns:
        The evidence `(n, K)`: a NumPy array, or a JAX array if `y` is traced. There, a row that
        would have been refused is NaN.

    >>> as_evidence([1, -1, 0]).tolist()
    [[0.0, 1.0], [0.0, 0.0], [1.0, 0.0]]
    """
    traced = is_traced(y)
    xp: Any = jnp if traced else np
    columns_are_classes = n_classes is not None or scipy.sparse.issparse(y)
    y = jnp.asarray(y) if traced else _unmasked(y)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    _check_shape(y, n_classes, n_rows)
    if y.ndim == 1:
        y = _one_hot(y, n_classes) if traced else _one_hot(*_checked_labels(y, n_classes))
    elif not (traced or columns_are_classes):
        refuse_candidate_lists(y, "n_classes")
    dtype = xp.result_type(y.dtype, float)
    if traced:
        return row_shares(y.astype(dtype))
    # Most rows are often empty, and a pass over them all takes longer than a fit on a GPU.
    evidence, rows = np.zeros(y.shape, dtype), np.flatnonzero(has_evidence(y != 0))
    evidence[rows] = shares = row_shares(y[rows].astype(dtype))
    refuse_invalid(rows, shares)
    return evidence


_expanded = jax.jit(as_evidence, static_argnums=1)


def device_evidence(y: Any, n_classes: int | None, n_rows: int) -> Any:
    """`as_evidence` for a compiled program. A label vector is small, so it travels as it is."""
    if is_traced(y) or np.ndim(y) != 1:
        return require_labels(as_evidence(y, n_classes, n_rows=n_rows))
    y = _unmasked(y)
    _check_shape(y, n_classes, n_rows)
    labels, n_classes = _checked_labels(y, n_classes)
    require_labels(labels >= 0)
    return _expanded(labels, n_classes)


def has_evidence(evidence: Any) -> Any:
    """Which rows of an evidence matrix say anything about their class."""
    if namespace(evidence) is jnp:
        return (evidence > 0).any(axis=-1)
    return np.einsum("...k->...", evidence > 0)  # NumPy's `any` is slow along short rows.


def require_labels(evidence: Any) -> Any:
    """`evidence`, unless it is known and says nothing about any row."""
    if not is_traced(evidence) and not evidence.any():
        raise ValueError("y has no labels: every row is unlabelled, or allows all classes equally.")
    return evidence


def check_rows(y: Any, n_rows: int | None) -> None:
    """Refuse a `y` that is not a vector or a matrix of `n_rows` rows."""
    if y.ndim not in (1, 2):
        raise ValueError(f"y must be a label vector or an (n, K) matrix, not shape {y.shape}.")
    if y.shape[1:] == (n_rows,) != y.shape[:1]:
        raise ValueError(f"y has shape {y.shape} for {n_rows} rows: it looks transposed.")
    check_length("y", y.shape[:1], len(y) if n_rows is None else n_rows)


def refuse_invalid(rows: np.ndarray, shares: np.ndarray) -> None:
    """Name those of the `rows` whose `row_shares` are NaN."""
    invalid = np.bincount(rows[np.isnan(shares).any(axis=1)])
    refuse_rows(invalid, "Evidence is negative, NaN or infinite", "Use zeros for unlabelled.")


def refuse_candidate_lists(table: Any, remedy: str) -> None:
    """Refuse a matrix of counts that could as well list each row's candidate classes."""
    if table.dtype == bool or not table.size or not table.max() >= table.shape[1]:
        return
    rows = np.sort(table[has_evidence(table)], axis=1)
    distinct = ((rows[:, 1:] != rows[:, :-1]) | (rows[:, 1:] < 0)).all(axis=1)
    equal_totals = len(rows) > 2 and np.ptp(rows.sum(axis=1)) == 0
    if (rows == rows.round()).all() and distinct.mean() > 0.5 and not equal_totals:
        raise ValueError(
            f"y may list {table.shape[1]} candidate classes in each row, or give counts for "
            f"{table.shape[1]} classes. For candidates, give an estimator a set for each row, or "
            f"pass a 0/1 matrix with a column per class. For counts, pass {remedy}."
        )


def _unmasked(y: Any) -> np.ndarray:
    """`y` as an array, in which a masked entry says nothing."""
    if np.ma.isMaskedArray(y) and y.dtype.kind in "biuf":
        return np.ma.filled(y.astype(float), 0 if y.shape[1:] > (1,) else UNLABELLED)
    return np.asarray(dense(y))


def row_shares(y: Any) -> Any:
    """Rows that sum to one; zero where all entries are equal, and NaN where one is invalid."""
    xp = namespace(y)
    usable = xp.isfinite(y) & (y >= 0)
    y = xp.where(usable, y, 0)
    informative = (y != y[:, :1]).any(axis=1, keepdims=True)
    return xp.where(usable.all(axis=1, keepdims=True), normalised(informative * y), xp.nan)


def _check_shape(y: Any, n_classes: int | None, n_rows: int | None) -> None:
    if not (jnp.issubdtype(y.dtype, jnp.number) or y.dtype == bool):
        raise ValueError(
            f"y must hold class indices or an evidence matrix, not {y.dtype} values. "
            "The estimators take class names and lists of sets."
        )
    check_rows(y, n_rows)
    if y.ndim == 2 and n_classes not in (None, y.shape[1]):
        raise ValueError(f"n_classes is {n_classes}, but the evidence has {y.shape[1]} columns.")


def _checked_labels(y: Any, n_classes: int | None) -> tuple[np.ndarray, int]:
    unsigned, y = y.dtype.kind == "u", np.where(np.isnan(y), UNLABELLED, y.astype(float))
    refuse_rows(
        (y < UNLABELLED) | (y != np.round(y)) | np.isinf(y),
        "The label is not a class index",
        "Use 0, 1, 2, ... and -1 for unlabelled.",
    )
    if n_classes is None:
        found = np.unique(y[require_labels(y >= 0)])
        if found[-1] in WRAPPED_MARKERS and (unsigned or found[-1] - 1 not in found):
            raise ValueError(
                f"The label {found[-1]:.0f} may be a class, or -1 in an unsigned type. For no "
                "label, cast y to a signed type before writing -1; for a class, pass n_classes."
            )
        if found.size == 1:
            raise ValueError(
                f"y has only one class ({found[0]:.0f}), since -1 means unlabelled. Number the "
                "classes from 0, or pass n_classes if the others have no label."
            )
        n_classes = int(found[-1]) + 1
    refuse_rows(y >= n_classes, f"The label is not below n_classes={n_classes}")
    return y.astype(np.int32), n_classes


def _one_hot(y: Any, n_classes: int | None) -> Any:
    if n_classes is None:
        raise ValueError("A traced label vector needs a static n_classes.")
    one_hot = y[:, None] == np.arange(n_classes)[None, :]
    if not is_traced(y):
        return one_hot
    valid = one_hot.any(axis=1) | (y == UNLABELLED) | jnp.isnan(y)
    return jnp.where(valid[:, None], one_hot, jnp.nan)
