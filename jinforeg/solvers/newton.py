"""The average criterion (eq. 5): safeguarded Newton steps, each followed by one sweep."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jinforeg.objectives.information import floored
from jinforeg.solvers.coarse import find_patches
from jinforeg.solvers.hessian import Hessian
from jinforeg.solvers.problem import Problem

# Solving the Newton system more exactly costs more products than the steps that it saves.
CG_TOLERANCE = 0.1
CG_MAX_ITER = 1000
# One step shrinks no probability by more than exp(-8), so that it can grow back.
MAX_SHRINK = 8.0
SHORTEST_STEP = 1e-4
# Where the optimum is not unique, p may drift for ever after the objective has settled.
PATIENCE = 10


class Step(NamedTuple):
    """A point, and what the Newton step that led to it says about its error."""

    p: jax.Array
    value: jax.Array
    information: jax.Array
    decrement: jax.Array  # the predicted distance from the optimal value; infinite if unknown
    movement: jax.Array  # the largest predicted change of a probability


class Optimum(NamedTuple):
    """A solver's result on the cover's points, in the units of the problem that it was given."""

    p: jax.Array
    gap: jax.Array
    converged: jax.Array
    n_iter: jax.Array


def first_step(problem: Problem) -> tuple[Step, jax.Array]:
    """The feasible start, and the patches for every later step."""
    p = floored(problem.labels.start)
    if problem.labels.budget is not None:
        p = problem.feasible_point(jnp.log(p), jnp.ones_like(problem.degree))
    unknown = jnp.array(jnp.inf, p.dtype)
    return Step(p, *problem.value(p), unknown, unknown), patches_of(problem)


def patches_of(problem: Problem) -> jax.Array:
    """Patches of the points that no label holds in place."""
    free, start = problem.labels.free, problem.labels.start
    return find_patches(problem.cover, free.any(axis=1) & (free | (start == 0)).all(axis=1))


def rounding_noise(problem: Problem) -> jax.Array:
    """The information that rounding `p` adds by itself."""
    movable = problem.labels.free.any(axis=1, keepdims=True)
    return problem.degree.sum(where=movable) * (2 * jnp.finfo(problem.degree.dtype).eps) ** 2


def newton_step(
    problem: Problem,
    p: jax.Array,
    value: jax.Array,
    patch: jax.Array,
    tolerance: Any = CG_TOLERANCE,
) -> Step:
    """One Newton step and one sweep, shortened until the objective falls."""
    hessian = Hessian(problem, p, value, patch)
    change, solved = hessian.solve(-hessian.gradient, tolerance, CG_MAX_ITER)
    decrement = jnp.abs(hessian.inner(hessian.gradient, change)) / 2
    allowance = 32 * jnp.finfo(p.dtype).eps * value + rounding_noise(problem)

    def attempt(state: tuple) -> tuple:
        size = state[0] / 2
        e = size * change
        # Exact in p where it grows, and positive where it shrinks.
        grown = jnp.where(e > 0, jnp.log1p(jnp.abs(e)), jnp.maximum(e, -MAX_SHRINK))
        trial = problem.sweep(problem.from_logits(jnp.log(p) + grown), size)
        return size, trial, *problem.value(trial)

    def too_long(state: tuple) -> jax.Array:
        size, _, reached, _ = state
        falls = reached <= value - 1e-2 * size * decrement + allowance
        return ~falls & (size > SHORTEST_STEP)

    untried = jnp.array(2, p.dtype), p, value + jnp.inf, jnp.zeros_like(problem.coefficient)
    _, moved, lower, information = lax.while_loop(too_long, attempt, untried)
    known = jnp.where(solved, decrement, jnp.inf)
    return Step(moved, lower, information, known, jnp.abs(p * change).max())


def minimise_average(problem: Problem, tol: jax.Array, max_iter: jax.Array) -> Optimum:
    """Step until the decrement is below `tol` times the objective and `p` has stopped moving."""
    start, patch = first_step(problem)
    noise = rounding_noise(problem)

    def converged(step: Step, calm: jax.Array) -> jax.Array:
        return (calm > 0) & ((step.movement <= jnp.sqrt(tol) / 2) | (calm >= PATIENCE))

    def unfinished(state: tuple[Step, jax.Array, jax.Array]) -> jax.Array:
        step, calm, n_iter = state
        return ~converged(step, calm) & (n_iter < max_iter) & jnp.isfinite(step.value)

    def advance(state: tuple[Step, jax.Array, jax.Array]) -> tuple[Step, jax.Array, jax.Array]:
        step, calm, n_iter = state
        step = newton_step(problem, step.p, step.value, patch)
        return step, jnp.where(step.decrement <= tol * step.value + noise, calm + 1, 0), n_iter + 1

    step, calm, n_iter = lax.while_loop(unfinished, advance, (start, jnp.int32(0), jnp.int32(0)))
    return Optimum(step.p, problem.gap(step.p, step.value), converged(step, calm), n_iter)
