"""The default classifier as one pure function: propagate, estimate the shares, sharpen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jinforeg.covers.cover import Cover
from jinforeg.evidence import device_evidence
from jinforeg.hardware import with_spare_classes
from jinforeg.solvers.links import Links, link_points
from jinforeg.solvers.propagation import point_votes, potentials
from jinforeg.solvers.sharpening import N_SWEEPS, check_prior, neighbour_beliefs, with_evidence
from jinforeg.tuning.shares import estimate_shares

# An estimated prior is held at first only, so that the cover can then overrule it. Sweeps with
# nothing held soon stop gaining.
SWEEPS_HELD_AT_ESTIMATE, SWEEPS_AT_ESTIMATE = 15, 30


class Classification(NamedTuple):
    """The default classifier's result, before calibration."""

    probs: jax.Array  # (n, K)
    class_prior: jax.Array  # (K,): as given, or as estimated
    reached: jax.Array  # (n,): connected to some evidence; other rows hold `class_prior`
    converged: jax.Array
    n_iter: jax.Array  # steps of the linear solve


def classify(
    cover: Cover, y: Any, class_prior: Any = None, *, n_classes: int | None = None
) -> Classification:
    """Classify every row of a cover from a little evidence. Safe under `jit` and `vmap`.

    This is `propagate` (eq. 7 at large strength), then `sharpen`. Without `class_prior`, the class
    shares are estimated from the cover, and only leant on. `InfoRegClassifier` adds calibration.

    >>> from jinforeg.covers.knn import knn_cover
    >>> cover = knn_cover([[0.0], [1.0], [2.5], [3.5]], k=2)
    >>> classify(cover, [0, -1, -1, 1]).probs.argmax(axis=1).tolist()
    [0, 0, 1, 1]
    """
    evidence = device_evidence(y, n_classes, cover.n_rows)
    prior = None if class_prior is None else check_prior(class_prior, evidence.shape[1])
    return _classify(cover, evidence, prior)


def classify_points(
    links: Links, votes: jax.Array, prior: jax.Array, estimate: Any
) -> Classification:
    """`classify` on points, with `probs` as they are before each point's own evidence counts.

    `prior` is ignored where `estimate` is true. One program serves both, and every fold.
    """
    n_classes, votes, prior = len(prior), with_spare_classes(votes), with_spare_classes(prior)
    (scores, converged, n_iter), possible = potentials(links, votes)
    leak = links.leak(scores)
    prior = lax.cond(
        estimate, lambda: estimate_shares(links, scores, leak, possible, votes), lambda: prior
    )
    n_sweeps = jnp.where(estimate, SWEEPS_AT_ESTIMATE, N_SWEEPS)
    n_held = jnp.where(estimate, SWEEPS_HELD_AT_ESTIMATE, N_SWEEPS)
    beliefs = neighbour_beliefs(links, scores, leak, possible, votes, prior, n_sweeps, n_held)
    beliefs, prior = beliefs[:, :n_classes], prior[:n_classes]
    return Classification(beliefs, prior, possible.any(axis=1), converged, n_iter)


@jax.jit
def _classify(cover: Cover, evidence: jax.Array, prior: jax.Array | None) -> Classification:
    votes = point_votes(cover, evidence)
    given = jnp.zeros_like(votes[0]) if prior is None else prior.astype(votes.dtype)
    result = classify_points(link_points(cover), votes, given, prior is None)
    probs = with_evidence(cover, result.probs, evidence)
    valid = result.converged & jnp.isfinite(probs).all()
    return result._replace(probs=probs, reached=cover.to_rows(result.reached), converged=valid)
