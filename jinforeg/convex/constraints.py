"""The three ways to hold a solution to its labels (section 3.1 and eq. 7), as one description."""

import jax
import jax.numpy as jnp

from jinforeg.covers.cover import Cover
from jinforeg.evidence import has_evidence
from jinforeg.numerics import group_sums, normalised, ratio, take
from jinforeg.types import Constraint, pytree


@pytree
class Budget:
    """exp-lbl, as `sum(cost * p) <= limit`, where each point's cheapest class costs nothing."""

    cost: jax.Array
    limit: jax.Array

    def excess(self, p: jax.Array) -> jax.Array:
        """How far `p` overspends, relative to the limit."""
        return ratio((self.cost * p).sum() - self.limit, self.limit)


@pytree
class Likelihood:
    """The loss of eq. 7: `-sum_l weight_l log(evidence_l . p[point_l])`."""

    evidence: jax.Array
    point: jax.Array
    weight: jax.Array

    def value(self, p: jax.Array) -> jax.Array:
        # A chance near one has lost the digits of its loss, which the other classes still hold.
        best = jnp.where(self.weight > 0, self.evidence.max(axis=1), 1)
        miss = ((1 - self.evidence / best[:, None]) * take(p, self.point)).sum(axis=1)
        near = jnp.log(best) + jnp.log1p(-jnp.minimum(miss, 0.5))
        return -(self.weight * jnp.where(miss < 0.5, near, jnp.log(self._chance(p)))).sum()

    def gradient(self, p: jax.Array) -> jax.Array:
        return -self._on_points(self.weight[:, None] * self._slope(p), p)

    def curvature(self, p: jax.Array, change: jax.Array) -> jax.Array:
        """The Hessian times `change`."""
        slope = self._slope(p)
        along = self.weight * (slope * take(change, self.point)).sum(axis=1)
        return self._on_points(along[:, None] * slope, p)

    def stiffness(self, p: jax.Array) -> jax.Array:
        """Each point's largest curvature along its simplex, for relative changes of `p`."""
        spread = (take(p, self.point) * (self._slope(p) - 1) ** 2).sum(axis=1)
        return self._on_points(self.weight * spread, p)

    def _chance(self, p: jax.Array) -> jax.Array:
        return jnp.where(self.weight > 0, (self.evidence * take(p, self.point)).sum(axis=1), 1)

    def _slope(self, p: jax.Array) -> jax.Array:
        return self.evidence / self._chance(p)[:, None]

    def _on_points(self, per_row: jax.Array, p: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(per_row, self.point, len(p))


@pytree
class LabelTerms:
    """What the labels ask of the points.

    Entries that are not `free` keep their value in `start`, and each point's free entries keep
    their sum.
    """

    start: jax.Array
    free: jax.Array
    labelled: jax.Array
    reached: jax.Array
    feasible: jax.Array
    budget: Budget | None = None
    likelihood: Likelihood | None = None


def unequal_weights(evidence: jax.Array) -> jax.Array:
    """Rows that are a prior or votes, not a label or a set."""
    return ((evidence > 0) & ~_favoured(evidence)).any(axis=1)


def noisy_target(evidence: jax.Array, b: jax.Array) -> jax.Array:
    """fix-lbl: `1 - b` spread evenly inside each row's set and `b` evenly outside it."""
    inside = evidence > 0
    size = inside.sum(axis=1, keepdims=True).astype(evidence.dtype)
    target = jnp.where(inside, (1 - b) / jnp.maximum(size, 1), b / (evidence.shape[1] - size))
    return jnp.where(size > 0, target, 0)


def label_terms(
    cover: Cover,
    evidence: jax.Array,
    point: jax.Array,
    constraint: Constraint,
    b: jax.Array,
    penalised: jax.Array | None = None,
) -> LabelTerms:
    """The terms for the rows of `evidence`, which lie at the cover's points `point`.

    A penalty on the points `penalised` may want any class anywhere, so then nothing is decided
    in advance but what the labels demand.
    """
    labelled = has_evidence(evidence).astype(evidence.dtype)[:, None]
    target = noisy_target(evidence, b) if constraint == "fixed" else evidence
    n_classes = evidence.shape[1]

    def parts(table: jax.Array) -> list[jax.Array]:
        return jnp.split(table, [1, 1 + n_classes], axis=1)

    against = labelled * ~_favoured(evidence)
    table = jax.ops.segment_sum(jnp.hstack([labelled, target, against]), point, len(cover.mass))
    count, total, dissent = parts(table)
    count_around, total_around, dissent_around = parts(group_sums(table, cover.component))
    reached = count_around > 0

    # Start each component at its mean label. A class that it never names stays at zero.
    start = jnp.where(reached, total_around / jnp.maximum(count_around, 1), 1 / n_classes)
    free = reached & (total_around > 0)
    # Where one class suits every label of a component, it is optimal throughout.
    least_dissent = dissent_around.min(axis=1, keepdims=True)
    settled = reached & (least_dissent == 0)
    if penalised is not None:
        start = (start + 1 / n_classes) / 2
        free = jnp.zeros_like(free).at[penalised].set(True)
    feasible = jnp.isfinite(evidence).all() & labelled.any() & (b >= 0) & (b < 0.5)
    budget = likelihood = None

    if constraint == "likelihood":
        likelihood = Likelihood(evidence, point, labelled[:, 0] / labelled.sum())
    else:
        feasible &= ~unequal_weights(evidence).any()
    if constraint == "fixed":
        settled &= b == 0
        start = jnp.where(count > 0, total / jnp.maximum(count, 1), start)
        free &= dissent == 0
    if constraint == "expected":
        forced = dissent.min(axis=1, keepdims=True)  # by duplicates that disagree
        budget = Budget((dissent - forced) / labelled.sum(), b - forced.sum() / labelled.sum())
        rounding = 4 * jnp.finfo(b.dtype).eps * b
        feasible &= budget.limit >= -rounding
        constant_errors = (count * least_dissent / jnp.maximum(count_around, 1)).sum()
        settled |= reached & (constant_errors / labelled.sum() <= b + rounding)
        free &= (budget.limit > rounding) | (budget.cost == 0)
        start = jnp.where(reached, normalised(free * start), start)

    settled &= penalised is None
    consensus = normalised((dissent_around == least_dissent).astype(start.dtype))
    free &= ~settled & (free.sum(axis=1, keepdims=True) > 1)
    start = jnp.where(settled, consensus, start)
    return LabelTerms(start, free, count[:, 0] > 0, reached[:, 0], feasible, budget, likelihood)


def _favoured(evidence: jax.Array) -> jax.Array:
    return evidence >= evidence.max(axis=1, keepdims=True) * (1 - 1e-6)
