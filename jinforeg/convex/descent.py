"""Rounds of jaxopt's projected gradient over simplices, on the autodiff gradient of any objective.

Information curves as `1 / p`, so each round measures distances in the norm `sum metric dp^2 / p`
of its first point. No probability falls below half of itself within a round, which keeps that norm
true, and a power iteration finds the step size.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jinforeg.convex.constraints import Budget
from jinforeg.convex.jaxopt_tools import projected_gradient
from jinforeg.convex.newton import select
from jinforeg.convex.penalty import random_signs
from jinforeg.numerics import ratio

# A probability that fell further would take too many rounds to come back.
SMALLEST_PROBABILITY = 1e-8
ROUND_STEPS = 50
# The work of one step, in iterations of conjugate gradients.
STEP_WORK = 6
# Each round goes on from the last one's vector, so a few iterations are enough.
POWER_STEPS = 4
# The relative change of `p` over which they take differences of gradients.
PROBE_SIZE = 0.05
# Momentum may raise the value by this part of its size. More means that the step was too long.
TOLERATED_RISE = 1e-3


class Simplices(NamedTuple):
    """Each row's `free` entries sum to its `mass`, and the budget is spent exactly."""

    free: jax.Array
    mass: jax.Array
    budget: Budget | None = None

    def projection(self, p: jax.Array, weight: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """The map to the nearest feasible change of `p`, in the norm `sum change^2 / weight`."""
        lowest = jnp.where(self.free, jnp.maximum(p / 2, SMALLEST_PROBABILITY) - p, 0)
        drift = self.mass - p.sum(axis=1, keepdims=True, where=self.free)

        def on_face(change: jax.Array, inside: jax.Array) -> jax.Array:
            give = jnp.where(inside, weight, 0)
            share = ratio(give, give.sum(axis=1, keepdims=True))
            change = jnp.where(inside, change, lowest)
            change -= share * (change.sum(axis=1, keepdims=True) - drift)
            if self.budget is None:
                return change
            cost, limit = self.budget.cost, self.budget.limit
            spend = give * (cost - (share * cost).sum(axis=1, keepdims=True))
            excess = (cost * change).sum() + ((cost * p).sum() - limit)
            return change - spend * ratio(excess, (cost * spend).sum())

        def project(change: jax.Array) -> jax.Array:
            """Michelot's method: hold at their bound the entries that pass it, and repeat."""

            def narrow(carry: tuple) -> tuple:
                found = on_face(change, carry[1])
                passed = carry[1] & (found < lowest)
                return found, carry[1] & ~passed, passed.any()

            return lax.while_loop(lambda c: c[2], narrow, (change, self.free, jnp.array(True)))[0]

        return project


class Descent(NamedTuple):
    """What one round hands to the next."""

    p: jax.Array
    value: jax.Array
    velocity: jax.Array
    momentum: jax.Array
    probe: jax.Array  # the power iteration's vector
    trust: jax.Array  # the step size, relative to that which the curvature suggests

    @classmethod
    def at(cls, p: jax.Array) -> "Descent":
        one = jnp.ones((), p.dtype)
        return cls(p, jnp.inf * one, jnp.zeros_like(p), one, jnp.zeros_like(p), one)


def descend(
    objective: Callable[[jax.Array], jax.Array],
    simplices: Simplices,
    old: Descent,
    metric: jax.Array | float,
    size: jax.Array,
    n_steps: jax.Array,
) -> Descent:
    """One round of `n_steps`. `size` is that of the objective, for judging a rise."""
    p, free = old.p, simplices.free
    weight = jnp.where(free, jnp.maximum(p, SMALLEST_PROBABILITY) / metric, 0)
    curvature, probe = _largest_curvature(jax.grad(objective), p, weight, old.probe)
    # The curvature may double within the round.
    weight *= ratio(old.trust, 2 * curvature)
    scale = jnp.sqrt(weight)
    project = simplices.projection(p, weight)

    def scaled(x: jax.Array) -> jax.Array:
        # Momentum can step past the bounds; the gradient there is that of their edge.
        moved = p + scale * x
        return objective(moved + lax.stop_gradient(jnp.maximum(p / 2 - moved, 0)))

    x, velocity, momentum = projected_gradient(
        scaled, lambda x: ratio(project(scale * x), scale), ratio(old.velocity, scale),
        old.momentum, n_steps,
    )  # fmt: skip
    p = jnp.maximum(p + scale * x, p / 2)
    trust = jnp.minimum(1.25 * old.trust, 1)
    new = Descent(p, objective(p), scale * velocity, momentum, probe, trust)
    again = Descent.at(old.p)._replace(value=old.value, probe=probe, trust=old.trust / 2)
    rose = ~(new.value <= old.value + TOLERATED_RISE * size) & (n_steps > 0)
    return select(rose, again, new)


def _largest_curvature(
    gradient: Callable[[jax.Array], jax.Array], p: jax.Array, weight: jax.Array, probe: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The top eigenvalue of the scaled Hessian and its vector, from differences of gradients."""
    scale, share = jnp.sqrt(weight), ratio(weight, weight.sum(axis=1, keepdims=True))

    def tangent(slope: jax.Array) -> jax.Array:
        slope = jnp.where(weight > 0, slope, 0)
        return scale * (slope - (share * slope).sum(axis=1, keepdims=True))

    def unit(vector: jax.Array) -> jax.Array:
        return ratio(vector, jnp.linalg.norm(vector))

    def iterate(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        _, probe, first = carry
        # Iteration zero finds the gradient at `p` itself, so that it is compiled once.
        length = ratio(PROBE_SIZE, jnp.abs(ratio(scale * probe, p)).max())
        slope = tangent(gradient(p + (index > 0) * length * scale * probe))
        first = jnp.where(index > 0, first, slope)
        image = (slope - first) / length
        return jnp.linalg.norm(image), jnp.where(index > 0, unit(image), probe), first

    # Some noise lets a direction in that has only just become the stiffest.
    probe = unit(probe + 0.1 * unit(tangent(ratio(random_signs(p.shape, p.dtype), scale))))
    start = jnp.zeros((), p.dtype), probe, probe
    curvature, probe, slope = lax.fori_loop(0, POWER_STEPS + 1, iterate, start)
    # Where the objective is flat, let no step change a probability by more than itself.
    steepest = jnp.abs(scale * slope / jnp.maximum(p, SMALLEST_PROBABILITY)).max()
    return jnp.maximum(curvature, steepest), probe
