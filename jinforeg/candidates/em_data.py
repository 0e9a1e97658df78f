"""Bring rows to `fit_em`'s steps: from an array, a memory map or an iterable of batches."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jinforeg.candidates.em_steps import Batch, Plan, Rows, Settings, draw, spread
from jinforeg.checks import is_traced, refuse_rows
from jinforeg.devices import pad_rows, padded_size
from jinforeg.evidence import as_evidence, has_evidence
from jinforeg.numerics import float_type

# The batches of a memory map are drawn this many at a time, so that reading overlaps training.
DRAWS_AHEAD = 64


def checked_rows(X: Any, places: np.ndarray | None = None) -> Any:
    """Rows of any shape as floats, or as integers for embeddings if JAX's integers hold them."""
    if scipy.sparse.issparse(X):
        raise ValueError("fit_em takes dense rows. fit_maxent takes sparse ones.")
    if is_traced(X):
        return X
    X = np.asarray(X)
    if X.ndim == 0 or X.size == 0:
        raise ValueError(f"X must hold rows, not shape {X.shape}. With batches as X, pass y=None.")
    if X.dtype.kind in "iu":
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(X.dtype))
        if limits.min <= X.min() and X.max() <= limits.max:
            return X.astype(limits.dtype, copy=False)
    X = X.astype(float_type(), copy=False)
    bad = ~np.isfinite(X).reshape(len(X), -1).all(axis=1)
    if places is not None and bad.any():
        bad = np.bincount(places[bad])
    refuse_rows(bad, "X contains NaN or infinity")
    return X


def labelled_rows(evidence: np.ndarray) -> np.ndarray:
    """The rows with evidence, padded so that similar data shares a program."""
    return pad_rows(np.flatnonzero(has_evidence(evidence)), padded_size(len(evidence)))


def uploaded(plan: Plan, X: np.ndarray, evidence: np.ndarray) -> Rows:
    """All rows on the devices."""
    n_rows, n_devices = len(X), plan.rows.num_devices if plan.rows else 1
    size = -(-padded_size(n_rows) // n_devices) * n_devices
    if plan.batch_size is None and plan.model.mixes_rows:
        size = n_rows  # Padding would enter the statistics of the batch.
    X = X[np.minimum(np.arange(size), n_rows - 1)]  # Zero rows could give NaN.
    padded = X, pad_rows(evidence.astype(float_type()), size)
    X, on_device = jax.device_put(padded, None if size % n_devices else plan.rows)
    return Rows(X, on_device, jax.device_put(labelled_rows(evidence)), n_rows)


def traced_rows(plan: Plan, X: jax.Array, evidence: jax.Array) -> Rows:
    """All rows inside a compiled program."""
    labelled = jnp.flatnonzero(has_evidence(evidence), size=len(X))
    return Rows(spread(plan, X), spread(plan, evidence), labelled, len(X))


def mapped_batches(
    plan: Plan, settings: Settings, X: np.memmap, evidence: np.ndarray, first: int
) -> Iterator[Batch]:
    """The batches that the same rows would give in memory, read one at a time."""
    labelled = jax.device_put(labelled_rows(evidence))
    for step in count(first, DRAWS_AHEAD):
        drawn = jax.device_get(_draws(plan, settings, labelled, len(X), step))
        for chosen, others, weight in zip(*drawn, strict=True):
            places = np.concatenate([chosen, others])
            rows, given = checked_rows(X[places], places), evidence[chosen].astype(float_type())
            yield Batch(rows[: len(chosen)], given, rows[len(chosen) :], weight)


@partial(jax.jit, static_argnames="plan")
def _draws(plan: Plan, settings: Settings, labelled: jax.Array, n_rows: int, first: int) -> Any:
    steps = first + jnp.arange(DRAWS_AHEAD)
    return jax.vmap(partial(draw, plan, settings, labelled, n_rows))(steps)


def given_batches(
    batches: Any, first: int, classes: Callable[[np.ndarray, int], int]
) -> Iterator[Batch]:
    """The caller's batches from step `first` on. An iterator is taken from where it stands.

    `classes` checks the model on the first batch. All rows of a batch count in the penalty.
    """
    if not isinstance(batches, Iterable) or hasattr(batches, "shape"):
        raise ValueError("With y=None, X must be an iterable of (X, y) batches.")
    pairs = batches if isinstance(batches, Iterator) else islice(_epochs(batches), first, None)
    n_classes = None
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"Each batch must be a pair (X, y), not a {type(pair).__name__}.")
        X = checked_rows(pair[0])
        n_classes = n_classes or classes(X, len(X))
        evidence = as_evidence(pair[1], n_classes, n_rows=len(X)).astype(float_type())
        yield Batch(X, evidence, X, np.ones(len(X), evidence.dtype))
    if n_classes is None:
        raise ValueError("X has no batches. An iterator that was used before may be spent.")


def _epochs(batches: Iterable[Any]) -> Iterator[Any]:
    empty = False
    while not empty:
        empty = True
        for batch in batches:
            empty = False
            yield batch
