"""The Newton system of the minimax criterion, in which the weights answer each change of `p`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jinforeg.objectives.information import ratio
from jinforeg.solvers.coarse import join_patches
from jinforeg.solvers.hessian import Hessian
from jinforeg.solvers.problem import Problem


class Response(NamedTuple):
    """How each region's weight follows `f = scale * I`, at first order and keeping their sum."""

    scale: jax.Array
    extra: jax.Array  # the weight above that of the tie-break
    lead: jax.Array  # f, less the level of the regions at the maximum
    stiffness: jax.Array

    def shift(self, rise: jax.Array) -> jax.Array:
        """The change of the weights for a `rise` of `f`."""
        return self.stiffness * self._centred(rise)

    def penalty(self, rise: jax.Array) -> jax.Array:
        """The term of the augmented Lagrangian whose gradient in `f` is `shift(lead + rise)`."""
        return (self.stiffness * self._centred(self.lead + rise) ** 2).sum() / 2

    def _centred(self, values: jax.Array) -> jax.Array:
        return values - ratio((self.stiffness * values).sum(), self.stiffness.sum())


class ReweightedHessian(Hessian):
    """The curvature of a weighted problem plus the penalty of a `Response`.

    `I_Q` has the slope `P(i|Q) (log p_i - log q_Q)`, so the penalty costs one more column in each
    of the two products that the plain curvature takes. Two classes share one column.
    """

    def __init__(
        self,
        problem: Problem,
        p: jax.Array,
        value: jax.Array,
        patch: jax.Array,
        response: Response,
        tie_break: Problem,
    ) -> None:
        shifted = response.scale * (response.extra + response.shift(response.lead))
        heavy = Problem.weighted(problem.cover, problem.labels, shifted)
        patches = join_patches(problem.cover, problem.coefficient, patch)
        super().__init__(problem, p, value, heavy.gradient(p), patches)
        # Where the heavy terms are flat the tie-break decides, but rounding would absorb it in
        # their sums. So it is added once they have cancelled.
        self.gradient += self.as_residual(tie_break.information_gradient(p))
        # Labels push light points far harder than these curve: stop the model short of p < 0.
        self.damping += jnp.maximum(self.gradient - problem.degree, 0)
        self.response, self.log_p, self.log_q = response, jnp.log(p), jnp.log(self.q)
        # Chains of pairs gain little from sharing a column, and long ones need every digit.
        self.paired = p.shape[1] == 2 and len(problem.cover.weight) > 2

    def rises(self, absolute: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The changes of `q` and of `f`, for an absolute change of `p`."""
        own = (absolute * self.log_p).sum(axis=1, keepdims=True)
        if self.paired:  # The rarer class knows its change more exactly.
            absolute = jnp.where(self.p[:, :1] < 0.5, absolute[:, :1], -absolute[:, 1:])
        both = self.problem.cover.region_means(jnp.hstack([absolute, own]))
        means = jnp.hstack([both[:, :1], -both[:, :1]]) if self.paired else both[:, :-1]
        return means, self.response.scale * (both[:, -1] - (means * self.log_q).sum(axis=1))

    def times(self, change: jax.Array) -> jax.Array:
        # A shared column leaves a constant in each row, large enough to spoil inner products.
        return self.problem.centred(self.p, super().times(change))

    def through_regions(self, absolute: jax.Array) -> jax.Array:
        means, rise = self.rises(absolute)
        shift = (self.response.scale * self.response.shift(rise))[:, None]
        pulls = self.pull * means + shift * self.log_q
        if self.paired:  # Only differences between the classes count.
            pulls = pulls[:, :1] - pulls[:, 1:]
        both = self.problem.cover.point_sums(jnp.hstack([pulls, shift]))
        sums = jnp.pad(both[:, :1], ((0, 0), (0, 1))) if self.paired else both[:, :-1]
        return self.log_p * both[:, -1:] - sums
