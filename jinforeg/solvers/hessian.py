"""The Newton system of a `Problem`, solved by preconditioned conjugate gradients.

Unknowns are relative changes `e = dp / p`. With inner products weighted by `p`, this is Newton's
method on `sqrt(p)`, where the Hessian is close to a graph Laplacian whatever `p` is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jinforeg.objectives.information import floored
from jinforeg.solvers.coarse import PatchGraph, coarse_solve
from jinforeg.solvers.constraints import component_sums
from jinforeg.solvers.problem import Problem

# Classes rarer than this are left out of the coarse solve, whose errors would swamp them.
COARSE_MIN_PROBABILITY = 1e-4


class _Iterate(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    size: jax.Array
    steps: jax.Array


class Hessian:
    """The curvature at `p`, on the changes that keep the constraints."""

    def __init__(
        self,
        problem: Problem,
        p: jax.Array,
        value: jax.Array,
        gradient: jax.Array,
        patches: PatchGraph,
    ) -> None:
        self.problem, self.p = problem, p
        self.metric = problem.metric(p)
        self.q = floored(problem.cover.region_means(p))
        self.pull = problem.coefficient[:, None] / self.q
        self.cost = None
        if problem.labels.budget is not None:
            self.cost = problem.centred(p, problem.labels.budget.cost)
            norm = self.inner(self.cost, self.cost / self.metric)
            # The change that spends one unit of the budget most cheaply.
            self.spend = self.cost / self.metric / jnp.where(norm > 0, norm, 1)
        self.gradient = self.as_residual(gradient)

        # Information is linear in the scale of a class that no fixed label holds, so Newton's
        # step along it is unbounded. This damping bounds it, and vanishes at an inner optimum.
        labels, degree = problem.labels, problem.degree
        held = jnp.where(labels.free, 0, labels.start)
        sums = component_sums(problem.cover, jnp.stack([p * self.gradient, p * degree, held], -1))
        slope, bulk, held = sums[..., 0], sums[..., 1], sums[..., 2]
        loose = (held == 0) & (bulk > 0)
        self.damping = degree * jnp.where(loose, 0.5 * jnp.abs(slope) / bulk, 0)

        # Without fixed labels, only the labels' pull, of the objective's size, holds a component.
        anchoring = jnp.where(loose.any(axis=1), degree[:, 0] * value / degree.sum(), 0)
        anchoring += jnp.maximum(self.metric - degree, 0)[:, 0]
        self.coarse = coarse_solve(patches, anchoring)
        self.to_root = lax.rsqrt(p + COARSE_MIN_PROBABILITY)

    def inner(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return (self.p * a * b).sum()

    def as_residual(self, gradient: jax.Array) -> jax.Array:
        """A gradient without the parts that the constraints' multipliers cancel."""
        gradient = self.problem.centred(self.p, gradient)
        if self.cost is None:
            return gradient
        return gradient - self.cost * self.inner(self.spend, gradient)

    def as_change(self, change: jax.Array) -> jax.Array:
        """A change without the parts that would break the constraints."""
        change = self.problem.centred(self.p, change)
        if self.cost is None:
            return change
        return change - self.spend * self.inner(self.cost, change)

    def times(self, change: jax.Array) -> jax.Array:
        likelihood, absolute = self.problem.labels.likelihood, self.p * change
        result = (self.problem.degree + self.damping) * change + self.through_regions(absolute)
        return result if likelihood is None else result + likelihood.curvature(self.p, absolute)

    def through_regions(self, absolute: jax.Array) -> jax.Array:
        """The part of `times` that points pass to each other, for an absolute change of `p`."""
        cover = self.problem.cover
        return -cover.point_sums(self.pull * cover.region_means(absolute))

    def solve(
        self, right: jax.Array, tolerance: ArrayLike, max_iter: int
    ) -> tuple[jax.Array, jax.Array]:
        """The change `e` with `H e = right` to a relative residual, and whether it was reached."""
        right = self.as_residual(right)
        unit = jnp.sqrt(self.p / self.metric) * jnp.abs(right)
        unit = jnp.where(unit.max() > 0, unit.max(), 1)

        def step(state: tuple[_Iterate, jax.Array, jax.Array]) -> tuple:
            old, goal, _ = state
            smooth = self.to_root * self.coarse(self.p * self.to_root * old.residual)
            guess = self.as_change(old.residual / (self.metric + self.damping) + smooth)
            size = self.inner(old.residual, guess)
            goal = jnp.where(old.steps == 0, tolerance**2 * size, goal)
            direction = guess + size / old.size * old.direction
            bent = self.times(direction)
            curvature = self.inner(direction, bent)
            # Curvature fails to be positive only once rounding is all that is left.
            sound = (curvature > 0) & (size > 0)
            length = jnp.where(sound, size / curvature, 0)
            # Projecting again at every iteration keeps float32 from stalling.
            residual = self.as_residual(old.residual - length * bent)
            new = _Iterate(
                old.solution + length * direction, residual, direction, size, old.steps + 1
            )
            return new, goal, sound & (size > goal)

        zero, one = jnp.zeros_like(right), jnp.ones((), right.dtype)
        start = _Iterate(zero, right / unit, zero, one, jnp.int32(0)), one, jnp.array(True)
        last, _, unfinished = lax.while_loop(lambda s: s[2] & (s[0].steps < max_iter), step, start)
        return last.solution * unit, ~unfinished
