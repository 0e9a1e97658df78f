"""The minimax criterion (eq. 3), by Newton steps in `p` and in the weights of the regions.

With `f = (M/V) I`, the minimiser of `max f` is not unique in slack regions. The tie is broken by
minimising `(1 - TIE_BREAK) max f + TIE_BREAK pi.f`, where `pi.f` is the average criterion scaled
to a mean. The dual variables are region weights `TIE_BREAK pi + extra` that sum to one.

Each step minimises a quadratic model of the augmented Lagrangian. As in an interior-point method,
a weight responds in proportion to its `extra` over its region's distance from the maximum. The
`gain` bounds that response, and with it the condition of the Newton system.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jinforeg.covers.cover import Cover
from jinforeg.objectives.information import floored, ratio
from jinforeg.solvers.constraints import LabelTerms
from jinforeg.solvers.newton import (
    CG_TOLERANCE,
    PATIENCE,
    Direction,
    Optimum,
    Trial,
    line_search,
    newton_direction,
    patches_of,
    rounding_noise,
)
from jinforeg.solvers.problem import Problem
from jinforeg.solvers.reweighting import Response, ReweightedHessian

# The maximum exceeds its optimum by at most this fraction.
TIE_BREAK = 3e-4
# Higher gains save steps, but take more products in each and overshoot while the weights are wrong.
FIRST_GAIN, GAIN_GROWTH, MAX_GAIN = 8.0, 1.5, 300.0
# Once the weights look right, high gains and exact solves show the errors that light regions hide.
POLISH_GROWTH, POLISH_GAIN, POLISH_TOLERANCE = 10.0, 1e4, 3e-3
# A distance from the maximum counts as at least this many rounding errors of f.
LEAST_DISTANCE = 100.0
# The error of a predicted change of I, in rounding errors of the change of p.
SLOPE_ERROR = 3.0
# Weights that move by themselves wait while p is this far, relative to the value, from its optimum.
MAX_LAG = 0.1
# The least part of its `extra` that a region keeps in one step, so that it can come back.
LEAST_KEPT = 0.2
# Probabilities below this weigh too little for a Newton step to place them.
FAINT = 1e-4


class _State(NamedTuple):
    p: jax.Array
    information: jax.Array
    extra: jax.Array
    gain: jax.Array
    movement: jax.Array
    lagging: jax.Array
    calm: jax.Array  # steps in a row at which the weights were right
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

    def weighted(self, extra: jax.Array) -> Problem:
        coefficient = (self.floor + extra) * self.scale
        return Problem.weighted(self.tie_break.cover, self.tie_break.labels, coefficient)

    def blurred(self, information: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`f` and its error: rounding `p` moves each `I` by about `eps sqrt(I)`."""
        eps = jnp.finfo(information.dtype).eps
        return self.scale * information, self.scale * 4 * eps * (jnp.sqrt(information) + eps)

    def response(self, state: _State) -> Response:
        f, blur = self.blurred(state.information)
        level = (state.extra * f).sum() / (1 - TIE_BREAK)
        lead, height = f - level, jnp.maximum(f, level)
        # The start may be constant, and then its f says nothing.
        ready = (level > 0) & (state.n_iter > 0)
        # On long chains I is so small that rounding drowns its slope. There f varies as the
        # weight to the power -2, so the weight can move by itself.
        drowned = jnp.minimum(SLOPE_ERROR * jnp.finfo(f.dtype).eps * self.scale / height, 1e3) ** 2
        growth = floored(f / level) ** (drowned / (1 + drowned) / 2)
        extra = _normalised(state.extra * jnp.where(ready & ~state.lagging, growth, 1))

        distance = jnp.abs(lead) + height * (1 / state.gain + drowned) + LEAST_DISTANCE * blur
        stiffness = jnp.where(ready, (extra + self.floor * (lead > 0)) / distance, 0)
        # High gains would magnify rounding until it hid the light regions from the solve.
        ignored = jnp.minimum(blur / 2, self.tol * level / 10)
        return Response(self.scale, extra, lead - jnp.clip(lead, -ignored, ignored), stiffness)

    def step(self, state: _State) -> tuple[Direction, Trial, jax.Array]:
        """A Newton step, the point that it reaches, and the `extra` that it predicts there."""
        response = self.response(state)
        problem = self.weighted(response.extra)
        value = (problem.coefficient * state.information).sum() + problem.loss(state.p)
        hessian = ReweightedHessian(problem, state.p, value, self.patch, response, self.tie_break)
        accuracy = jnp.where(state.calm > 0, POLISH_TOLERANCE, CG_TOLERANCE)
        direction = newton_direction(hessian, accuracy)

        def merit(size: jax.Array, p: jax.Array, value: jax.Array, information: jax.Array) -> Trial:
            rise = self.scale * (information - state.information)
            return Trial(size, p, value + response.penalty(rise), information)

        def evaluate(size: jax.Array, logits: jax.Array) -> Trial:
            p = problem.feasible_point(logits, hessian.metric)
            return merit(size, p, *problem.value(p))

        start = merit(jnp.ones_like(value), state.p, value, state.information)
        trial = line_search(start, direction, self.noise, evaluate)
        rise = hessian.rises(state.p * direction.change)[1]
        extra = response.extra + trial.size * response.shift(response.lead + rise)
        return direction, trial, _normalised(jnp.maximum(extra, LEAST_KEPT * response.extra))

    def balanced(self, direction: Direction, trial: Trial, extra: jax.Array) -> jax.Array:
        f, blur = self.blurred(trial.information)
        top, margin = (f - blur).max(), jnp.sqrt(self.tol)
        excess = jnp.maximum((1 - TIE_BREAK) * top - (extra * f).sum(), 0)
        optimal = excess + direction.decrement <= self.tol * trial.value + self.noise
        # The objective hardly sees slack regions, yet p is wrong there until they weigh least.
        overweight = (f + blur < (1 - margin) * top) & (extra > margin * self.floor)
        return direction.solved & optimal & ~overweight.any()

    def advance(self, state: _State) -> _State:
        direction, trial, extra = self.step(state)
        problem = self.weighted(extra)
        p = _mended(problem, trial.p)
        information = problem.value(p)[1]
        right = self.balanced(direction, trial._replace(information=information), extra)
        calm = jnp.where(right, state.calm + 1, 0)

        growth = jnp.where(trial.size < 1, trial.size, jnp.where(right, POLISH_GROWTH, GAIN_GROWTH))
        gain = jnp.clip(state.gain * growth, 1, jnp.where(right, POLISH_GAIN, MAX_GAIN))
        still = jnp.maximum(direction.movement, state.movement) <= jnp.sqrt(self.tol) / 25
        converged = ((calm > 1) & still) | (calm >= PATIENCE)
        lagging, n_iter = direction.decrement > MAX_LAG * trial.value, state.n_iter + 1
        return _State(
            p, information, extra, gain, direction.movement, lagging, calm, converged, n_iter
        )


