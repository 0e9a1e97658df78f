"""Arithmetic that every method shares. It runs in NumPy on host arrays, and else in JAX."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jinforeg.checks import is_traced


def float_type() -> np.dtype:
    """JAX's default float: float32, or float64 while x64 is enabled."""
    return jax.dtypes.canonicalize_dtype(float)


def namespace(array: Any) -> Any:
    """JAX for its own arrays, else NumPy. Work done once on the host needs no compilation."""
    return jnp if isinstance(array, jax.Array) else np


def take(array: Any, index: Any) -> Any:
    """`array[index]` without the bounds checks, which cost more than the gather."""
    if namespace(array) is np:
        return array.take(index, axis=0, mode="clip")
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def smallest_probability(dtype: Any) -> float:
    """A stand-in for zero whose square and reciprocal square are still normal numbers."""
    return float(jnp.finfo(dtype).tiny) ** 0.45


def floored(p: jax.Array) -> jax.Array:
    """`p` lifted off zero, with the gradient passed through, so that `0 log 0` is 0."""
    floor = smallest_probability(p.dtype)
    return p + jnp.where(p < floor, floor, 0).astype(p.dtype)


def ratio(top: Any, bottom: Any) -> Any:
    """`top / bottom`, and `top` where `bottom` is zero."""
    return top / (bottom + (bottom == 0))


def is_largest(values: Any) -> Any:
    """Which entries are the largest along the last axis, ties included.

    XLA may compute `values` twice and round them differently, so that none equals their maximum.
    """
    winner = values.argmax(axis=-1, keepdims=True)
    place = namespace(values).arange(values.shape[-1])[(None,) * (values.ndim - 1)]
    return (values >= values.max(axis=-1, keepdims=True)) | (place == winner)


@jax.custom_batching.custom_vmap
def in_any_lane(condition: jax.Array) -> jax.Array:
    """`condition`, or under `vmap` whether any lane meets it, so that a `cond` runs one branch."""
    return condition


@in_any_lane.def_vmap
def _over_lanes(size: int, batched: Any, condition: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_lane(condition.any()), False


def normalised(weights: Any) -> Any:
    """`weights` scaled to sum to one along the last axis; zeros stay zeros."""
    return ratio(weights, weights.sum(axis=-1, keepdims=True))


def weighted_means(values: Any, weights: Any) -> Any:
    """The weighted mean of each row. XLA fuses two sums at once with their terms, but not one."""
    if namespace(values) is np:
        return np.average(values, axis=1, weights=weights)
    zeros = (np.zeros((), values.dtype),) * 2
    sums = jax.lax.reduce((values * weights, weights), zeros, partial(jax.tree.map, jnp.add), (1,))
    return sums[0] / sums[1]


def segment_sums(values: Any, segment: Any, n_segments: int) -> Any:
    """The sum of the rows of `values` in each segment."""
    if jnp in (namespace(values), namespace(segment)):
        return jax.ops.segment_sum(values, segment, n_segments)
    ones = np.ones(len(segment), values.dtype), segment, np.arange(len(segment) + 1)
    return scipy.sparse.csc_array(ones, (n_segments, len(segment))) @ values


def group_sums(values: Any, group: Any) -> Any:
    """For each row of `values`, the sum over all rows of the same `group`."""
    return take(segment_sums(values, group, len(values)), group)


def decayed(exponent: Any) -> Any:
    """`exp` of a non-positive array. NumPy's stops short of subnormal numbers, which are slow."""
    xp = namespace(exponent)
    return xp.exp(exponent if xp is jnp else np.maximum(exponent, np.float32(-50)))


def softmax(logits: Any, axis: int = -1) -> Any:
    """`exp(logits)`, scaled to sum to one along `axis`."""
    weights = decayed(logits - logits.max(axis=axis, keepdims=True))
    return weights / weights.sum(axis=axis, keepdims=True)


def log_softmax(logits: Any, axis: int = -1) -> Any:
    """The logarithm of `softmax`."""
    shifted = logits - logits.max(axis=axis, keepdims=True)
    return shifted - namespace(logits).log(decayed(shifted).sum(axis=axis, keepdims=True))


def safe_sqrt(x: Any) -> Any:
    """`sqrt`, with a gradient of zero at zero."""
    return (x != 0) * namespace(x).sqrt(x + (x == 0))


def matmul(left: Any, right: Any) -> Any:
    """`left @ right`: at full precision under tracing, else in NumPy, which compiles nothing."""
    if is_traced(left, right):
        return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)
    left, right = (np.asarray(x) if isinstance(x, jax.Array) else x for x in (left, right))
    return left @ right


def inverse(matrices: Any) -> Any:
    """The inverse of each matrix in the last two axes."""
    if namespace(matrices) is np:
        return np.linalg.inv(matrices)

    def in_turn(matrices: jax.Array) -> jax.Array:
        flat = matrices.reshape(-1, *matrices.shape[-2:])
        return jax.lax.map(jnp.linalg.inv, flat).reshape(matrices.shape)

    # On a CPU a batch waits for XLA's other threads, so several at once can deadlock them all.
    return jax.lax.platform_dependent(matrices, cpu=in_turn, default=jnp.linalg.inv)


def dense(X: Any) -> np.ndarray:
    """`X` as a NumPy array."""
    return X.toarray() if scipy.sparse.issparse(X) else X
