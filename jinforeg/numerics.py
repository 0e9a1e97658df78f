"""Arithmetic that every method shares. It runs in NumPy on host arrays, and else in JAX."""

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
    """NumPy for a host array, else JAX. Work done once on the host needs no compilation."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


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


def normalised(weights: Any) -> Any:
    """`weights` scaled to sum to one along the last axis; zeros stay zeros."""
    return ratio(weights, weights.sum(axis=-1, keepdims=True))


def group_sums(values: jax.Array, group: jax.Array) -> jax.Array:
    """For each row of `values`, the sum over all rows of the same `group`."""
    return take(jax.ops.segment_sum(values, group, len(values)), group)


def matmul(left: Any, right: Any) -> Any:
    """`left @ right`: at full precision under tracing, else in NumPy, which compiles nothing."""
    if is_traced(left, right):
        return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)
    left, right = jax.device_get((left, right))
    return left @ right


def dense(X: Any) -> np.ndarray:
    """`X` as a NumPy array."""
    return X.toarray() if scipy.sparse.issparse(X) else X
