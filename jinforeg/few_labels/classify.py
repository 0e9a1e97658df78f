"""Few labels on a cover as one pure function: propagate, estimate the shares, sharpen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jinforeg.checks import is_traced
from jinforeg.covers.cover import Cover
from jinforeg.devices import with_spare_classes
from jinforeg.evidence import device_evidence
from jinforeg.few_labels.links import Links, link_points
from jinforeg.few_labels.propagation import is_valid, point_votes, potentials
from jinforeg.few_labels.shares import estimate_shares
from jinforeg.few_labels.sharpening import check_prior, neighbour_beliefs, with_evidence
from jinforeg.settings import TUNED
from jinforeg.types import MatrixLike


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
    shares are estimated from the cover, and only leant on. It is differentiable in the evidence
    and, through a soft cover, in the features. `InfoRegClassifier` mixes it with other models.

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
    if prior is not None:
        check_named_classes(prior, evidence.any(axis=0))
    return _classify(cover, evidence, prior)


def check_named_classes(prior: Any, named: Any) -> None:
    """Refuse a known prior that gives a share to a class which the mask `named` leaves out."""
    if not is_traced(prior, named) and (prior[~np.asarray(named)] > 0).any():
        raise ValueError(
            "class_prior gives a share to a class that has no label, so no row could be given to "
            "it. Label a row of each class, or set that share to zero."
        )


def classify_points(links: Links, votes: jax.Array, prior: jax.Array | None) -> Classification:
    """`classify` on points, with `probs` as they are before each point's own evidence counts."""
    (scores, converged, n_iter), possible = potentials(links, votes)
    leak, n_sweeps, n_held = links.leak(scores), TUNED.sweeps_at_prior, TUNED.sweeps_at_prior
    if prior is None:
        prior = estimate_shares(links, scores, leak, possible, votes, n_iter)
        n_sweeps, n_held = TUNED.sweeps_at_estimate, TUNED.sweeps_at_estimate // 2
    beliefs = neighbour_beliefs(links, scores, leak, possible, votes, prior, n_sweeps, n_held)
    return Classification(beliefs, prior, possible.any(axis=1), converged, n_iter)


@jax.jit
def _classify(cover: Cover, evidence: jax.Array, prior: jax.Array | None) -> Classification:
    votes, n_classes = with_spare_classes(point_votes(cover, evidence)), evidence.shape[1]
    prior = None if prior is None else with_spare_classes(prior.astype(votes.dtype))
    beliefs, prior, reached, converged, n_iter = classify_points(link_points(cover), votes, prior)
    probs = with_evidence(cover, beliefs[:, :n_classes], evidence)
    converged &= is_valid(cover, evidence) & jnp.isfinite(probs).all()
    return Classification(probs, prior[:n_classes], cover.to_rows(reached), converged, n_iter)
