"""The Newton system of a `Problem`, solved by projected, preconditioned conjugate gradients.

Unknowns are relative changes `e = dp / p`. With `W` the weights of points in regions, `q = W p`,
`c` the regions' coefficients and `d = W'c`, the information's Hessian acts as

    H e = d e - W'((c / q) W (p e)).

It is symmetric under the inner product `sum p a b`. That makes this Newton's method on `sqrt(p)`,
where `H` is close to a graph Laplacian whatever `p` is. On a stiff problem the two terms cancel to
their rounding, so there each region's share is taken as a difference before it is weighted.

Equality constraints (each row's sum, and the budget of `"expected"`) are kept by projection:
`as_change` for directions, and its adjoint `as_residual` for gradients. The preconditioner is
two-level and additive: the inverse diagonal, plus the solve of `coarse`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jinforeg.convex.coarse import PatchGraph, coarse_solve
from jinforeg.convex.problem import NEGLIGIBLE, Problem
from jinforeg.numerics import floored, group_sums, in_any_lane, normalised, ratio

# Classes rarer than this are left out of the coarse solve, whose errors would swamp them.
COARSE_MIN_PROBABILITY = 1e-4
# The largest entry of a residual falls less evenly than its norm, and is allowed this much more.
ENTRY_SLACK = 3.0
# Rounding may bar the further digits of a stiff solve, so it tries for only this long.
STIFF_STEPS = 300


class Search(NamedTuple):
    """The state of conjugate gradients, from which they can go on in a later call."""

    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    size: jax.Array  # the residual's squared norm under the preconditioner
    first: jax.Array  # that at the start, and the preconditioned residual's largest entry there
    steps: jax.Array
    going: jax.Array

    @classmethod
    def blank(cls, p: jax.Array, going: bool) -> "Search":
        zeros, one = jnp.zeros_like(p), jnp.ones((), p.dtype)
        return cls(zeros, zeros, zeros, one, jnp.zeros(2, p.dtype), jnp.int32(0), jnp.array(going))


class Hessian:
    """The curvature at `p`, on the changes that keep the constraints.

    If `exact`, its products are taken `by_differences`.
    """

    def __init__(
        self,
        problem: Problem,
        p: jax.Array,
        size: jax.Array,
        gradient: jax.Array,
        patches: PatchGraph,
        exact: jax.Array,
    ) -> None:
        self.exact = in_any_lane(exact)
        pressed = _pressed(problem, p, gradient)
        labels = dataclasses.replace(problem.labels, free=problem.labels.free & ~pressed)
        problem = dataclasses.replace(problem, labels=labels)
        self.problem, self.p = problem, p
        self.metric = problem.metric(p)
        self.q = floored(problem.cover.region_means(p))
        self.region_curvature = problem.coefficient[:, None] / self.q
        self.cost, self.noise = None, problem.budget_noise(p, gradient)
        if labels.budget is not None:
            self.cost = problem.centred(p, labels.budget.cost)
            norm = self.inner(self.cost, self.cost / self.metric)
            # The change that spends one scale of the budget most cheaply.
            self.spend = ratio(self.cost / self.metric, norm)
        self.gradient = self.as_residual(gradient)

        # Information is linear in the scale of a class that no fixed label holds, so Newton's
        # step along it is unbounded. This damping bounds it, and vanishes at an inner optimum. It
        # acts at the labels: everywhere, it would hold stiff clusters that hang by a soft link.
        degree = problem.degree
        held = jnp.where(labels.free | pressed, 0, labels.start)
        anchors = jnp.where((labels.labelled | ~labels.reached)[:, None], degree, 0)
        sums = group_sums(
            jnp.stack([p * self.gradient, p * anchors, held], -1), problem.cover.component
        )
        slope, curvature, held = sums[..., 0], sums[..., 1], sums[..., 2]
        unpinned = (held == 0) & (curvature > 0)
        self.damping = anchors * jnp.where(unpinned, 0.5 * jnp.abs(slope) / curvature, 0)

        # Without fixed labels the Laplacian is singular. Shift it by the size of the objective.
        anchoring = jnp.where(unpinned.any(axis=1), size * normalised(anchors[:, 0]), 0)
        anchoring += degree[:, 0] * pressed.any(axis=1)
        stiffness = jnp.maximum(self.metric - degree, 0)
        # The objective is flat at a fixed label's set if no region holds its point.
        flat = (degree == 0) & (labels.budget is None and labels.likelihood is None)
        if problem.penalty is not None:
            # A penalty may be linear, and may ignore a component that no label holds either.
            ignored = group_sums(problem.penalty.influence(p), problem.cover.component) == 0
            flat = ignored & (flat | ~labels.reached[:, None])
            self.damping += jnp.maximum(jnp.abs(self.gradient) - self.metric, 0)
            self.damping += jnp.where(degree > 0, 0, jnp.abs(self.gradient))
            stiffness = (normalised(p * (1 - p)) * stiffness).sum(axis=1, keepdims=True)
        self.damping += jnp.where(flat, self.metric, 0)
        anchoring += stiffness[:, 0]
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
        """`H e`, with the other terms' curvature and the Levenberg-Marquardt damping."""
        result = lax.cond(self.exact, self.by_differences, self.by_sums, change)
        result += self.damping * change
        return sum((term.curvature(self.p, self.p * change) for term in self.problem.terms), result)

    def by_sums(self, change: jax.Array) -> jax.Array:
        """The information's part of `times`, in two plain products."""
        cover = self.problem.cover
        means = cover.region_means(self.p * change)
        return self.problem.degree * change - cover.point_sums(self.region_curvature * means)

    def by_differences(self, change: jax.Array) -> jax.Array:
        """The same, several times slower, but exactly zero where a stiff cluster moves as one."""
        cover = self.problem.cover
        mean = cover.region_means(self.p * change) / self.q
        error = cover.members.sum_terms(
            lambda point, mean: point[:, 0] * (point[:, 1] - mean),
            cover.weight,
            jnp.stack([self.p, change], axis=1),
            mean,
        )
        c = jnp.broadcast_to(self.problem.coefficient[:, None], mean.shape)
        return cover.holders.sum_terms(
            lambda region, e: region[:, 2] * (e - region[:, 0] - region[:, 1]),
            cover.holder_weight,
            jnp.stack([mean, error / self.q, c], axis=1),
            change,
        )

    def solve(
        self,
        right: jax.Array,
        tolerance: ArrayLike,
        max_iter: ArrayLike,
        search: Search,
        stiff: ArrayLike = False,
    ) -> tuple[jax.Array, Search]:
        """Go on with a `search` for the change `e` with `H e = right`, to a relative residual.

        If `stiff`, it tries for twice the digits, or it could miss the move of a whole cluster.
        """
        right = self.as_residual(right)
        scale = jnp.sqrt(self.p / self.metric) * jnp.abs(right)
        scale = jnp.where(scale.max() > 0, scale.max(), 1)

        def step(old: Search) -> Search:
            coarse = self.inverse_root * self.coarse(self.p * self.inverse_root * old.residual)
            preconditioned = self.as_change(old.residual / (self.metric + self.damping) + coarse)
            size = self.inner(old.residual, preconditioned)
            # The norm alone would overlook points that weigh little, however wrong they are.
            errors = jnp.stack([size, jnp.abs(self.p * preconditioned).max()])
            first = jnp.where(old.steps == 0, errors, old.first)
            part = tolerance * jnp.where(stiff & (old.steps < STIFF_STEPS), tolerance, 1)
            goal = jnp.stack([part**2, part * ENTRY_SLACK]) * first
            direction = preconditioned + size / old.size * old.direction
            image = self.times(direction)
            curvature = self.inner(direction, image)
            # Curvature fails to be positive once rounding is all that is left, or under a penalty
            # that is not convex. A step of zero would then pass for convergence.
            positive = (curvature > 0) & (size > 0)
            downhill = (old.steps == 0) & (self.problem.penalty is not None)
            length = jnp.where(positive, size / curvature, downhill)
            # Projecting again at every iteration keeps float32 from stalling.
            residual = self.as_residual(old.residual - length * image)
            solution, going = old.solution + length * direction, positive & (errors > goal).any()
            return Search(solution, residual, direction, size, first, old.steps + 1, going)

        residual = jnp.where(search.steps == 0, right / scale, search.residual)
        search = lax.while_loop(
            lambda s: s.going & (s.steps < max_iter), step, search._replace(residual=residual)
        )
        return search.solution * scale, search


def _pressed(problem: Problem, p: jax.Array, gradient: jax.Array) -> jax.Array:
    """The entries that the budget has pressed to zero, which a step leaves alone: an active set.

    It can press 1e12 times harder than the regions pull, and the rounding would swamp the solve.
    """
    if (budget := problem.labels.budget) is None:
        return jnp.zeros_like(p, bool)
    pressure = problem.multiplier(p, gradient) * budget.cost
    return (p < NEGLIGIBLE**2) & (pressure > 2 * jnp.abs(gradient) + problem.metric(p))
