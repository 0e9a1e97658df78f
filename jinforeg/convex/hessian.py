"""The Newton system of a `Problem`, solved by projected, preconditioned conjugate gradients.

Unknowns are relative changes `e = dp / p`. With `W` the weights of points in regions, `q = W p`,
`c` the regions' coefficients and `d = W'c`, the information's Hessian acts as

    H e = d e - W'((c / q) W (p e)).

It is symmetric under the inner product `sum p a b`. That makes this Newton's method on `sqrt(p)`,
where `H` is close to a graph Laplacian whatever `p` is.

Equality constraints (each row's sum, and the budget of `"expected"`) are kept by projection:
`as_change` for directions, and its adjoint `as_residual` for gradients. The preconditioner is
two-level and additive: the inverse diagonal, plus the solve of `coarse`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jinforeg.convex.coarse import PatchGraph, coarse_solve
from jinforeg.convex.problem import Problem
from jinforeg.numerics import floored, group_sums, ratio

# Classes rarer than this are left out of the coarse solve, whose errors would swamp them.
COARSE_MIN_PROBABILITY = 1e-4


class _Iterate(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    size: jax.Array  # the residual's squared norm under the preconditioner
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
        self.region_curvature = problem.coefficient[:, None] / self.q
        self.cost = None
        if problem.labels.budget is not None:
            self.cost = problem.centred(p, problem.labels.budget.cost)
            norm = self.inner(self.cost, self.cost / self.metric)
            # The change that spends one scale of the budget most cheaply.
            self.spend = ratio(self.cost / self.metric, norm)
        self.gradient = self.as_residual(gradient)

        # Information is linear in the scale of a class that no fixed label holds, so Newton's
        # step along it is unbounded. This damping bounds it, and vanishes at an inner optimum.
        labels, degree = problem.labels, problem.degree
        held = jnp.where(labels.free, 0, labels.start)
        sums = group_sums(
            jnp.stack([p * self.gradient, p * degree, held], -1), problem.cover.component
        )
        slope, curvature, held = sums[..., 0], sums[..., 1], sums[..., 2]
        unpinned = (held == 0) & (curvature > 0)
        self.damping = degree * jnp.where(unpinned, 0.5 * jnp.abs(slope) / curvature, 0)

        # Without fixed labels the Laplacian is singular. Shift it by the size of the objective.
        anchoring = jnp.where(unpinned.any(axis=1), degree[:, 0] * value / degree.sum(), 0)
        anchoring += jnp.maximum(self.metric - degree, 0)[:, 0]
        self.coarse = coarse_solve(patches, anchoring)
        self.inverse_root = lax.rsqrt(p + COARSE_MIN_PROBABILITY)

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
        """`H e`, with the likelihood's curvature and the Levenberg-Marquardt damping."""
        likelihood, absolute = self.problem.labels.likelihood, self.p * change
        result = (self.problem.degree + self.damping) * change + self.through_regions(absolute)
        return result if likelihood is None else result + likelihood.curvature(self.p, absolute)

    def through_regions(self, absolute: jax.Array) -> jax.Array:
        """The off-diagonal part of `times`, for an absolute change of `p`."""
        cover = self.problem.cover
        return -cover.point_sums(self.region_curvature * cover.region_means(absolute))

    def solve(
        self, right: jax.Array, tolerance: ArrayLike, max_iter: int
    ) -> tuple[jax.Array, jax.Array]:
        """The change `e` with `H e = right` to a relative residual, and whether it was reached."""
        right = self.as_residual(right)
        scale = jnp.sqrt(self.p / self.metric) * jnp.abs(right)
        scale = jnp.where(scale.max() > 0, scale.max(), 1)

        def step(state: tuple[_Iterate, jax.Array, jax.Array]) -> tuple:
            old, goal, _ = state
            coarse = self.inverse_root * self.coarse(self.p * self.inverse_root * old.residual)
            preconditioned = self.as_change(old.residual / (self.metric + self.damping) + coarse)
            size = self.inner(old.residual, preconditioned)
            goal = jnp.where(old.steps == 0, tolerance**2 * size, goal)
            direction = preconditioned + size / old.size * old.direction
            image = self.times(direction)
            curvature = self.inner(direction, image)
            # Curvature fails to be positive only once rounding is all that is left.
            positive = (curvature > 0) & (size > 0)
            length = jnp.where(positive, size / curvature, 0)
            # Projecting again at every iteration keeps float32 from stalling.
            residual = self.as_residual(old.residual - length * image)
            new = _Iterate(
                old.solution + length * direction, residual, direction, size, old.steps + 1
            )
            return new, goal, positive & (size > goal)

        zero, one = jnp.zeros_like(right), jnp.ones((), right.dtype)
        start = _Iterate(zero, right / scale, zero, one, jnp.int32(0)), one, jnp.array(True)
        last, _, unfinished = lax.while_loop(lambda s: s[2] & (s[0].steps < max_iter), step, start)
        return last.solution * scale, ~unfinished
