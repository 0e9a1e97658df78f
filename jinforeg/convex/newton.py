"""The average criterion (eq. 5): safeguarded Newton steps, each followed by one sweep."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jinforeg.convex.coarse import PatchGraph, find_patches, join_patches
from jinforeg.convex.hessian import Hessian, Search
from jinforeg.convex.problem import Problem

# Solving the Newton system more exactly costs more products than the steps that it saves.
CG_TOLERANCE = 0.1
CG_MAX_ITER = 1000
# One step shrinks no probability by more than exp(-8), so that it can grow back.
MAX_SHRINK = 8.0
SHORTEST_STEP = 1e-4
# Where the optimum is not unique, p may drift for ever after the objective has settled.
PATIENCE, MAX_DRIFT = 30, 1e-3
# The work of a step beside its linear solve, in iterations of that solve.
STEP_WORK = 20
# A probability that grows by this factor in a step is not still, however small it is.
STILL_GROWTH = 1.5


class Optimum(NamedTuple):
    """A solver's result on the cover's points, in the units of the problem that it was given."""

    p: jax.Array
    objective: jax.Array
    gap: jax.Array
    information: jax.Array
    multiplier: jax.Array  # of the budget


class Limits(NamedTuple):
    """When a solver stops."""

    tol: jax.Array
    max_iter: jax.Array
    work: jax.Array  # the iterations of conjugate gradients, or their like, left to this call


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
    search: Search

    @classmethod
    def blank(cls, p: jax.Array, pending: bool) -> "Direction":
        zero = jnp.zeros((), p.dtype)
        return cls(jnp.zeros_like(p), zero, zero, Search.blank(p, pending))

    @property
    def solved(self) -> jax.Array:
        return ~self.search.going & (self.search.steps > 0)

    @property
    def pending(self) -> jax.Array:
        """Whether the work ran out before the linear solve had ended."""
        return self.search.going & (self.search.steps < CG_MAX_ITER)


class State(NamedTuple):
    """What one step hands to the next."""

    p: jax.Array
    value: jax.Array
    information: jax.Array
    gradient: jax.Array
    following: Direction
    movement: jax.Array  # `movement_of` the last step
    calm: jax.Array  # steps in a row whose decrement met `tol`
    converged: jax.Array
    n_iter: jax.Array


def select(condition: jax.Array, chosen: Any, other: Any) -> Any:
    """`jnp.where` for pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def drifts(calm: jax.Array, movement: jax.Array, tol: jax.Array) -> jax.Array:
    """Whether `p` only drifts. Points that weigh little may still be on their way."""
    return (calm >= PATIENCE) & (movement <= jnp.maximum(MAX_DRIFT, jnp.sqrt(tol) / 25))


def movement_of(step: Direction, old: jax.Array, new: jax.Array) -> jax.Array:
    """The step's own, or 1 if a class is coming back from nothing, which is slow at first."""
    grows = (new > STILL_GROWTH * old + jnp.finfo(old.dtype).eps ** 2).any()
    return jnp.where(grows, 1, step.movement)


def patches_of(problem: Problem) -> PatchGraph:
    """Patches of the points that no label holds in place."""
    free, start = problem.labels.free, problem.labels.start
    patch = find_patches(problem.cover, free.any(axis=1) & (free | (start == 0)).all(axis=1))
    return join_patches(problem.cover, problem.coefficient, patch)


def rounding_noise(problem: Problem) -> jax.Array:
    """The information that rounding `p` adds by itself."""
    movable = problem.labels.free.any(axis=1, keepdims=True)
    return problem.degree.sum(where=movable) * (2 * jnp.finfo(problem.degree.dtype).eps) ** 2


def newton_direction(
    hessian: Hessian,
    last: Direction,
    work: jax.Array,
    tolerance: ArrayLike,
    stiff: ArrayLike = False,
) -> tuple[Direction, jax.Array]:
    """The step that minimises the quadratic model of `hessian`, and the `work` that is left.

    If the `last` one is pending, this goes on with it.
    """
    search = select(last.pending, last.search, Search.blank(hessian.p, True))
    limit = jnp.minimum(search.steps + work, CG_MAX_ITER)
    change, found = hessian.solve(-hessian.gradient, tolerance, limit, search, stiff)
    decrement = jnp.abs(hessian.inner(hessian.gradient, change)) / 2
    direction = Direction(change, decrement, jnp.abs(hessian.p * change).max(), found)
    return direction, work - (found.steps - search.steps) - STEP_WORK


