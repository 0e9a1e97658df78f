"""The minimax criterion (eq. 3), by reweighting the regions of an average problem.

With `f = (M/V) I`, the minimiser of `max f` is not unique in slack regions. The tie is broken by
minimising `(1 - TIE_BREAK) max f + TIE_BREAK pi.f`, where `pi.f` is the average criterion scaled
to a mean. The dual variables are region weights `w >= TIE_BREAK pi` that sum to one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jinforeg.covers.cover import Cover
from jinforeg.objectives.information import floored
from jinforeg.solvers.constraints import LabelTerms
from jinforeg.solvers.newton import (
    CG_TOLERANCE,
    PATIENCE,
    Optimum,
    Step,
    first_step,
    newton_step,
    rounding_noise,
)
from jinforeg.solvers.problem import Problem

# The maximum exceeds its optimum by at most this fraction.
TIE_BREAK = 3e-4
# f varies as 1/w^2 along a chain, so this exponent is Newton's there; larger ones diverge.
EXPONENT = 0.5
# Weights wait while p is this far, relative to the objective, from its optimum under them.
MAX_LAG = 0.1
# Once the weights are right, solves this exact show the errors that light, slack regions hide.
POLISH_TOLERANCE = 1e-2
# Those regions also magnify the last error of the weights. So once `tol` is met, this many more
# steps try for this part of it, which rounding may put out of reach.
EXTRA_STEPS, EXTRA_PRECISION = 30, 0.01
# Regions just under the maximum lose weight slowly, so each has a gain on its step: it grows while
# the region stays on one side, and shrinks when it crosses. That cuts the iterations threefold.
GAIN_GROWTH, GAIN_CUT, MIN_GAIN, MAX_GAIN = 1.2, 0.3, 0.02, 1000.0
# The most that a gain adds to a step in log f, and the most momentum that gains are stable under.
MAX_BOOST, MAX_MOMENTUM = 0.2, 0.85


class _State(NamedTuple):
    step: Step
    weights: jax.Array  # those that `step` was taken with
    plain: jax.Array  # the last update before momentum
    streak: jax.Array  # updates since momentum was restarted
    dual: jax.Array
    gain: jax.Array
    lead: jax.Array  # each region's last log f, over that of the regions at the maximum
    extra: jax.Array  # steps that have met `tol`
    calm: jax.Array  # steps in a row at which the weights were right
    n_iter: jax.Array


def minimise_maximum(
    cover: Cover, labels: LabelTerms, coefficient: jax.Array, tol: jax.Array, max_iter: jax.Array
) -> Optimum:
    """Minimise `max(coefficient * I)`, plus the likelihood term if there is one."""
    prior = tie_break_weights(cover)
    floor = TIE_BREAK * prior
    eps = jnp.finfo(prior.dtype).eps

    def weighted(weights: jax.Array) -> Problem:
        return Problem.weighted(cover, labels, weights * coefficient)

    def normalised(weights: jax.Array) -> jax.Array:
        def rescale(_: int, scale: jax.Array) -> jax.Array:
            above = scale * weights > floor
            return (1 - floor.sum(where=~above)) / weights.sum(where=above)

        return jnp.maximum(floor, weights * lax.fori_loop(0, 3, rescale, 1 / weights.sum()))

    average = weighted(prior)
    start, patch = first_step(average)
    noise = rounding_noise(average)

    def balanced(step: Step, weights: jax.Array, precision: ArrayLike) -> jax.Array:
        f = coefficient * step.information
        # Rounding p moves each I by about eps sqrt(I), which no weights can even out.
        blur = coefficient * 4 * eps * (jnp.sqrt(step.information) + eps)
        top, goal = (f - blur).max(), precision * tol
        excess = (1 - TIE_BREAK) * top + ((floor - weights) * f).sum()
        optimal = jnp.maximum(excess, 0) + step.decrement <= goal * step.value + noise
        # The objective hardly sees slack regions, yet p is wrong there until they weigh least.
        slack = f + blur < (1 - jnp.sqrt(goal)) * top
        overweight = slack & (weights > (1 + jnp.sqrt(goal)) * floor)
        return optimal & ~overweight.any()

    def converged(state: _State) -> jax.Array:
        still = (state.calm > 1) & (state.step.movement <= jnp.sqrt(tol) / 8)
        return still | (state.calm >= PATIENCE)

    def unfinished(state: _State) -> jax.Array:
        return ~converged(state) & (state.n_iter < max_iter) & jnp.isfinite(state.step.value)

    def advance(state: _State) -> _State:
        step = state.step
        f = coefficient * step.information
        level = ((state.weights - floor) * f).sum() / (1 - TIE_BREAK)
        lead = jnp.log(floored(f / level))
        steady = (lead * state.lead > 0) & (state.weights > floor)
        gain = jnp.clip(state.gain * jnp.where(steady, GAIN_GROWTH, GAIN_CUT), MIN_GAIN, MAX_GAIN)
        boost = jnp.clip((gain - 1) * lead, -MAX_BOOST, MAX_BOOST)
        plain = normalised(state.weights * jnp.exp(EXPONENT * (lead + boost)))
        streak = jnp.where(step.value >= state.dual * (1 - 8 * eps), state.streak + 1, 0)
        momentum = jnp.minimum(streak / (streak + 3), MAX_MOMENTUM).astype(prior.dtype)
        weights = normalised(plain * jnp.where(prior > 0, plain / state.plain, 1) ** momentum)

        polishing = state.calm > 0
        ready = (step.decrement <= MAX_LAG * step.value) & (f.max() > 0) & ~polishing
        weights, plain = (jnp.where(ready, new, state.weights) for new in (weights, plain))
        problem = weighted(weights)
        value = (weights * f).sum() + problem.loss(step.p)
        accuracy = jnp.where(polishing, POLISH_TOLERANCE, CG_TOLERANCE)
        following = newton_step(problem, step.p, value, patch, accuracy)
        extra = state.extra + balanced(following, weights, 1)
        precision = jnp.where((extra < EXTRA_STEPS) & ~polishing, EXTRA_PRECISION, 1)
        calm = jnp.where(balanced(following, weights, precision), state.calm + 1, 0)
        gain, streak, n_iter = jnp.where(ready, gain, state.gain), streak * ready, state.n_iter + 1
        return _State(
            following, weights, plain, streak, step.value, gain, lead, extra, calm, n_iter
        )

    zero, gain = jnp.int32(0), jnp.ones_like(prior)
    first = _State(start, prior, prior, zero, start.value, gain, 0 * gain, zero, zero, zero)
    last = lax.while_loop(unfinished, advance, first)
    # For any weights, the least weighted mean of f is a lower bound on the least maximum.
    f = coefficient * last.step.information
    excess = jnp.maximum(f.max() - (last.weights * f).sum(), 0)
    gap = excess + weighted(last.weights).gap(last.step.p, last.step.value)
    return Optimum(last.step.p, gap, converged(last), last.n_iter)


def tie_break_weights(cover: Cover) -> jax.Array:
    """`pi`, proportional to `M*/M`."""
    share = jnp.where(cover.informative, cover.adjusted_mass / cover.region_mass, 0)
    return share / jnp.where(share.any(), share.sum(), 1)
