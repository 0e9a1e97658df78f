"""The default classifier as one pure function: propagate, estimate the shares, sharpen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from numpy.typing import ArrayLike

from jinforeg.covers.cover import Cover
from jinforeg.devices import with_spare_classes
from jinforeg.evidence import device_evidence
from jinforeg.few_labels.links import Links, link_points
from jinforeg.few_labels.propagation import point_votes, potentials
from jinforeg.few_labels.shares import estimate_shares
from jinforeg.few_labels.sharpening import N_SWEEPS, check_prior, neighbour_beliefs, with_evidence
from jinforeg.types import MatrixLike

# An estimated prior is held at first only, so that the cover can then overrule it. Sweeps with
# nothing held soon stop gaining.
SWEEPS_HELD_AT_ESTIMATE, SWEEPS_AT_ESTIMATE = 15, 30


class Classification(NamedTuple):
    """The result of `classify`, before any calibration.

    Attributes:
        probs: The distribution of each row `(n, K)`.
        class_prior: The class shares `(K,)`, as given or as estimated.
        reached: Whether each row is connected to some evidence `(n,)`. Others hold `class_prior`.
        converged: Whether the linear solve settled, and the result is finite.
        n_iter: The steps of the linear solve.
    """

    probs: jax.Array
    class_prior: jax.Array
    reached: jax.Array
    converged: jax.Array
    n_iter: jax.Array


def classify(
    cover: Cover,
    y: MatrixLike,
    class_prior: ArrayLike | None = None,
    *,
    n_classes: int | None = None,
) -> Classification:
    """Classify every row of a cover from a little evidence. Safe under `jit` and `vmap`.

    This is `propagate` (eq. 7 at large strength), then `sharpen`. Without `class_prior`, the class
    shares are estimated from the cover, and only leant on. `InfoRegClassifier` adds calibration.

    Args:
        cover: The regions over `n` rows, such as `knn_cover(X)`.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        class_prior: The share of each class `(K,)`. By default it is estimated.
        n_classes: `K`, if `y` is a traced label vector or its last class has no label.

    Returns:
        Probabilities for every row.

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
