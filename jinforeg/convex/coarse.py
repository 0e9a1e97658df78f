"""The coarse level of a two-level preconditioner, by aggregation as in algebraic multigrid.

A diagonal preconditioner leaves the smooth modes of a long, thin cover, and conjugate gradients
then need as many steps as the cover is long. So points are grouped into connected patches
(aggregates). With `R` the matrix that sums over each patch, and `L` a graph Laplacian that
approximates the Hessian, the correction for a residual `r` is

    R' (R L R' + diagonal shift)^-1 R r.

The coarse matrix is small and dense, and is inverted by a Cholesky factorisation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from jinforeg.covers.cover import Cover
from jinforeg.numerics import take

# A region's variance is about this times its mean squared difference from one member.
STAR_FACTOR = 0.6


def patch_count(n_points: int) -> int:
    """As many patches as keep their dense inverse cheaper than a few sparse products."""
    return int(min(max(n_points // 16, 32), max(2 * n_points**0.5, 256), 1024))


def find_patches(cover: Cover, movable: jax.Array) -> jax.Array:
    """Grow patches breadth first from spaced seeds. Fixed points get the index after the last."""
    n_points = len(movable)
    count = patch_count(n_points)
    place = jnp.cumsum(movable, dtype=jnp.int32) - 1
    spacing = jnp.maximum(-(-(place[-1] + 1) // count), 1)
    seeds = jnp.where(movable & (place % spacing == 0), place // spacing, count)

    def grow(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        patch = state[0]
        grown = jnp.where(movable & (patch == count), cover.least_nearby(patch), patch)
        return grown, (grown != patch).any()

    return lax.while_loop(lambda state: state[1], grow, (seeds, jnp.array(True)))[0]


class CoarseSolve(NamedTuple):
    """The inverse of the cover's Laplacian on functions that are constant on each patch."""

    patch: jax.Array
    inverse: jax.Array  # with a last row and column of zeros, for points in no patch

    def __call__(self, residual: jax.Array) -> jax.Array:
        sums = jax.ops.segment_sum(
            residual, self.patch, len(self.inverse), mode="promise_in_bounds"
        )
        return take(jnp.matmul(self.inverse, sums, precision=lax.Precision.HIGHEST), self.patch)


class PatchGraph(NamedTuple):
    """Each point's patch, and how strongly the regions join each pair of patches."""

    patch: jax.Array
    links: jax.Array


def join_patches(cover: Cover, coefficient: jax.Array, patch: jax.Array) -> PatchGraph:
    """The off-diagonal of `R L R'`, with each region as a star graph on its heaviest member."""
    count, members = patch_count(len(patch)), cover.members
    member_patch = take(patch, members.index)
    heaviest = cover.weight[:, : members.n_rows].argmax(axis=0)
    hub = jnp.take_along_axis(member_patch[:, : members.n_rows], heaviest[None, :], axis=0)[0]
    pair = members.per_line(hub)[None, :] * (count + 1) + member_patch
    strength = STAR_FACTOR * members.per_line(coefficient)[None, :] * cover.weight
    links = jax.ops.segment_sum(strength.ravel(), pair.ravel(), (count + 1) ** 2)
    links = links.reshape(count + 1, count + 1)
    return PatchGraph(patch, (links + links.T) * (1 - jnp.eye(count + 1, dtype=links.dtype)))


def coarse_solve(graph: PatchGraph, anchoring: jax.Array) -> CoarseSolve:
    """Factor the patches' Laplacian, with `anchoring` added on each point's diagonal."""
    (patch, links), count = graph, len(graph.links) - 1
    identity = jnp.eye(count + 1, dtype=links.dtype)
    diagonal = links.sum(axis=1) + jax.ops.segment_sum(anchoring, patch, count + 1)
    used = (diagonal > 0) & (jnp.arange(count + 1) < count)
    scale = jnp.where(used, lax.rsqrt(diagonal), 0)
    scale = scale[:, None] * scale[None, :]
    # The margin keeps the factorisation positive definite under rounding.
    laplacian = (1 + 16 * jnp.finfo(links.dtype).eps) * identity - scale * links
    factor = jnp.linalg.cholesky(laplacian, symmetrize_input=False)
    return CoarseSolve(patch, scale * jax.scipy.linalg.cho_solve((factor, True), identity))
