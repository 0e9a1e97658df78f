"""The first few-label step: eq. 7 where the regulariser is strong, which makes it linear."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jinforeg.covers.cover import Cover
from jinforeg.devices import with_spare_classes
from jinforeg.evidence import device_evidence
from jinforeg.few_labels.links import Links, link_points
from jinforeg.numerics import group_sums, normalised, ratio, take
from jinforeg.types import MatrixLike

# Stop when doubling the steps, at the present rate, would change the solution by this part of
# itself. A residual norm would stop while evidence is still travelling down a long chain.
SETTLED_CHANGE = 0.1
# Where evidence crosses the whole cover in T hops, 48 max(1, T / 12)^3 steps are enough. That binds
# only in many dimensions, where later steps fit stray clumps and leave accuracy as it is.
ENOUGH_STEPS, FEW_HOPS = 48, 12
# Evidence is still crossing while doubling the steps would reach this much more mass.
CROSSING_GROWTH = 0.1
# Steps between two tests of convergence, each of which costs about one step.
STEPS_PER_TEST = 6
# Exact arithmetic needs at most one step per point; rounding delays that.
MAX_STEPS_PER_POINT = 10


class Propagation(NamedTuple):
    """Class scores, and the status of the linear solve behind them.

    Attributes:
        scores: Standardised scores `(n, K)`; -inf for a class with no evidence within reach.
        converged: Whether the stopping rule was met.
        n_iter: The steps taken.
    """

    scores: jax.Array
    converged: jax.Array
    n_iter: jax.Array


def propagate(cover: Cover, y: MatrixLike, *, n_classes: int | None = None) -> Propagation:
    """Spread evidence over a cover by the large-`strength` limit of eq. 7.

    It solves `(L + M) u = M y`, where `L` is the Laplacian of the cover's links and `M` counts
    each point's labels. With few labels `u` is a noisy constant plus a small useful part, so
    each class's scores are centred and scaled to unit variance. Labels then act as equal sources
    where they are rare, and as fixed values where they are common.

    Args:
        cover: The regions over `n` rows, such as `knn_cover(X)`.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        n_classes: `K`, if `y` is a traced label vector or its last class has no label.

    Returns:
        A score for each row and class.

    >>> from jinforeg.covers.knn import knn_cover
    >>> cover = knn_cover([[0.0], [1.0], [2.5], [3.5]], k=2)
    >>> propagate(cover, [0, -1, -1, 1]).scores.argmax(axis=1).tolist()
    [0, 0, 1, 1]
    """
    return _propagate(cover, device_evidence(y, n_classes, cover.n_rows))


def point_votes(cover: Cover, evidence: jax.Array) -> jax.Array:
    """The evidence of each point's rows, added up."""
    return jax.ops.segment_sum(evidence.astype(cover.mass.dtype), cover.rows.point, len(cover.mass))


def potentials(links: Links, votes: jax.Array) -> tuple[Propagation, jax.Array]:
    """`propagate` on points, and which classes each point is connected to."""
    n_classes = votes.shape[1]
    totals = group_sums(votes, links.component)
    count = votes.sum(axis=1, keepdims=True)
    # Without its mean label, a component of one class has nothing left to solve.
    source = votes - count * normalised(totals)
    u, converged, n_iter = _conjugate_gradients(links, count, source)

    weight = links.degree[:, None] * (links.mass > 0)[:, None]
    sums = group_sums(jnp.hstack([weight * u, weight]), links.component)
    u -= ratio(sums[:, :n_classes], sums[:, n_classes:])
    mass = links.mass[:, None] * (u != 0)
    spread = jnp.sqrt(ratio((mass * u**2).sum(axis=0), mass.sum(axis=0)))
    return Propagation(ratio(u, spread[None, :]), converged, n_iter), totals > 0


@jax.jit
def _propagate(cover: Cover, evidence: jax.Array) -> Propagation:
    votes = with_spare_classes(point_votes(cover, evidence))
    result, possible = potentials(link_points(cover), votes)
    scores = jnp.where(possible, result.scores, -jnp.inf)[:, : evidence.shape[1]]
    return result._replace(scores=take(scores, cover.rows.point))


class _Progress(NamedTuple):
    inner: tuple[jax.Array, ...]  # solution, residual, direction, the residual's size
    n_iter: jax.Array
    touched: jax.Array  # the mass that evidence has got to
    hops: jax.Array  # the steps that it took to cross the cover
    done: jax.Array


def _conjugate_gradients(
    links: Links, count: jax.Array, source: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Solve `(L + diag(count)) u = source`, with all classes as one vector."""
    # A point with no link has degree 1 and no source, so it stays at zero.
    diagonal = links.degree[:, None] + count
    max_steps = min(MAX_STEPS_PER_POINT * len(source), jnp.iinfo(jnp.int32).max // 2)

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.vdot(a, b, precision=lax.Precision.HIGHEST)

    def step(_: Any, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        u, residual, direction, previous_size = state
        scaled = residual / diagonal
        size = dot(residual, scaled)
        direction = scaled + ratio(size, previous_size) * direction
        image = diagonal * direction - links.sums(direction)
        length = ratio(size, dot(direction, image))
        return u + length * direction, residual - length * image, direction, size

    def variation(u: jax.Array) -> jax.Array:
        return jnp.abs(u - jnp.matmul(links.mass, u, precision=lax.Precision.HIGHEST)[None, :])

    def advance(state: _Progress) -> _Progress:
        inner = lax.fori_loop(0, STEPS_PER_TEST, step, state.inner)
        u, n_iter = inner[0], state.n_iter + STEPS_PER_TEST
        steps = n_iter.astype(u.dtype)
        change = variation(u - state.inner[0]) * steps / STEPS_PER_TEST
        settled = (links.mass[:, None] * (change - SETTLED_CHANGE * variation(u))).sum() <= 0
        touched = dot(links.mass, jnp.sign(jnp.abs(u).sum(axis=1)))
        crossing = (touched - state.touched) * steps / STEPS_PER_TEST > CROSSING_GROWTH * touched
        hops = jnp.where(crossing, steps, state.hops)
        enough = steps >= ENOUGH_STEPS * jnp.maximum(hops / FEW_HOPS, 1) ** 3
        return _Progress(inner, n_iter, touched, hops, (settled & ~crossing) | enough)

    zero, one = jnp.zeros_like(source), jnp.ones((), source.dtype)
    start = _Progress((zero, source, zero, one), jnp.int32(0), 0 * one, 0 * one, jnp.array(False))
    end = lax.while_loop(lambda state: ~state.done & (state.n_iter < max_steps), advance, start)
    return end.inner[0], end.done & jnp.isfinite(end.inner[3]), end.n_iter
