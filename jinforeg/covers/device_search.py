"""Exact neighbour search as a pure function, on whatever device JAX uses."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jinforeg.numerics import ratio, take

# The best k points lie in the k groups with the best minima, so `top_k` sees few values.
GROUP, TOP_K_COLUMNS = 64, 2048
# Scores held at once, and the most queries in a block: enough to fill an accelerator.
BLOCK_SCORES, BLOCK_QUERIES = 1 << 29, 4096
# Differences of coordinates taken at once. A search with no more than this needs no products.
BLOCK_GAPS, FEW_QUERIES = 1 << 27, 8
# Up to this many features, differences cost no more than writing out a product's scores.
FEW_FEATURES = 8
# Candidates beyond k, among which exact distances settle float16's errors.
SPARE_CANDIDATES = 6
# Rows are drawn in to this many times the data's scale, so that squares fit in float16.
FARTHEST = 100.0
HALF_ROUNDING, SUM_ROUNDING = 2.0**-11, 2.0**-19
# Rows enough for a centre and a scale.
FRAME_ROWS = 64


@functools.partial(jax.jit, static_argnames="k")
def nearest(
    queries: jax.Array, points: jax.Array, valid: jax.Array, k: int, wanted: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """The `k` nearest valid points to each query. Ties go to the lower index.

    Large searches take candidates from float16 products, and rank them by differences. A query
    for which rounding could have hidden a neighbour is searched again by differences alone.

    Args:
        queries: `(m, d)`.
        points: `(n, d)`, with `n >= k`.
        valid: Which points may be found `(n,)`.
        k: The neighbours wanted, a Python integer.
        wanted: Which queries are not padding `(m,)`. The others' answers may be inexact.

    Returns:
        Indices and squared distances `(m, k)`, nearest first and without gradients. A distance is
        infinite if it overflows, or if too few points are valid; its index is still below `n`.

    >>> points = jnp.array([[0.0], [1.0], [3.0]])
    >>> nearest(jnp.array([[2.5]]), points, jnp.array([True, True, False]), 1)[0].tolist()
    [[1]]
    """
    queries, points = lax.stop_gradient((queries, points))
    (n_queries, n_features), n_points = queries.shape, len(points)
    spare = -n_points % GROUP
    points, valid = jnp.pad(points, ((0, spare), (0, 0))), jnp.pad(valid, (0, spare))
    step = min(max(BLOCK_GAPS // points.size, FEW_QUERIES), BLOCK_QUERIES, n_queries)
    exactly = functools.partial(nearest_block, points=points, valid=valid, k=k)
    if n_features <= FEW_FEATURES or step == n_queries or k + SPARE_CANDIDATES > n_points:
        indices, squared = _in_blocks(exactly, step, queries)
        return jnp.minimum(indices, n_points - 1), squared

    def search_again(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        done, indices, squared = state
        rows = lax.dynamic_slice_in_dim(unsure_first, done, step)
        found = exactly(take(queries, rows))
        return done + step, indices.at[rows].set(found[0]), squared.at[rows].set(found[1])

    indices, squared, sure = _from_products(queries, points, valid, k)
    sure = sure if wanted is None else sure | ~wanted
    unsure_first, n_unsure = jnp.argsort(sure), (~sure).sum()
    start: tuple[jax.Array, ...] = jnp.int32(0), indices, squared
    _, indices, squared = lax.while_loop(lambda state: state[0] < n_unsure, search_again, start)
    return jnp.minimum(indices, n_points - 1), squared


def nearest_block(
    queries: jax.Array, points: jax.Array, valid: jax.Array, k: int
) -> tuple[jax.Array, jax.Array]:
    """`nearest` for a few queries, from differences."""
    return _least(all_distances(queries, points, valid), k)


def all_distances(queries: jax.Array, points: jax.Array, valid: jax.Array) -> jax.Array:
    """Squared distances `(m, n)`; infinite to points that are not valid."""
    return jnp.where(valid[None, :], ((queries[:, None] - points[None]) ** 2).sum(axis=2), jnp.inf)


def frame(points: jax.Array, valid: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A centre `(1, d)` of the valid points that no outlier moves, and their squared scale."""
    count = jnp.cumsum(valid)
    nth = (jnp.arange(FRAME_ROWS) + 0.5) / FRAME_ROWS * count[-1]
    sample = take(points, (count[None, :] > nth[:, None]).argmax(axis=1))
    centre = jnp.sort(sample, axis=0)[FRAME_ROWS // 2][None, :]
    spread = jnp.sort(((sample - centre) ** 2).sum(axis=1))
    typical = spread[(FRAME_ROWS + (spread == 0).sum() - 1) // 2]
    return centre, jnp.where(typical > 0, typical, 1)


def _from_products(
    queries: jax.Array, points: jax.Array, valid: jax.Array, k: int
) -> tuple[jax.Array, ...]:
    """Likely neighbours, and whether each query is sure of them."""
    centre, squared_scale = frame(points, valid)

    def narrowed(X: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Drawing rows in lengthens no distance, so the test below still holds.
        X = jnp.clip((X - centre) * lax.rsqrt(squared_scale), -1e15, 1e15)
        X *= jnp.minimum(ratio(FARTHEST, jnp.sqrt((X * X).sum(axis=1))), 1)[:, None]
        X = lax.reduce_precision(X, exponent_bits=5, mantissa_bits=10)
        return X, (X * X).sum(axis=1)

    def side(X: jax.Array, norm: jax.Array, first: bool) -> jax.Array:
        # Both squared norms ride in the product, each in two parts, so that a score is small, and
        # precise, where it matters.
        high, one = lax.reduce_precision(norm, exponent_bits=5, mantissa_bits=10), jnp.ones(len(X))
        parts = [high, norm - high, one, one] if first else [one, one, high, norm - high]
        X = jnp.column_stack([X, *parts]).astype(jnp.float16)
        return jnp.pad(X, ((0, 0), (0, -X.shape[1] % 16)))

    X, norm = narrowed(jnp.where(valid[:, None], points, centre))
    right = side(X, jnp.where(valid, norm, 5 * FARTHEST**2), first=False)

    def search(block: jax.Array) -> tuple[jax.Array, ...]:
        near, norm = narrowed(block)
        left = side(-2 * near, norm, first=True)
        scores = jnp.matmul(left, right.T, precision=lax.Precision.HIGHEST)
        found, rough = _least(scores, k + SPARE_CANDIDATES)
        squared = ((take(points, found) - block[:, None]) ** 2).sum(axis=2)
        squared = jnp.where(take(valid, found), squared, jnp.inf)
        squared, found = lax.sort((squared, found), num_keys=2)
        # No point that was left out has a lower score than the last candidate.
        last = jnp.maximum(rough[:, -1].astype(norm.dtype), 0)
        error = HALF_ROUNDING * (2 * last + 4 * jnp.abs(near).max(axis=1) * jnp.sqrt(last))
        error += SUM_ROUNDING * (norm + 1)
        return found[:, :k], squared[:, :k], squared[:, k - 1] < (last - error) * squared_scale

    step = min(1 << max(BLOCK_SCORES // len(points), 8).bit_length() - 1, BLOCK_QUERIES)
    return _in_blocks(search, min(step, len(queries)), queries)


def _in_blocks(function: Callable, step: int, rows: jax.Array) -> Any:
    if step == len(rows):
        return function(rows)
    padded = jnp.pad(rows, ((0, -len(rows) % step), (0, 0)))
    results = lax.map(function, padded.reshape(-1, step, rows.shape[1]))
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[: len(rows)], results)


def _least(scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The columns and values of each row's `count` least scores, in order."""
    if scores.shape[1] <= max(TOP_K_COLUMNS, 2 * count * GROUP):
        return _top(scores, count)
    scores = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % GROUP)), constant_values=jnp.inf)
    grouped = scores.reshape(len(scores), -1, GROUP)
    groups = jnp.sort(_least(grouped.min(axis=2), count)[0], axis=1)
    shortlist = jnp.take_along_axis(grouped, groups[:, :, None], axis=1, mode="promise_in_bounds")
    best, values = _top(shortlist.reshape(len(scores), -1), count)
    return jnp.take_along_axis(groups, best // GROUP, axis=1) * GROUP + best % GROUP, values


def _top(scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    # A CPU has a fast `top_k` for float32 only.
    values, columns = lax.top_k(-scores.astype(jnp.promote_types(scores.dtype, "float32")), count)
    return columns, -values
