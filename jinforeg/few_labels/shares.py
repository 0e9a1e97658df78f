"""Class shares read from the cover, and shrunk towards those of the labels by empirical Bayes."""

import jax
import jax.numpy as jnp
from jax import lax

from jinforeg.few_labels.links import MAX_SCORE, Links
from jinforeg.numerics import normalised, ratio

# Walk steps shared by the labels of a class: a lone label must probe a wide patch, to say more
# about its class than about its own spot.
PATCH_STEPS = 50
# The walk along neighbour lists: its length, and its chance of going on at each step.
DRIFT_STEPS = 40
DRIFT_PERSISTENCE = 0.98
# Labels per class at which the two readings count alike. The drift needs fewer labels, but it
# favours dense classes however many there are.
EQUAL_TRUST_LABELS = 15
# A drift that would count for less than this is not worth its steps.
LEAST_TRUST = 0.02
# The error of a log share read from one label per class, as measured on balanced data.
LOG_SHARE_NOISE = 0.4
# Added to every share, so that a class which claims nothing has a finite logarithm.
LEAST_SHARE = 0.002
# The standard deviation of a normal variable over its median absolute value.
MEDIAN_TO_DEVIATION = 1.48


def estimate_shares(
    links: Links, scores: jax.Array, leak: jax.Array, possible: jax.Array, votes: jax.Array
) -> jax.Array:
    """The share of each class among the points that evidence reaches.

    Labels are often drawn equally per class, so they say little; how much of the cover they claim
    says more. It is read twice: by splitting the scores midway between the classes' labels, and
    by where walks along neighbour lists end. The result is kept only as far as its spread over
    the classes exceeds the noise expected of so few labels.
    """
    counts = votes.sum(axis=0)
    present = counts > 0
    per_class = counts.sum() / present.sum()
    steps = jnp.ceil(PATCH_STEPS / per_class).astype(jnp.int32)
    # The first step goes both ways, so that a label which nobody lists still leaves its point.
    degree = links.degree[:, None]
    first = links.sums(votes / degree) / degree
    patches = degree * lax.fori_loop(1, steps, lambda _, u: links.means(u), first)
    patches = ratio(patches, patches.sum(axis=0, keepdims=True))

    bounded = jnp.clip(scores, -MAX_SCORE, MAX_SCORE)
    at_labels = (patches.sum(axis=1, keepdims=True) * bounded).sum(axis=0)
    split = jnp.where(possible, scores - at_labels[None, :] / present.sum(), -jnp.inf)
    # A walk that forgets its class on the way ends at the hubs, wherever it began.
    trust = (1 - leak) ** (DRIFT_STEPS // 2) / (1 + per_class / EQUAL_TRUST_LABELS)
    trust = jnp.where(trust > LEAST_TRUST, trust, 0)
    length = jnp.where(trust > 0, DRIFT_STEPS, 0)
    goals = patches * jnp.sqrt(counts)[None, :]
    drift = lax.fori_loop(
        0, length, lambda _, u: DRIFT_PERSISTENCE * links.region_means(u) + goals, goals
    )
    drift = jnp.where(drift.sum(axis=1, keepdims=True) > 0, drift, split)

    mass = normalised(links.mass * possible.any(axis=1))
    claims = _log_claims(jnp.stack([drift, split]), mass)
    reading = trust * claims[0] + (1 - trust) * claims[1]
    return _shrunk(reading, counts, LOG_SHARE_NOISE**2 / per_class)


def _log_claims(scores: jax.Array, mass: jax.Array) -> jax.Array:
    won = normalised((scores == scores.max(axis=-1, keepdims=True)).astype(mass.dtype))
    return jnp.log((mass[None, :, None] * won).sum(axis=1) + LEAST_SHARE)


def _shrunk(reading: jax.Array, counts: jax.Array, noise: jax.Array) -> jax.Array:
    """James-Stein shrinkage of log shares towards the labels' own."""
    present = counts > 0
    gap = reading - jnp.log(counts + 1)
    gap -= (present * gap).sum() / present.sum()
    # The median, since one class that is swallowed by another is no sign of imbalance.
    ordered, n_present = lax.sort(jnp.where(present, jnp.abs(gap), jnp.inf)), present.sum()
    median = (ordered[(n_present - 1) // 2] + ordered[n_present // 2]) / 2
    spread = (MEDIAN_TO_DEVIATION * median) ** 2
    kept = 1 - noise / jnp.maximum(spread, noise)
    return normalised(present * (counts + 1) * jnp.exp(kept * gap))
