"""`solver="jaxopt"`: the average criterion by rounds of projected gradient.

A gradient method can crawl far from the optimum, so small steps prove nothing. Once they are small,
the length of a Newton step measures the error. That step is never taken.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jinforeg.convex import descent, newton
from jinforeg.convex.descent import Descent, Simplices
from jinforeg.convex.hessian import Hessian
from jinforeg.convex.newton import Direction, Limits, Optimum
from jinforeg.convex.problem import Problem

# No later step corrects this estimate of the error, so its linear solve is more exact.
CG_TOLERANCE = 0.01


class State(NamedTuple):
    """What one round hands to the next."""

    descent: Descent
    error: Direction
    converged: jax.Array
    n_iter: jax.Array

    @property
    def p(self) -> jax.Array:
        return self.descent.p


def first_state(p: jax.Array, coefficient: jax.Array) -> State:
    """A state whose next round has no steps, and only measures the error of `p`."""
    return State(Descent.at(p), Direction.blank(p, pending=False), jnp.array(False), jnp.int32(-1))


def restarted(state: State, p: jax.Array) -> State:
    """The first state for a slightly different problem."""
    return first_state(p, p)


def minimise(problem: Problem, state: State, limits: Limits) -> tuple[State, Optimum, jax.Array]:
    """Descend until Newton's model puts `p` and the objective within the tolerance."""
    labels, patches = problem.labels, newton.patches_of(problem)
    simplices = Simplices(labels.free, problem.free_mass, labels.budget)
    noise, near = newton.rounding_noise(problem), jnp.sqrt(limits.tol) / 10

    @jax.jit
    def objective(p: jax.Array) -> jax.Array:
        return problem.value(p)[0]

    def unfinished(carry: tuple[State, jax.Array]) -> jax.Array:
        state, work = carry
        allowed = ((state.n_iter < limits.max_iter) | state.error.pending) & (work > 0)
        return ~state.converged & allowed & ~jnp.isnan(state.descent.value)

    def advance(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        old, work = carry
        n_steps = jnp.minimum(limits.max_iter - old.n_iter, limits.work // descent.STEP_WORK + 1)
        n_steps = jnp.minimum(n_steps, descent.ROUND_STEPS) * (old.n_iter >= 0) * ~old.error.pending
        extra, metric = problem.penalty_size(old.p), problem.metric(old.p)
        rise = old.descent.value + extra + noise / descent.TOLERATED_RISE
        new = descent.descend(objective, simplices, old.descent, metric, rise, n_steps)
        new = newton.select(old.error.pending, old.descent, new)
        size, work = new.value + problem.penalty_size(new.p), work - descent.STEP_WORK * n_steps

        def measure() -> tuple[Direction, jax.Array]:
            hessian = Hessian(
                problem, new.p, size, problem.gradient(new.p), patches, problem.is_stiff
            )
            error, left = newton.newton_direction(hessian, old.error, work, CG_TOLERANCE)
            # Newton's model understates how far a tiny probability has to grow.
            growth = (-hessian.gradient / hessian.metric).max()
            return error._replace(movement=jnp.where(growth > 1, 1, error.movement)), left

        slow = jnp.abs(new.p - old.p).max() <= near
        error, work = lax.cond(slow, measure, lambda: (Direction.blank(new.p, False), work))
        close = (error.movement <= near) & (error.decrement <= limits.tol * size + noise)
        return State(new, error, error.solved & close, jnp.maximum(old.n_iter, 0) + n_steps), work

    p = problem.feasible_point(jnp.log(state.p), jnp.ones_like(problem.degree))
    state = state._replace(
        descent=state.descent._replace(p=jnp.where(state.n_iter < 0, p, state.p))
    )
    last, work = lax.while_loop(unfinished, advance, (state, limits.work))
    found = newton.optimum_at(problem, last.p, *problem.value(last.p), problem.gradient(last.p))
    return last, found, work