def line_search(
    start: Trial,
    direction: Direction,
    noise: jax.Array,
    evaluate: Callable[[jax.Array, jax.Array], Trial],
) -> Trial:
    """Halve the step until the value falls. `evaluate` takes its size and the logits it gives."""
    allowance = 32 * jnp.finfo(start.p.dtype).eps * jnp.abs(start.value) + noise

    def attempt(last: Trial) -> Trial:
        e = last.size / 2 * direction.change
        # Straight in p, to follow flat valleys, until a probability has halved.
        straight = jnp.maximum(e, -0.5)
        grown = jnp.maximum(jnp.log1p(straight) + e - straight, -MAX_SHRINK)
        return evaluate(last.size / 2, jnp.log(start.p) + grown)

    def too_long(last: Trial) -> jax.Array:
        falls = last.value <= start.value - 1e-2 * last.size * direction.decrement + allowance
        untried = last.size > start.size
        return (untried | ~falls) & (last.size > SHORTEST_STEP) & ~direction.pending

    return lax.while_loop(too_long, attempt, start._replace(size=2 * start.size))


def first_state(p: jax.Array, coefficient: jax.Array) -> State:
    """A state whose next step is zero, so that the value and the gradient are compiled once."""
    far, rest = jnp.full((), jnp.inf, p.dtype), Direction.blank(p, pending=False)
    blanks = jnp.zeros_like(coefficient), jnp.zeros_like(p)
    return State(p, far, *blanks, rest, far, jnp.int32(0), jnp.array(False), jnp.int32(-1))


def restarted(state: State, p: jax.Array) -> State:
    """The first state for a slightly different problem."""
    return first_state(p, state.information)


def minimise(problem: Problem, state: State, limits: Limits) -> tuple[State, Optimum, jax.Array]:
    """Step until the decrement is below `tol` times the objective and `p` has stopped moving."""
    patches, rounding, stiff = patches_of(problem), rounding_noise(problem), problem.is_stiff
    tol, eps = limits.tol, jnp.finfo(state.p.dtype).eps
    relax = problem.relax if problem.penalty is None else problem.relax_small_entries

    def evaluate(size: jax.Array, logits: jax.Array) -> Trial:
        p = relax(problem.from_logits(logits), size)
        return Trial(size, p, *problem.value(p))

    def unfinished(state: State) -> jax.Array:
        return ~state.converged & (state.n_iter < limits.max_iter) & ~jnp.isnan(state.value)

    def advance(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        old, work = carry
        taken, extra = old.following, problem.penalty_size(old.p)
        start = Trial(jnp.ones_like(old.value), old.p, old.value, old.information)
        noise = rounding + problem.budget_noise(old.p, old.gradient)
        _, p, value, information = line_search(start, taken, noise + 32 * eps * extra, evaluate)
        size = jnp.abs(value + extra)
        small = taken.solved & (taken.decrement <= tol * size + noise)
        calm = jnp.where(taken.pending, old.calm, jnp.where(small, old.calm + 1, 0))
        movement = jnp.where(taken.solved, movement_of(taken, old.p, p), old.movement)
        # On a stiff problem one short step proves nothing, as its solve may have ended early.
        recent = jnp.where(stiff, jnp.maximum(movement, old.movement), movement)
        converged = small & ((recent <= jnp.sqrt(tol) / 2) | drifts(calm, movement, tol))
        n_iter = old.n_iter + ~taken.pending
        state = State(
            p, value, information, problem.gradient(p), taken, movement, calm, converged, n_iter
        )

        def solve() -> tuple[Direction, jax.Array]:
            size = value + problem.penalty_size(p)
            hessian = Hessian(problem, p, size, state.gradient, patches, stiff)
            return newton_direction(hessian, taken, work, CG_TOLERANCE, stiff)

        following, work = lax.cond(
            unfinished(state), solve, lambda: (Direction.blank(p, pending=True), work)
        )
        return state._replace(following=following), work

    last, work = lax.while_loop(
        lambda carry: unfinished(carry[0]) & (carry[1] > 0), advance, (state, limits.work)
    )
    return last, optimum_at(problem, last.p, last.value, last.information, last.gradient), work


def optimum_at(
    problem: Problem, p: jax.Array, value: jax.Array, information: jax.Array, gradient: jax.Array
) -> Optimum:
    """`p` with its certificate."""
    gap, multiplier = problem.gap(p, value, gradient), problem.multiplier(p, gradient)
    return Optimum(p, value, gap, information, multiplier)
