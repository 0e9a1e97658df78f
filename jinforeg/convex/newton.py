"""The average criterion (eq. 5): safeguarded Newton steps, each followed by one sweep."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jinforeg.convex.coarse import PatchGraph, find_patches, join_patches
from jinforeg.convex.hessian import Hessian
from jinforeg.convex.problem import Problem
from jinforeg.numerics import floored

# Solving the Newton system more exactly costs more products than the steps that it saves.
CG_TOLERANCE = 0.1
CG_MAX_ITER = 1000
# One step shrinks no probability by more than exp(-8), so that it can grow back.
MAX_SHRINK = 8.0
SHORTEST_STEP = 1e-4
# Where the optimum is not unique, p may drift for ever after the objective has settled.
PATIENCE = 10


class Optimum(NamedTuple):
    """A solver's result on the cover's points, in the units of the problem that it was given."""

    p: jax.Array
    objective: jax.Array
    gap: jax.Array
    converged: jax.Array
    n_iter: jax.Array


class Trial(NamedTuple):
    """A point along a step."""

    size: jax.Array
    p: jax.Array
    value: jax.Array
    information: jax.Array


class Direction(NamedTuple):
    """A Newton step, and what it says about the error of the point that it starts from."""

    change: jax.Array  # relative to p
    decrement: jax.Array  # the predicted distance from the optimal value
    movement: jax.Array  # the largest predicted change of a probability
    solved: jax.Array


class _State(NamedTuple):
    p: jax.Array
    value: jax.Array
    gradient: jax.Array
    following: Direction
    calm: jax.Array  # steps in a row whose decrement met `tol`
    converged: jax.Array
    n_iter: jax.Array


def patches_of(problem: Problem) -> PatchGraph:
    """Patches of the points that no label holds in place."""
    free, start = problem.labels.free, problem.labels.start
    patch = find_patches(problem.cover, free.any(axis=1) & (free | (start == 0)).all(axis=1))
    return join_patches(problem.cover, problem.coefficient, patch)


def rounding_noise(problem: Problem) -> jax.Array:
    """The information that rounding `p` adds by itself."""
    movable = problem.labels.free.any(axis=1, keepdims=True)
    return problem.degree.sum(where=movable) * (2 * jnp.finfo(problem.degree.dtype).eps) ** 2


def newton_direction(hessian: Hessian, tolerance: float | jax.Array = CG_TOLERANCE) -> Direction:
    """The step that minimises the quadratic model of `hessian`."""
    change, solved = hessian.solve(-hessian.gradient, tolerance, CG_MAX_ITER)
    decrement = jnp.abs(hessian.inner(hessian.gradient, change)) / 2
    return Direction(change, decrement, jnp.abs(hessian.p * change).max(), solved)


def line_search(
    start: Trial,
    direction: Direction,
    noise: jax.Array,
    evaluate: Callable[[jax.Array, jax.Array], Trial],
) -> Trial:
    """Halve the step until the value falls. `evaluate` takes its size and the logits it gives."""
    allowance = 32 * jnp.finfo(start.p.dtype).eps * start.value + noise

    def attempt(last: Trial) -> Trial:
        e = last.size / 2 * direction.change
        # Straight in p, to follow flat valleys, until a probability has halved.
        straight = jnp.maximum(e, -0.5)
        grown = jnp.maximum(jnp.log1p(straight) + e - straight, -MAX_SHRINK)
        return evaluate(last.size / 2, jnp.log(start.p) + grown)

    def too_long(last: Trial) -> jax.Array:
        falls = last.value <= start.value - 1e-2 * last.size * direction.decrement + allowance
        return ~falls & (last.size > SHORTEST_STEP)

    untried = start._replace(size=2 * start.size, value=start.value + jnp.nan)
    return lax.while_loop(too_long, attempt, untried)


def minimise_average(problem: Problem, tol: jax.Array, max_iter: jax.Array) -> Optimum:
    """Step until the decrement is below `tol` times the objective and `p` has stopped moving.

    The loop starts with a step of zero and ends before its last solve, so that the value and the
    gradient are each compiled once.
    """
    patches, noise = patches_of(problem), rounding_noise(problem)

    def evaluate(size: jax.Array, logits: jax.Array) -> Trial:
        p = problem.relax(problem.from_logits(logits), size)
        return Trial(size, p, *problem.value(p))

    def unfinished(state: _State) -> jax.Array:
        return ~state.converged & (state.n_iter < max_iter) & ~jnp.isnan(state.value)

    def advance(state: _State) -> _State:
        taken, blank = state.following, jnp.zeros_like(problem.coefficient)
        _, p, value, _ = line_search(
            Trial(one, state.p, state.value, blank), taken, noise, evaluate
        )
        calm = jnp.where(taken.solved & (taken.decrement <= tol * value + noise), state.calm + 1, 0)
        converged = (calm > 0) & ((taken.movement <= jnp.sqrt(tol) / 2) | (calm >= PATIENCE))
        state = _State(p, value, problem.gradient(p), taken, calm, converged, state.n_iter + 1)
        following = lax.cond(
            unfinished(state),
            lambda: newton_direction(Hessian(problem, p, value, state.gradient, patches)),
            lambda: taken,
        )
        return state._replace(following=following)

    p = floored(problem.labels.start)
    zeros, one, no = jnp.zeros_like(p), jnp.ones((), p.dtype), jnp.array(False)
    rest = Direction(zeros, 0 * one, 0 * one, no)
    first = _State(p, jnp.inf * one, zeros, rest, jnp.int32(0), no, jnp.int32(-1))
    last = lax.while_loop(unfinished, advance, first)
    gap = problem.gap(last.p, last.value, last.gradient)
    return Optimum(last.p, last.value, gap, last.converged, last.n_iter)
