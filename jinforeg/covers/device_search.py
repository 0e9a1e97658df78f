"""Exact neighbour search by blocked matrix products, on whatever device JAX uses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinforeg.devices import on_cpu, pad_rows, padded_size

# The best k points lie in the k groups with the best maxima, so `top_k` sees few values.
GROUP = 64
# Scores held at once, in float32: 64 MB on a CPU, and 1 GB where it takes that to fill the device.
BLOCK_SCORES = {"cpu": 1 << 24, "accelerator": 1 << 28}


class DeviceSearch:
    """A search over centred float32 points, which stay on the device."""

    def __init__(self, points: np.ndarray) -> None:
        size = padded_size(len(points))
        offset = pad_rows(-0.5 * np.einsum("ij,ij->i", points, points), size, -np.inf)
        self.arrays = jax.device_put((pad_rows(points, size), offset))
        held = BLOCK_SCORES["cpu" if on_cpu() else "accelerator"]
        self.step = min(1 << max(held // size, 8).bit_length() - 1, 4096)

    def __call__(self, queries: np.ndarray, k: int) -> np.ndarray:
        """The indices of the `k` nearest points to each query."""
        padded = pad_rows(queries, -(-len(queries) // self.step) * self.step)
        blocks = padded.reshape(-1, self.step, queries.shape[1])
        found = [nearest_block(block, *self.arrays, k) for block in blocks]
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
