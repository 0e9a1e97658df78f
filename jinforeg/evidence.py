"""Labels, candidate sets, priors and votes as one `(n, K)` matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinforeg.checks import check_length, is_traced, refuse_rows
from jinforeg.numerics import dense, namespace, normalised
from jinforeg.types import MatrixLike

UNLABELLED = -1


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
    y = xp.asarray(dense(y))
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    _check_shape(y, n_classes, n_rows)
    if y.ndim == 1:
        y = _one_hot(y, n_classes) if traced else _one_hot(*_checked_labels(y, n_classes))
    dtype = xp.result_type(y.dtype, float)
    if traced:
        return _shares(y.astype(dtype))
    # Most rows are often empty, and a pass over them all takes longer than a fit on a GPU.
    evidence, invalid = np.zeros(y.shape, dtype), np.zeros(len(y), bool)
    rows = np.flatnonzero(has_evidence(y != 0))
    evidence[rows] = given = _shares(y[rows].astype(dtype))
    invalid[rows] = np.isnan(given[:, :1]).any(axis=1)
    refuse_rows(invalid, "Evidence is negative, NaN or infinite", "Use zeros for unlabelled.")
    return evidence


_expanded = jax.jit(as_evidence, static_argnums=1)


def device_evidence(y: Any, n_classes: int | None, n_rows: int) -> Any:
    """`as_evidence` for a compiled program. A label vector is small, so it travels as it is."""
    if is_traced(y) or np.ndim(y) != 1:
        return as_evidence(y, n_classes, n_rows=n_rows)
    y = np.asarray(y)
    _check_shape(y, n_classes, n_rows)
    return _expanded(*_checked_labels(y, n_classes))


def has_evidence(evidence: Any) -> Any:
    """Which rows of an evidence matrix say anything about their class."""
    if is_traced(evidence):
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


def _shares(y: Any) -> Any:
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


def _checked_labels(y: np.ndarray, n_classes: int | None) -> tuple[np.ndarray, int]:
    y = np.where(np.isnan(y), UNLABELLED, y.astype(float))
    refuse_rows(
        (y < UNLABELLED) | (y != np.round(y)) | np.isinf(y),
        "The label is not a class index",
        "Use 0, 1, 2, ... and -1 for unlabelled.",
    )
    if n_classes is None:
        found = np.unique(y[require_labels(y >= 0)])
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
