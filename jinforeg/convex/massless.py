"""Points without mass, as the limit of points with a little.

Such a point adds nothing to the objective, wherever it lies. But with any mass at all it would lie
at the weighted geometric mean of its regions' means, and derivatives in its mass depend on that.
"""

import jax
import jax.numpy as jnp

from jinforeg.convex.problem import Problem
from jinforeg.covers.cover import Cover
from jinforeg.numerics import floored, is_largest, normalised, ratio


def latent_coefficient(cover: Cover) -> jax.Array:
    """`M*/V` of each region that has any mass, even if it all lies on one point."""
    usable = (cover.region_mass > 0) & (cover.variance > 0)
    return jnp.where(usable, cover.adjusted_mass / jnp.where(usable, cover.variance, 1), 0)


def place_massless(problem: Problem, p: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`p` with its massless points at their limits, and which of those a label reaches."""
    cover, labels = problem.cover, problem.labels
    pull = ratio(latent_coefficient(cover), cover.region_mass)[:, None]
    reached = cover.region_means(labels.reached)[:, None] > 0
    if problem.penalty is None:
        pull *= reached
    log_q = jnp.log(floored(cover.region_means(p)))
    sums = cover.holders.product(
        cover.transposed(cover.membership), pull * jnp.hstack([log_q, reached, jnp.ones_like(pull)])
    )
    logits, reach, total = jnp.split(sums, [p.shape[1], p.shape[1] + 1], axis=1)
    moved = (cover.mass[:, None] == 0) & (total > 0)
    if problem.penalty is not None:
        moved &= problem.penalty.influence(p) == 0
    # A labelled one is its own component, and keeps to the classes that its label favours.
    favoured = ~labels.reached[:, None] | is_largest(labels.start)
    logits = jnp.where(favoured, ratio(logits, total), -jnp.inf)
    share = normalised(jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=1, keepdims=True))))
    limit = p.sum(axis=1, keepdims=True, where=favoured) * share
    return jnp.where(moved & favoured, limit, p), (moved & (reach > 0))[:, 0]
