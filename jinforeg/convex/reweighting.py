"""The minimax Newton system, with the dual weights eliminated (a Schur complement).

Let `J` be the Jacobian of `f = scale * I` in `p`, and `S` the weights' sensitivities to `f`,
centred so that the weights keep their sum. A step `dp` changes the weights by
`S (violation + J dp)`. Putting that into the stationarity condition in `p` gives

    (H + J' S J) dp = -(gradient + J' S violation),

where `H` and `gradient` are those of the weighted sum at the present weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jinforeg.convex.coarse import join_patches
from jinforeg.convex.hessian import Hessian
from jinforeg.convex.problem import Problem
from jinforeg.numerics import ratio


class DualModel(NamedTuple):
    """How each region's weight follows `f = scale * I`, at first order and keeping their sum."""

    scale: jax.Array
    dual: jax.Array  # the weight above that of the tie-break
    violation: jax.Array  # f, less the level of the regions at the maximum
    sensitivity: jax.Array

    def weight_change(self, rise: jax.Array) -> jax.Array:
        """The change of the weights for a `rise` of `f`."""
        return self.sensitivity * self._centred(rise)

    def penalty(self, rise: jax.Array) -> jax.Array:
        """The augmented Lagrangian's quadratic term, whose gradient in `f` is a `weight_change`."""
        return (self.sensitivity * self._centred(self.violation + rise) ** 2).sum() / 2

    def _centred(self, values: jax.Array) -> jax.Array:
        return values - ratio((self.sensitivity * values).sum(), self.sensitivity.sum())


class ReweightedHessian(Hessian):
    """The curvature of a weighted problem plus the penalty of a `DualModel`.

    `I_Q` has the slope `P(i|Q) (log p_i - log q_Q)`, so the penalty costs one more column in each
    of the two products that the plain curvature takes. Two classes share one column.
    """

    def __init__(
        self,
        problem: Problem,
        p: jax.Array,
        size: jax.Array,
        patch: jax.Array,
        model: DualModel,
        tie_break: Problem,
        exact: jax.Array,
    ) -> None:
        shifted = model.scale * (model.dual + model.weight_change(model.violation))
        at_new_weights = problem.reweighted(shifted)
        patches = join_patches(problem.cover, problem.coefficient, patch)
        means = problem.exact_means(p)
        gradient = at_new_weights.information_gradient(p, means) + problem.loss_gradient(p)
        super().__init__(problem, p, size, gradient, patches, exact)
        # Where the weighted terms are flat the tie-break decides, but rounding would absorb it in
        # their sums. So it is added once they have cancelled.
        self.gradient += self.as_residual(tie_break.information_gradient(p, means))
        # At low-weight points the labels' gradient dwarfs the curvature. Damping keeps p positive.
        self.damping += jnp.maximum(self.gradient - problem.degree, 0)
        self.model, self.log_p, self.log_q = model, jnp.log(p), jnp.log(self.q)
        self.means = jnp.hstack([means, self.log_q[:, None]])
        self.paired = p.shape[1] == 2

    def rises(self, change: jax.Array) -> jax.Array:
        """The change of `f`, for a relative change of `p`."""
        cover = self.problem.cover
        slopes = cover.members.sum_terms(
            lambda point, region: point[:, 2] * _slope(point, region),
            cover.weight,
            jnp.stack([self.p, self.log_p, self.p * change], axis=1),
            self.means,
        )
        return self.model.scale * slopes.sum(axis=1)

    def by_differences(self, change: jax.Array) -> jax.Array:
        cover = self.problem.cover
        weight_change = self.model.scale * self.model.weight_change(self.rises(change))
        weight_change = jnp.broadcast_to(weight_change[:, None, None], self.means[:, :1].shape)
        return super().by_differences(change) + cover.holders.sum_terms(
            lambda region, point: region[:, 3] * _slope(point, region),
            cover.holder_weight,
            jnp.hstack([self.means, weight_change]),
            jnp.stack([self.p, self.log_p], axis=1),
        )

    def by_sums(self, change: jax.Array) -> jax.Array:
        cover, model, absolute = self.problem.cover, self.model, self.p * change
        own = (absolute * self.log_p).sum(axis=1, keepdims=True)
        if self.paired:  # The rarer class knows its change more exactly.
            absolute = jnp.where(self.p[:, :1] < 0.5, absolute[:, :1], -absolute[:, 1:])
        both = cover.region_means(jnp.hstack([absolute, own]))
        means = jnp.hstack([both[:, :1], -both[:, :1]]) if self.paired else both[:, :-1]
        rise = model.scale * (both[:, -1] - (means * self.log_q).sum(axis=1))

        weight_change = (model.scale * model.weight_change(rise))[:, None]
        terms = self.region_curvature * means + weight_change * self.log_q
        if self.paired:  # Only differences between the classes count.
            terms = terms[:, :1] - terms[:, 1:]
        both = cover.point_sums(jnp.hstack([terms, weight_change]))
        sums = jnp.pad(both[:, :1], ((0, 0), (0, 1))) if self.paired else both[:, :-1]
        # A shared column leaves a constant in each row, large enough to spoil inner products.
        return self.problem.centred(
            self.p, self.problem.degree * change + self.log_p * both[:, -1:] - sums
        )


def _slope(point: jax.Array, region: jax.Array) -> jax.Array:
    """`log(p / q)` from rows of `(p, log p)` and of `(q, its relative error, log q)`.

    It keeps two thirds of the digits however close they are, and takes no logarithm.
    """
    p, q = point[:, 0], region[:, 0]
    near = 2 * (p - q) / (p + q)
    close = jnp.abs(near) < float(jnp.finfo(p.dtype).eps) ** (1 / 3)
    return jnp.where(close, near, point[:, 1] - region[:, 2]) - region[:, 1]
