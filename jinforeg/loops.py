"""Control flow that JAX compiles for its own arrays, and that Python runs for NumPy's.

Dense models spend their time in matrix products, which NumPy does as fast as XLA on a CPU, without
the second or two that each new shape takes to compile. Written with these, they run either way.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from jinforeg.threads import in_threads, stop_if_interrupted
from jinforeg.types import T

# Rows in a block: enough for fast matrix products, and on a device to fill it.
HOST_BLOCK, DEVICE_BLOCK = 2048, 65_536


def in_jax(*trees: Any) -> bool:
    """Whether any leaf is a JAX array, traced or not."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees))


def while_loop(unfinished: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`."""
    if in_jax(state):
        return lax.while_loop(unfinished, step, state)
    while unfinished(state):
        stop_if_interrupted()
        state = step(state)
    return state


def repeat(count: int, step: Callable[[Any, T], T], state: T) -> T:
    """`lax.fori_loop` from zero."""
    if in_jax(state):
        return lax.fori_loop(0, count, step, state)
    for index in range(count):
        state = step(index, state)
    return state


def where_needed(needed: Any, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `needed`, else `otherwise`, which has the same shapes."""
    if in_jax(needed):
        return lax.cond(needed, compute, lambda: otherwise)
    return compute() if needed else otherwise


def chosen(condition: Any, first: T, second: T) -> T:
    """One of two pytrees of the same shapes."""
    if in_jax(condition):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)
    return first if condition else second


def stacked(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function` of each leading slice of the arrays, stacked. JAX runs them at once."""
    if in_jax(arrays):
        return jax.vmap(function)(*arrays)
    return np.stack([function(*parts) for parts in zip(*arrays, strict=True)])


def updated(array: Any, index: Any, values: Any) -> Any:
    """`array` with `values` at `index`. NumPy writes in place."""
    if in_jax(array):
        return array.at[index].set(values)
    array[index] = values
    return array


def over_blocks(function: Callable[[Any], Any], rows: Any) -> Any:
    """`function(rows)` for a vector of indices, in blocks whose temporary arrays stay small."""
    if in_jax(rows):
        if len(rows) <= DEVICE_BLOCK:
            return function(rows)
        blocks = jnp.pad(rows, (0, -len(rows) % DEVICE_BLOCK)).reshape(-1, DEVICE_BLOCK)
        return lax.collapse(lax.map(function, blocks), 0, 2)[: len(rows)]
    if len(rows) <= HOST_BLOCK:
        return function(rows)
    parts = in_threads(function, np.array_split(rows, -(-len(rows) // HOST_BLOCK)))
    return scipy.sparse.vstack(parts) if scipy.sparse.issparse(parts[0]) else np.concatenate(parts)