def minimise_maximum(
    cover: Cover, labels: LabelTerms, coefficient: jax.Array, tol: jax.Array, max_iter: jax.Array
) -> Optimum:
    """Minimise `max(coefficient * I)`, plus the likelihood term if there is one."""
    share = jnp.where(cover.informative, cover.adjusted_mass / cover.region_mass, 0)
    prior = ratio(share, share.sum())
    floor = TIE_BREAK * prior
    tie_break = Problem.weighted(cover, labels, floor * coefficient)
    noise = rounding_noise(tie_break) / TIE_BREAK
    minimax = _Minimax(coefficient, floor, tie_break, patches_of(tie_break).patch, noise, tol)

    def unfinished(state: _State) -> jax.Array:
        return ~state.converged & (state.n_iter < max_iter) & jnp.isfinite(state.information).all()

    p = tie_break.feasible_point(jnp.log(floored(labels.start)), jnp.ones_like(tie_break.degree))
    zero, one, no = jnp.int32(0), jnp.ones((), p.dtype), jnp.array(False)
    first = _State(
        p, tie_break.value(p)[1], prior - floor, FIRST_GAIN * one, one, no, zero, no, zero
    )
    last = lax.while_loop(unfinished, minimax.advance, first)

    # For any weights, the least weighted mean of f is a lower bound on the least maximum.
    problem, top = minimax.weighted(last.extra), (coefficient * last.information).max()
    mean, loss = (problem.coefficient * last.information).sum(), problem.loss(last.p)
    gap = jnp.maximum(top - mean, 0) + problem.gap(last.p, mean + loss, problem.gradient(last.p))
    return Optimum(last.p, top + loss, gap, last.converged, last.n_iter)


def _normalised(extra: jax.Array) -> jax.Array:
    return (1 - TIE_BREAK) * ratio(extra, extra.sum())


def _mended(problem: Problem, p: jax.Array) -> jax.Array:
    """`p`, swept where it is faint or far too low. A whole sweep would undo the balance of `f`."""
    swept = problem.sweep(p, jnp.ones((), p.dtype))
    mended = jnp.where((p < FAINT) | (p < swept / 2), swept, p)
    return problem.feasible_point(jnp.log(mended), problem.metric(p))
