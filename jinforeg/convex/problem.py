"""Minimise `sum_Q c_Q I_Q` with label terms and a penalty: value, gradient and certificate."""

from typing import Self

import jax
import jax.numpy as jnp

from jinforeg.convex.constraints import LabelTerms, Likelihood
from jinforeg.convex.jaxopt_tools import bisect
from jinforeg.convex.penalty import Penalty
from jinforeg.covers.cover import Cover
from jinforeg.numerics import floored, normalised, ratio
from jinforeg.objectives.information import information_of_points, log_ratio
from jinforeg.types import pytree

# The budget's multiplier is sought as a sinh, which is fine near zero and reaches 1e21 here: the
# labelled points may differ that much in how stiffly their regions hold them.
TILT_LIMIT = 50.0
# Probabilities below this weigh too little for a Newton step to place them.
NEGLIGIBLE = 1e-4
# No solver brings them back quickly, so a start lifts them to this.
LEAST_START = 1e-3
# Weights that span more than this are stiff. Those of most real data span less.
STIFF_RANGE = 1e3


@pytree
class Problem:
    """A weighted sum of region information, plus the likelihood and the penalty, if any."""

    cover: Cover
    labels: LabelTerms
    coefficient: jax.Array  # c
    degree: jax.Array  # d = W'c, as a column
    penalty: Penalty | None = None

    @classmethod
    def weighted(
        cls,
        cover: Cover,
        labels: LabelTerms,
        coefficient: jax.Array,
        penalty: Penalty | None = None,
    ) -> Self:
        return cls(cover, labels, coefficient, cover.point_sums(coefficient)[:, None], penalty)

    def reweighted(self, coefficient: jax.Array) -> Self:
        return self.weighted(self.cover, self.labels, coefficient, self.penalty)

    @property
    def terms(self) -> list[Likelihood | Penalty]:
        """What the objective holds beside the information."""
        return [term for term in (self.labels.likelihood, self.penalty) if term is not None]

    @property
    def least_weight(self) -> jax.Array:
        """That of the weakest region, or of the likelihood."""
        least = self.coefficient.min(where=self.coefficient > 0, initial=jnp.inf)
        if self.labels.likelihood is None:
            return least
        return jnp.minimum(least, self.labels.likelihood.weight.max())

    @property
    def is_stiff(self) -> jax.Array:
        """Whether the strongest terms can hide the weakest from an ordinary step."""
        return self.coefficient.max() > STIFF_RANGE * self.least_weight

    def loss(self, p: jax.Array) -> jax.Array:
        return sum((term.value(p) for term in self.terms), jnp.zeros((), p.dtype))

    def penalty_size(self, p: jax.Array) -> jax.Array | float:
        """What to add to the objective, to get a size that tolerances can be relative to."""
        return 0.0 if self.penalty is None else self.penalty.size(p)

    def value(self, p: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The objective, and `I_Q` for each region."""
        information = information_of_points(p, self.cover)
        return (self.coefficient * information).sum() + self.loss(p), information

    def gradient(self, p: jax.Array) -> jax.Array:
        return self.information_gradient(p) + self.loss_gradient(p)

    def information_gradient(self, p: jax.Array, means: jax.Array | None = None) -> jax.Array:
        """`sum_Q c_Q P(i|Q) log(p_i / q_Q)` (eq. 4). `means` are the `exact_means` of `p`."""
        cover, means = self.cover, self.exact_means(p) if means is None else means
        c = jnp.broadcast_to(self.coefficient[:, None, None], means[:, :1].shape)
        return cover.holders.sum_terms(
            lambda region, p: region[:, 2] * (log_ratio(p, region[:, 0]) - region[:, 1]),
            cover.holder_weight,
            jnp.hstack([means, c]),
            p,
        )

    def exact_means(self, p: jax.Array) -> jax.Array:
        """`q` and its relative rounding error `(regions, 2, K)`, which can drown a gradient."""
        q = self.cover.region_means(p)
        q = jnp.where(q > 0, q, 1)
        error = self.cover.members.sum_terms(jnp.subtract, self.cover.weight, p, q) / q
        return jnp.stack([q, error], axis=1)

    def metric(self, p: jax.Array) -> jax.Array:
        """Each point's own curvature for relative changes of `p`: positive, often a column."""
        metric = self.degree
        if self.labels.likelihood is not None:
            metric += self.labels.likelihood.stiffness(p)[:, None]
        if self.penalty is not None:
            # Where nothing else curves, the slope bounds the step.
            slope = jnp.abs(self.centred(p, self.penalty.gradient(p)))
            metric = jnp.where(metric > 0, metric, slope) + self.penalty.stiffness(p)
        return jnp.where(metric > 0, metric, 1)

    def relax(self, p: jax.Array, size: jax.Array) -> jax.Array:
        """Move each point to its best place given the region means; `size` 1 goes all the way."""
        log_q = jnp.log(floored(self.cover.region_means(p)))
        log_p = jnp.log(p)
        pull = self.cover.point_sums(self.coefficient[:, None] * log_q)
        gradient = self.degree * log_p - pull + self.loss_gradient(p)
        metric = self.metric(p)
        return self.feasible_point(log_p - size * self.centred(p, gradient) / metric, metric)

    def relax_small_entries(self, p: jax.Array, size: jax.Array) -> jax.Array:
        """`relax` only what Newton steps leave far behind: too low, or tiny and too high."""
        relaxed = self.relax(p, size)
        if self.penalty is None:
            too_high = (p < NEGLIGIBLE) & (p > 2 * relaxed)
            restored = jnp.where(too_high | (p < relaxed / 2), relaxed, p)
        else:  # A penalty can tie all points together, and then their separate moves overshoot.
            restored = jnp.where(p < NEGLIGIBLE, jnp.clip(relaxed, p / 8, 2 * NEGLIGIBLE), p)
        return self.feasible_point(jnp.log(restored), self.metric(p))

    def feasible_point(self, logits: jax.Array, metric: jax.Array) -> jax.Array:
        """The feasible point nearest to `exp(logits)` in the divergence weighted by `metric`."""
        budget = self.labels.budget
        if budget is None:
            return self.from_logits(logits)
        tilt = jnp.where(self.labels.free, budget.cost / metric, 0)
        tilt *= ratio(budget.cost.sum(), (budget.cost * tilt).sum())

        def tilted(x: jax.Array) -> jax.Array:
            return self.from_logits(logits - jnp.sinh(x) * tilt)

        def overspent(x: jax.Array) -> jax.Array:
            return jnp.where(tilt.any(), budget.excess(tilted(x)), 0)

        return tilted(bisect(overspent, TILT_LIMIT, logits.dtype))

    def from_logits(self, logits: jax.Array) -> jax.Array:
        """The free entries in proportion to `exp(logits)`, and the others as they must be."""
        free, start = self.labels.free, self.labels.start
        logits = jnp.where(free, logits, jnp.finfo(logits.dtype).min / 2)
        return floored(jnp.where(free, self.free_mass * jax.nn.softmax(logits, axis=1), start))

    @property
    def free_mass(self) -> jax.Array:
        return jnp.where(self.labels.free, self.labels.start, 0).sum(axis=1, keepdims=True)

    def centred(self, p: jax.Array, values: jax.Array) -> jax.Array:
        """`values` less their mean under `p`, on the free entries; zero on the others."""
        mean = (normalised(jnp.where(self.labels.free, p, 0)) * values).sum(axis=1, keepdims=True)
        return jnp.where(self.labels.free, values - mean, 0)

    def multiplier(self, p: jax.Array, gradient: jax.Array) -> jax.Array:
        """The budget's Lagrange multiplier, by least squares. It is negative if less is better."""
        if self.labels.budget is None:
            return jnp.zeros((), p.dtype)
        cost = self.centred(p, self.labels.budget.cost)
        along = p * cost / self.metric(p)
        return -ratio((along * self.centred(p, gradient)).sum(), (along * cost).sum())

    def budget_noise(self, p: jax.Array, gradient: jax.Array) -> jax.Array | float:
        """What the rounding of the budget is worth in the objective."""
        if (budget := self.labels.budget) is None:
            return 0.0
        return 4 * jnp.finfo(p.dtype).eps * jnp.abs(self.multiplier(p, gradient) * budget.limit)

    def gap(self, p: jax.Array, value: jax.Array, gradient: jax.Array) -> jax.Array:
        """A bound on `value` minus the optimum: a convex function lies above its tangent."""
        free = self.labels.free
        size = (jnp.abs(gradient) * p).sum(where=free) + value + self.penalty_size(p)
        slack = jnp.zeros_like(value)
        if (budget := self.labels.budget) is not None:
            multiplier = jnp.maximum(self.multiplier(p, gradient), 0)
            gradient += multiplier * budget.cost
            slack = multiplier * jnp.abs(budget.limit - (budget.cost * p).sum())
        # Leave room for the rounding of these sums.
        gap = tangent_gap(p, gradient, free) + slack + 16 * jnp.finfo(p.dtype).eps * size
        return jnp.minimum(gap, value) if self.penalty is None else gap  # Only it can be negative.

    def loss_gradient(self, p: jax.Array) -> jax.Array | float:
        return sum((term.gradient(p) for term in self.terms), 0.0)


def tangent_gap(p: jax.Array, gradient: jax.Array, free: jax.Array) -> jax.Array:
    """The Frank-Wolfe gap: how far the tangent at `p` falls as each row's `free` entries move."""
    lowest = gradient.min(axis=1, keepdims=True, where=free, initial=jnp.inf)
    return (p * (gradient - lowest)).sum(where=free)
