"""The first few-label step: eq. 7 where the regulariser is strong, which makes it linear."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinforeg.covers.cover import Cover
from jinforeg.devices import with_spare_classes
from jinforeg.evidence import device_evidence
from jinforeg.few_labels.links import Links, link_points
from jinforeg.numerics import group_sums, normalised, ratio, safe_sqrt, take
from jinforeg.programs import still_wanted
from jinforeg.settings import TUNED
from jinforeg.types import MatrixLike

# Steps between two tests of convergence, each of which costs about one step.
STEPS_PER_TEST = 6
# Exact arithmetic needs at most one step per point; rounding delays that.
MAX_STEPS_PER_POINT = 10
# A gradient replays up to this many rounds of this many tests, keeping the state after each round.
REPLAY_ROUNDS = 32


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
    where they are rare, and as fixed values where they are common. It is differentiable in the
    evidence and, through a soft cover, in the features.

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


def is_valid(cover: Cover, evidence: jax.Array) -> jax.Array:
    """False for what an eager call would have refused. Traced settings mark that with NaN."""
    return jnp.isfinite(cover.weight).all() & jnp.isfinite(evidence).all() & evidence.any()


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
    spread = safe_sqrt(ratio((mass * u**2).sum(axis=0), mass.sum(axis=0)))
    return Propagation(ratio(u, spread[None, :]), converged, n_iter), totals > 0


@jax.jit
def _propagate(cover: Cover, evidence: jax.Array) -> Propagation:
    votes = with_spare_classes(point_votes(cover, evidence))
    result, possible = potentials(link_points(cover), votes)
    scores = jnp.where(possible, result.scores, -jnp.inf)[:, : evidence.shape[1]]
    converged = result.converged & is_valid(cover, evidence)
    return result._replace(scores=take(scores, cover.rows.point), converged=converged)


class _Progress(NamedTuple):
    inner: tuple[jax.Array, ...]  # solution, residual, direction, the residual's size
    n_iter: jax.Array
    touched: jax.Array  # the mass that evidence has got to
    hops: jax.Array  # the steps that it took to cross the cover
    done: jax.Array


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.vdot(a, b, precision=lax.Precision.HIGHEST)


def _start(source: jax.Array) -> tuple[jax.Array, ...]:
    return jnp.zeros_like(source), source, jnp.zeros_like(source), jnp.ones((), source.dtype)


def _steps(links: Links, count: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """The conjugate-gradient steps between two tests, with the diagonal as preconditioner."""
    # A point with no link has degree 1 and no source, so it stays at zero.
    diagonal = links.degree[:, None] + count

    def step(_: Any, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        u, residual, direction, previous_size = state
        scaled = residual / diagonal
        size = _dot(residual, scaled)
        # Steps on rounding alone change no value, but would swamp the gradient.
        size *= size > jnp.finfo(size.dtype).eps ** 1.5
        direction = scaled + ratio(size, previous_size) * direction
        image = diagonal * direction - links.sums(direction)
        length = ratio(size, jnp.where(size > 0, _dot(direction, image), 1))
        return u + length * direction, residual - length * image, direction, size

    return lax.fori_loop(0, STEPS_PER_TEST, step, state)


@jax.custom_jvp
def _conjugate_gradients(
    links: Links, count: jax.Array, source: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Solve `(L + diag(count)) u = source`, with all classes as one vector."""
    max_steps = min(MAX_STEPS_PER_POINT * len(source), jnp.iinfo(jnp.int32).max // 2)

    def variation(u: jax.Array) -> jax.Array:
        return jnp.abs(u - jnp.matmul(links.mass, u, precision=lax.Precision.HIGHEST)[None, :])

    def advance(state: _Progress) -> _Progress:
        inner = _steps(links, count, state.inner)
        u, n_iter = inner[0], state.n_iter + STEPS_PER_TEST
        steps = n_iter.astype(u.dtype)
        change = variation(u - state.inner[0]) * steps / STEPS_PER_TEST
        settled = (links.mass[:, None] * (change - TUNED.settled_change * variation(u))).sum() <= 0
        touched = _dot(links.mass, jnp.sign(jnp.abs(u).sum(axis=1)))
        crossing = (
            touched - state.touched
        ) * steps / STEPS_PER_TEST > TUNED.crossing_growth * touched
        hops = jnp.where(crossing, steps, state.hops)
        enough = steps >= 4 * TUNED.few_hops * jnp.maximum(hops / TUNED.few_hops, 1) ** 3
        return _Progress(inner, n_iter, touched, hops, (settled & ~crossing) | enough)

    def unfinished(state: _Progress) -> jax.Array:
        return ~state.done & (state.n_iter < max_steps) & still_wanted(links.ticket, state.n_iter)

    zero = jnp.zeros((), source.dtype)
    start = _Progress(_start(source), jnp.int32(0), zero, zero, jnp.array(False))
    end = lax.while_loop(unfinished, advance, start)
    return end.inner[0], end.done & jnp.isfinite(end.inner[3]), end.n_iter


@_conjugate_gradients.defjvp
def _replay(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Differentiate the steps that were taken, since they stop short of the exact solution."""
    result = _conjugate_gradients(*lax.stop_gradient(primals))
    n_tests = result[2] // STEPS_PER_TEST

    def replayed(links: Links, count: jax.Array, source: jax.Array) -> jax.Array:
        def run(size: int, state: Any, first: jax.Array) -> tuple[Any, None]:
            def advance(state: Any) -> Any:
                if size == 1:
                    return _steps(links, count, state)
                inner = functools.partial(run, size // REPLAY_ROUNDS)
                firsts = first + size // REPLAY_ROUNDS * jnp.arange(REPLAY_ROUNDS)
                return lax.scan(jax.checkpoint(inner), state, firsts)[0]

            return lax.cond(first < n_tests, advance, lambda state: state, state), None

        u = run(REPLAY_ROUNDS**2, _start(source), jnp.int32(0))[0][0]
        return u * jnp.where(n_tests <= REPLAY_ROUNDS**2, 1, jnp.nan)

    discrete = np.zeros((), jax.dtypes.float0)
    return result, (jax.jvp(replayed, primals, tangents)[1], discrete, discrete)
