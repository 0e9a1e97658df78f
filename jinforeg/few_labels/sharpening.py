"""The second few-label step: keep information low in each region, and high overall."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jinforeg.checks import is_traced
from jinforeg.covers.cover import Cover
from jinforeg.evidence import device_evidence
from jinforeg.few_labels.links import Links, link_points
from jinforeg.few_labels.propagation import point_votes
from jinforeg.numerics import group_sums, normalised, ratio
from jinforeg.objectives.free_energy import posterior
from jinforeg.settings import TUNED
from jinforeg.types import MatrixLike

# Rescalings that bring the start to the class prior.
BALANCING_STEPS = 10
# Keeps logarithms finite, and a class that evidence excludes out of reach of any multiplier.
LEAST_PROBABILITY = 1e-12
MAX_MULTIPLIER = 1e3


def sharpen(
    cover: Cover,
    scores: ArrayLike,
    y: MatrixLike,
    class_prior: ArrayLike,
    *,
    n_sweeps: ArrayLike = TUNED.sweeps_at_prior,
    n_held: ArrayLike = TUNED.sweeps_at_prior,
    temperature: ArrayLike = TUNED.temperature,
) -> jax.Array:
    """Class probabilities from the `scores` of `propagate`, with boundaries in sparse places.

    Each sweep lowers the local information `sum_i KL(p_i || q_i)` (eq. 1), where `q_i` is the
    mean over the links of `i`, less `1 - temperature` times the global `I(x; y)`:

        p_i = evidence_i * anchor_i * m * q_i ** (1 / temperature), normalised.

    The multipliers `m` hold the class shares at `class_prior` for the first `n_held` sweeps;
    after those the shares are free. The anchor gives back what the links leak of the `scores`,
    and is near one on well-separated classes. Rows that no evidence reaches get `class_prior`.

    Args:
        cover: The regions over `n` rows, such as `knn_cover(X)`.
        scores: Class scores `(n, K)` with about unit variance.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        class_prior: The share of each class `(K,)`, in any unit.
        n_sweeps: The sweeps to make.
        n_held: The first sweeps, during which the shares are held.
        temperature: Above 0 and at most 1. Lower values sharpen sooner.

    Returns:
        Probabilities `(n, K)`.

    >>> from jinforeg.covers.knn import knn_cover
    >>> from jinforeg.few_labels.propagation import propagate
    >>> cover, y = knn_cover([[0.0], [1.0], [2.5], [3.5]], k=2), [0, -1, -1, 1]
    >>> sharpen(cover, propagate(cover, y).scores, y, [0.5, 0.5]).argmax(axis=1).tolist()
    [0, 0, 1, 1]
    """
    scores = scores if is_traced(scores) else np.asarray(scores, float)
    if np.ndim(scores) != 2 or np.shape(scores)[0] != cover.n_rows:
        raise ValueError(f"scores has shape {np.shape(scores)} for {cover.n_rows} rows.")
    if not is_traced(scores) and not np.all(scores < np.inf):  # type: ignore[operator]
        raise ValueError("scores contains NaN or +inf.")
    if not is_traced(temperature) and not 0 < temperature <= 1:  # type: ignore[operator]
        raise ValueError(f"temperature must be above 0 and at most 1, not {temperature}.")
    n_classes = np.shape(scores)[1]
    evidence = device_evidence(y, n_classes, cover.n_rows)
    prior = check_prior(class_prior, n_classes)
    return _sharpen(cover, scores, evidence, prior, n_sweeps, n_held, temperature)


def check_prior(class_prior: Any, n_classes: int) -> Any:
    """`class_prior` scaled to sum to one. Traced values that would be refused give NaN."""
    xp: Any = jnp if is_traced(class_prior) else np
    prior = xp.asarray(class_prior, float)
    if prior.shape != (n_classes,):
        raise ValueError(f"class_prior has shape {prior.shape}, but there are {n_classes} classes.")
    valid = (xp.isfinite(prior) & (prior >= 0)).all() & (prior > 0).any()
    if xp is np and not valid:
        raise ValueError(f"class_prior must be finite, non-negative and not all zero: {prior}.")
    return xp.where(valid, prior / prior.sum(), xp.nan)


def neighbour_beliefs(
    links: Links,
    scores: jax.Array,
    leak: jax.Array,
    possible: jax.Array,
    votes: jax.Array,
    prior: jax.Array,
    n_sweeps: ArrayLike,
    n_held: ArrayLike,
    temperature: ArrayLike = TUNED.temperature,
) -> jax.Array:
    """`sharpen` on points: what its links say of each point, before its own evidence counts."""
    reached = possible.any(axis=1, keepdims=True)
    mass = normalised(links.mass * reached[:, 0])
    target = normalised(prior * (votes.sum(axis=0) > 0))
    evidence = jnp.where(votes.sum(axis=1, keepdims=True) > 0, votes, possible | ~reached)

    def rebalanced(multiplier: jax.Array, p: jax.Array) -> jax.Array:
        shares = jnp.matmul(mass, p, precision=lax.Precision.HIGHEST)
        multiplier *= ratio(target, shares)
        return jnp.clip(multiplier, 1 / MAX_MULTIPLIER, MAX_MULTIPLIER)

    def balance(_: jax.Array, multiplier: jax.Array) -> jax.Array:
        return rebalanced(multiplier, normalised(evidence * start * multiplier[None, :]))

    # Squashed, so that the spikes at the labels cannot overflow.
    start = jnp.exp(TUNED.start_slope * jnp.clip(scores, -10, 10))
    multiplier = links.loop(0, BALANCING_STEPS, balance, jnp.ones_like(prior))
    odds = ratio(multiplier, target)
    anchor = (start * (odds / odds.max())[None, :]) ** jnp.minimum(leak / TUNED.full_leak, 1) ** 2
    anchored = evidence * anchor

    def sweep(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        belief, multiplier = state
        p = normalised(anchored * belief * multiplier[None, :])
        multiplier = jnp.where(index == 0, 1, rebalanced(multiplier, p))
        belief = jnp.exp(jnp.log(links.means(p) + LEAST_PROBABILITY) / temperature)
        return belief, jnp.where(index < n_held, multiplier, 1)

    belief, multiplier = links.loop(0, n_sweeps, sweep, (start / anchor, multiplier))
    belief *= possible * anchor * multiplier[None, :]
    return jnp.where(reached, normalised(belief), prior[None, :])


def with_evidence(cover: Cover, beliefs: jax.Array, evidence: jax.Array) -> jax.Array:
    """Probabilities per row, by Bayes' rule where there is evidence. Duplicates take the mean."""
    merged = normalised(point_votes(cover, posterior(cover.to_rows(beliefs), evidence)))
    return cover.to_rows(jnp.where(merged.any(axis=1, keepdims=True), merged, beliefs))


@jax.jit
def _sharpen(
    cover: Cover, scores: jax.Array, evidence: jax.Array, prior: jax.Array, *schedule: ArrayLike
) -> jax.Array:
    links, votes = link_points(cover), point_votes(cover, evidence)
    scores = cover.to_points(jnp.maximum(scores, -10).astype(votes.dtype))
    possible = group_sums(votes, links.component) > 0
    leak, prior = links.leak(possible * scores), prior.astype(votes.dtype)
    beliefs = neighbour_beliefs(links, scores, leak, possible, votes, prior, *schedule)
    return with_evidence(cover, beliefs, evidence)
