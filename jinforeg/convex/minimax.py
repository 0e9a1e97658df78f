"""The minimax criterion (eq. 3), by a primal-dual Newton method on an augmented Lagrangian.

With `f = (M/V) I`, the minimiser of `max f` is not unique in slack regions. The tie is broken by
minimising `(1 - eps) max f + eps pi.f`, where `eps` is `TIE_BREAK` and `pi.f` is the average
criterion scaled to a mean. That is the saddle point

    min over p, max over dual >= 0 with sum(dual) = 1 - eps, of (eps pi + dual) . f(p).

At the saddle point, every region with a positive dual weight has the same `f`, the `level`. One
iteration is:

1. Model each weight as linear in its constraint's violation, `f - level`. As in an interior-point
   method, the sensitivity is the weight over the slack: `dual / (|f - level| + level / cap)`.
   `cap` is the penalty parameter, which bounds the condition of the Newton system.
2. Eliminate the weights, and take a Newton step in `p` (see `reweighting`), with a backtracking
   line search on the augmented Lagrangian.
3. Update the multipliers: `dual += step size * sensitivity * (predicted f - level)`.
4. Raise `cap` after a full step, and lower it after a shortened one.

It stops once the duality gap is below `tol`, and both `p` and each point's weight are still.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jinforeg.convex import newton
from jinforeg.convex.newton import Direction, Limits, Optimum, Trial
from jinforeg.convex.problem import Problem
from jinforeg.convex.reweighting import DualModel, ReweightedHessian
from jinforeg.numerics import normalised

# The maximum exceeds its optimum by at most this fraction.
TIE_BREAK = 3e-4
# A higher cap saves steps, but takes more products in each and overshoots while weights are wrong.
FIRST_CAP, CAP_GROWTH, MAX_CAP = 8.0, 1.5, 300.0
# Once the weights look optimal, a high cap and exact solves expose errors in low-weight regions.
POLISH_GROWTH, POLISH_CAP, POLISH_TOLERANCE = 10.0, 1e4, 3e-4
# A distance from the maximum counts as at least this many rounding errors of f.
LEAST_DISTANCE = 30.0
# Plain products lose the slope of an I of fewer rounding errors than this, as on long chains.
FAINT = 1e3
# A point may yet move far while its weight falls below this part in a step.
SETTLED = 0.97
# The least part of its `dual` that a region keeps in one step, so that it can come back.
LEAST_KEPT = 0.2


class State(NamedTuple):
    """What one step hands to the next."""

    p: jax.Array
    information: jax.Array
    dual: jax.Array
    cap: jax.Array
    direction: Direction
    movement: jax.Array  # `movement_of` the last step
    n_optimal: jax.Array  # steps in a row at which the weights were optimal
    converged: jax.Array
    n_iter: jax.Array


class _Minimax(NamedTuple):
    """What all steps share."""

    scale: jax.Array  # f over I
    floor: jax.Array  # TIE_BREAK pi
    tie_break: Problem
    patch: jax.Array
    noise: jax.Array
    tol: jax.Array
    stiff: jax.Array

    def weighted(self, dual: jax.Array) -> Problem:
        return self.tie_break.reweighted((self.floor + dual) * self.scale)

    def with_error(
        self, p: jax.Array, information: jax.Array, precision: ArrayLike = 0.0
    ) -> tuple[jax.Array, jax.Array]:
        """`f` and its error: rounding `p` moves each `I` by about `eps sqrt(I p (1 - p))`."""
        eps = jnp.maximum(jnp.finfo(p.dtype).eps, precision)
        mixed = jnp.minimum(4 * self.tie_break.cover.region_means((p * (1 - p)).sum(axis=1)), 1)
        error = 4 * eps * (jnp.sqrt(mixed * information) + eps)
        return self.scale * information, self.scale * error

    def model(self, state: State) -> DualModel:
        """Step 1: how the weights answer a change of `f`."""
        dual, (f, error) = state.dual, self.with_error(state.p, state.information)
        level = (dual * f).sum() / (1 - TIE_BREAK)
        violation, height = f - level, jnp.maximum(f, level)
        # The start may be constant, and then its f says nothing.
        ready = (level > 0) & (state.n_iter > 0)
        distance = jnp.abs(violation) + height / state.cap + LEAST_DISTANCE * error
        sensitivity = jnp.where(ready, (dual + self.floor * (violation > 0)) / distance, 0)
        # A high cap would magnify rounding until it hid the low-weight regions from the solve.
        ignored = jnp.minimum(error / 2, self.tol * level / 10)
        return DualModel(
            self.scale, dual, violation - jnp.clip(violation, -ignored, ignored), sensitivity
        )

    def exact(self, state: State) -> jax.Array:
        """Whether the next step needs the exact products of `Hessian`."""
        level = (state.dual * self.scale * state.information).sum()
        faint = level < FAINT * jnp.finfo(level.dtype).eps * self.scale.max()
        return self.stiff | (faint & (state.n_iter > 0))

    def step(self, state: State, work: jax.Array) -> tuple[Direction, Trial, jax.Array, jax.Array]:
        """Steps 2 and 3: the direction, the point that it reaches, new weights, the work left."""
        model = self.model(state)
        problem = self.weighted(model.dual)
        value = (problem.coefficient * state.information).sum() + problem.loss(state.p)
        extra = problem.penalty_size(state.p)
        hessian = ReweightedHessian(
            problem, state.p, value + extra, self.patch, model, self.tie_break, self.exact(state)
        )
        accuracy = jnp.where(state.n_optimal > 0, POLISH_TOLERANCE, newton.CG_TOLERANCE)
        direction, work = newton.newton_direction(
            hessian, state.direction, work, accuracy, self.stiff
        )

        def merit(size: jax.Array, p: jax.Array, value: jax.Array, information: jax.Array) -> Trial:
            rise = self.scale * (information - state.information)
            return Trial(size, p, value + model.penalty(rise), information)

        def evaluate(size: jax.Array, logits: jax.Array) -> Trial:
            p = problem.feasible_point(logits, hessian.metric)
            return merit(size, p, *problem.value(p))

        start = merit(jnp.ones_like(value), state.p, value, state.information)
        noise = self.noise + 32 * jnp.finfo(value.dtype).eps * extra + hessian.noise
        trial = newton.line_search(start, direction, noise, evaluate)
        rise = hessian.rises(direction.change)
        dual = model.dual + trial.size * model.weight_change(model.violation + rise)
        dual = (1 - TIE_BREAK) * normalised(jnp.maximum(dual, LEAST_KEPT * model.dual))
        return direction, trial._replace(value=trial.value + extra), dual, work

    def is_optimal(self, direction: Direction, trial: Trial, dual: jax.Array) -> jax.Array:
        """Whether the duality gap meets `tol`, and complementary slackness holds."""
        # In float64 it is the inexact steps, and not rounding, that blur p.
        f, error = self.with_error(trial.p, trial.information, 10 * self.tol**2)
        top, margin = (f - error).max(), jnp.sqrt(self.tol)
        excess = jnp.maximum((1 - TIE_BREAK) * top - (dual * f).sum(), 0)
        closed = excess + direction.decrement <= self.tol * trial.value + self.noise
        # The objective hardly sees slack regions, yet p is wrong there until they weigh least.
        overweight = (f + error < (1 - margin) * top) & (dual > margin * self.floor)
        return direction.solved & closed & ~overweight.any()

    def advance(self, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state = carry[0]
        direction, trial, dual, work = self.step(*carry)
        problem = self.weighted(dual)
        # Relaxing all of p would unbalance f.
        p = problem.relax_small_entries(trial.p, jnp.ones_like(trial.size))
        trial = trial._replace(p=p, information=problem.value(p)[1])
        stepped = self.schedule(state, direction, trial, dual)
        return newton.select(direction.pending, state._replace(direction=direction), stepped), work

    def schedule(self, old: State, step: Direction, trial: Trial, dual: jax.Array) -> State:
        """Step 4, and the stopping rule."""
        optimal = self.is_optimal(step, trial, dual)
        streak = jnp.where(optimal, old.n_optimal + 1, 0)
        growth = jnp.where(
            trial.size < 1, trial.size, jnp.where(optimal, POLISH_GROWTH, CAP_GROWTH)
        )
        cap = jnp.clip(old.cap * growth, 1, jnp.where(optimal, POLISH_CAP, MAX_CAP))
        movement = newton.movement_of(step, old.p, trial.p)
        # On a stiff problem the steps can shrink so slowly that many short ones add up.
        short = jnp.sqrt(self.tol) / jnp.where(self.stiff, 250, 25)
        still = jnp.maximum(movement, old.movement) <= short
        # Under a low cap the steps are short, however far the optimum is.
        still &= old.cap >= MAX_CAP
        still &= (self.weighted(dual).degree >= SETTLED * self.weighted(old.dual).degree).all()
        done = ((streak > 1) & still) | newton.drifts(streak, movement, self.tol)
        n_iter = old.n_iter + 1
        return State(trial.p, trial.information, dual, cap, step, movement, streak, done, n_iter)


def first_state(p: jax.Array, coefficient: jax.Array) -> State:
    """A state that `minimise` completes, as its step count of -1 asks."""
    blank, rest = jnp.zeros_like(coefficient), Direction.blank(p, pending=False)
    zero, one, no = jnp.int32(0), jnp.ones((), p.dtype), jnp.array(False)
    return State(p, blank, blank, FIRST_CAP * one, rest, one, zero, no, zero - 1)


def restarted(state: State, p: jax.Array) -> State:
    """The first state for a slightly different problem, which keeps the weights."""
    zero = jnp.int32(0)
    return state._replace(p=p, n_optimal=zero, converged=jnp.array(False), n_iter=zero - 1)


def minimise(problem: Problem, state: State, limits: Limits) -> tuple[State, Optimum, jax.Array]:
    """Minimise `max(coefficient * I)`, plus the problem's other terms."""
    cover, scale = problem.cover, problem.coefficient
    prior = normalised(jnp.where(cover.informative, cover.adjusted_mass / cover.region_mass, 0))
    floor = TIE_BREAK * prior * (scale > 0)
    tie_break = problem.reweighted(floor * scale)
    noise = newton.rounding_noise(tie_break) / TIE_BREAK
    patch = newton.patches_of(tie_break).patch
    minimax = _Minimax(scale, floor, tie_break, patch, noise, limits.tol, problem.is_stiff)

    def unfinished(carry: tuple[State, jax.Array]) -> jax.Array:
        state, work = carry
        allowed = (state.n_iter < limits.max_iter) & (work > 0)
        return ~state.converged & allowed & jnp.isfinite(state.information).all()

    p = tie_break.feasible_point(jnp.log(state.p), jnp.ones_like(tie_break.degree))
    # The weights go on from the last phase. Before the first they are zero.
    dual = (1 - TIE_BREAK) * normalised(jnp.where(state.dual.any(), state.dual, floor))
    first = state._replace(p=p, information=tie_break.value(p)[1], dual=dual, n_iter=jnp.int32(0))
    state = newton.select(state.n_iter < 0, first, state)
    last, work = lax.while_loop(unfinished, minimax.advance, (state, limits.work))

    # For any weights, the least weighted mean of f is a lower bound on the least maximum.
    problem, top = minimax.weighted(last.dual), (scale * last.information).max()
    mean, loss = (problem.coefficient * last.information).sum(), problem.loss(last.p)
    gradient = problem.gradient(last.p)
    found = newton.optimum_at(problem, last.p, mean + loss, last.information, gradient)
    gap = jnp.maximum(top - mean, 0) + found.gap
    return last, found._replace(objective=top + loss, gap=gap), work
