"""Exact neighbour search by blocked matrix products, on whatever device JAX uses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinforeg.padding import pad_rows, padded_size

# The best k points lie in the k groups with the best maxima, so `top_k` sees few values.
GROUP = 64
# Scores held at once: 64 MB in float32.
BLOCK_SCORES = 1 << 24


def search_on_device(queries: np.ndarray, points: np.ndarray, k: int) -> np.ndarray:
    """The indices of the `k` nearest points to each query, for centred float32 input."""
    size = padded_size(len(points))
    offset = pad_rows(-0.5 * np.einsum("ij,ij->i", points, points), size, -np.inf)
    on_device = jax.device_put((pad_rows(points, size), offset))
    step = min(max(BLOCK_SCORES // size, 8), 1024)
    padded = pad_rows(queries, -(-len(queries) // step) * step)
    found = [
        nearest_block(padded[s : s + step], *on_device, k) for s in range(0, len(padded), step)
    ]
    return np.concatenate(jax.device_get(found))[: len(queries)]


@functools.partial(jax.jit, static_argnames="k")
def nearest_block(queries: jax.Array, points: jax.Array, offset: jax.Array, k: int) -> jax.Array:
    """The `k` points with the highest `x.q + offset` for each query."""
    scores = jnp.matmul(queries, points.T, precision=lax.Precision.HIGHEST) + offset[None, :]
    scores = scores.reshape(len(queries), -1, GROUP)
    groups = lax.top_k(scores.max(axis=2), min(k, scores.shape[1]))[1]
    shortlist = jnp.take_along_axis(scores, groups[:, :, None], axis=1)
    best = lax.top_k(shortlist.reshape(len(queries), -1), k)[1]
    return jnp.take_along_axis(groups, best // GROUP, axis=1) * GROUP + best % GROUP
