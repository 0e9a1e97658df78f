"""Labels, candidate sets, priors and votes as one `(n, K)` matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jinforeg.checks import is_traced, refuse_rows

UNLABELLED = -1


def as_evidence(y: Any, n_classes: int | None = None, *, n_rows: int | None = None) -> Any:
    """The evidence matrix of `y`: labelled rows sum to one, unlabelled rows are zero.

    `y` is a vector of class indices with -1 for unlabelled, or a non-negative `(n, K)` matrix
    whose rows are labels, candidate sets, priors or votes. A row of equal entries is unlabelled.
    Known values are checked and give a NumPy array. Traced values give a JAX array, in which a
    row that would have been refused is NaN.

    >>> as_evidence([1, -1, 0]).tolist()
    [[0.0, 1.0], [0.0, 0.0], [1.0, 0.0]]
    """
    traced = is_traced(y)
    xp: Any = jnp if traced else np
    y = xp.asarray(y.toarray() if scipy.sparse.issparse(y) else y)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    _check_shape(y, n_classes, n_rows)
    if y.ndim == 1:
        y = _one_hot_traced(y, n_classes) if traced else _one_hot(*_checked_labels(y, n_classes))
    dtype = xp.result_type(y.dtype, float)
    if traced:
        return _normalised(y.astype(dtype), jnp)
    # Most rows are often empty, and a pass over them all takes longer than a fit on a GPU.
    evidence, invalid = np.zeros(y.shape, dtype), np.zeros(len(y), bool)
    rows = np.flatnonzero(has_evidence(y != 0))
    evidence[rows] = given = _normalised(y[rows].astype(dtype), np)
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


def _normalised(y: Any, xp: Any) -> Any:
    usable = xp.isfinite(y) & (y >= 0)
    y = xp.where(usable, y, 0)
    informative = (y != y[:, :1]).any(axis=1, keepdims=True)
    total = xp.where(informative, y.sum(axis=1, keepdims=True), 1)
    return xp.where(usable.all(axis=1, keepdims=True), xp.where(informative, y / total, 0), xp.nan)


def _check_shape(y: Any, n_classes: int | None, n_rows: int | None) -> None:
    if not (jnp.issubdtype(y.dtype, jnp.number) or y.dtype == bool):
        raise ValueError(
            f"y must hold class indices or an evidence matrix, not {y.dtype} values. "
            "The estimators take class names and lists of sets."
        )
    if y.ndim not in (1, 2):
        raise ValueError(f"y must be a label vector or an (n, K) matrix, not shape {y.shape}.")
    if n_rows is not None and len(y) != n_rows:
        if y.ndim == 2 and y.shape[1] == n_rows:
            raise ValueError(f"y has shape {y.shape} for {n_rows} rows: it looks transposed.")
        raise ValueError(f"Lengths differ: y has {len(y)} rows, but the data has {n_rows}.")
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
        found = np.unique(y[y >= 0])
        if found.size == 0:
            raise ValueError("y has no labels: every row is marked as unlabelled.")
        if found.size == 1:
            raise ValueError(
                f"y has only one class ({found[0]:.0f}), since -1 means unlabelled. Number the "
                "classes from 0, or pass n_classes if the others have no label."
            )
        n_classes = int(found[-1]) + 1
    refuse_rows(y >= n_classes, f"The label is not below n_classes={n_classes}")
    return y.astype(np.int32), n_classes


def _one_hot(y: Any, n_classes: int) -> Any:
    return y[:, None] == np.arange(n_classes)[None, :]


def _one_hot_traced(y: jax.Array, n_classes: int | None) -> jax.Array:
    if n_classes is None:
        raise ValueError("A traced label vector needs a static n_classes.")
    one_hot = _one_hot(y, n_classes)
    valid = one_hot.any(axis=1) | (y == UNLABELLED) | jnp.isnan(y)
    return jnp.where(valid[:, None], one_hot, jnp.nan)
