"""Class shares read from the cover, and shrunk towards those of the labels by empirical Bayes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinforeg.few_labels.links import Links, without_spikes
from jinforeg.numerics import is_largest, normalised, ratio
from jinforeg.settings import TUNED

# Added to every share, so that a class which claims nothing has a finite logarithm.
LEAST_SHARE = 0.002
# The standard deviation of a normal variable over its median absolute value.
MEDIAN_TO_DEVIATION = 1.48
# A histogram of margins has this many bins, evenly spaced in asinh(margin) from -3 to 3.
N_BINS = 24


def estimate_shares(
    links: Links,
    scores: jax.Array,
    leak: jax.Array,
    possible: jax.Array,
    votes: jax.Array,
    n_iter: jax.Array,
) -> jax.Array:
    """The share of each class among the points that evidence reaches.

    Labels are often drawn equally per class, so they say little; how much of the cover they claim
    says more. It is read twice: by splitting the scores midway between the classes' labels, and
    by where walks along neighbour lists end. The result is kept only as far as its spread over
    the classes exceeds the noise expected of so few labels. On a cover so long that the scores
    took more than a walk's steps (`n_iter`), clear gaps between all the classes overrule it.
    """
    counts = votes.sum(axis=0)
    per_class = counts.sum() / (counts > 0).sum()
    # A walk that forgets its class on the way ends at the hubs, wherever it began.
    trust = (1 - leak) ** (TUNED.walk_steps // 2) / (1 + per_class / TUNED.equal_trust_labels)
    trust *= trust > TUNED.negligible
    mass = normalised(links.mass * possible.any(axis=1))
    # Claims are counts of points, so they have no gradient.
    links, scores, fixed = lax.stop_gradient((links, scores, votes))
    patches = _patches(links, fixed)
    claims = _log_claims(
        _readings(links, scores, possible, patches, fixed.sum(axis=0), trust > 0), mass
    )
    reading = trust * claims[0] + (1 - trust) * claims[1]
    shares = _shrunk(reading, counts, TUNED.log_share_noise**2 / per_class)
    # Walks have a fixed length, so they say less as rows are added, while gaps only get clearer.
    at_gaps = _at_gaps(links, jnp.where(possible, scores, -jnp.inf), mass, patches, shares)
    shares = jnp.where(n_iter > TUNED.walk_steps, at_gaps, shares)
    # The labelled points are known, so the estimate speaks for the others.
    known = mass[:, None] * normalised(votes)
    return known.sum(axis=0) + (1 - known.sum()) * shares


def _patches(links: Links, votes: jax.Array) -> jax.Array:
    """For each class, a distribution over the points around its labels."""
    per_class = votes.sum() / votes.any(axis=0).sum()
    steps = jnp.ceil(TUNED.walk_steps / jnp.maximum(per_class, 1)).astype(jnp.int32)
    # The first step goes both ways, so that a label which nobody lists still leaves its point.
    degree = links.degree[:, None]
    first = links.sums(votes / degree) / degree
    patches = degree * links.loop(1, steps, lambda _, u: links.means(u), first)
    return ratio(patches, patches.sum(axis=0, keepdims=True))


def _readings(
    links: Links,
    scores: jax.Array,
    possible: jax.Array,
    patches: jax.Array,
    counts: jax.Array,
    with_walk: jax.Array,
) -> jax.Array:
    """Class scores by the walk, and by the split."""
    at_labels = (patches.sum(axis=1, keepdims=True) * without_spikes(scores)).sum(axis=0)
    split = jnp.where(possible, scores - at_labels[None, :] / (counts > 0).sum(), -jnp.inf)
    goals, persistence = patches * jnp.sqrt(counts)[None, :], 1 - 1 / TUNED.walk_steps
    steps = with_walk * TUNED.walk_steps
    walk = links.loop(0, steps, lambda _, u: persistence * links.region_means(u) + goals, goals)
    return jnp.stack([jnp.where(walk.sum(axis=1, keepdims=True) > 0, walk, split), split])


def _at_gaps(
    links: Links, scores: jax.Array, mass: jax.Array, patches: jax.Array, shares: jax.Array
) -> jax.Array:
    """The shares between the gaps in the data, if those are decisive; else `shares`.

    Scores fall steeply across a gap, so few points have margins there. A threshold on a class's
    margin costs the density at it, weighted by `1 / V_Q` as in eq. 5, over the shares on its two
    sides. The cheapest thresholds count only if they separate the labels' `patches`, and together
    partition the points.
    """
    top, leads = scores.max(axis=1, keepdims=True), is_largest(scores)
    second = jnp.where(leads, -jnp.inf, scores).max(axis=1, keepdims=True)
    margin = jnp.nan_to_num(scores - jnp.where(leads, second, top))
    place = jnp.clip((jnp.arcsinh(margin) / 6 + 0.5) * N_BINS + 1, 0, N_BINS + 1).astype(jnp.int32)
    n_classes, closeness = scores.shape[1], normalised(mass * links.closeness)
    others = patches.sum(axis=1, keepdims=True) - patches
    parts = jnp.broadcast_arrays(mass[:, None], closeness[:, None], patches, others)
    cell = place * n_classes + jnp.arange(n_classes, dtype=jnp.int32)[None, :]
    tables = jax.ops.segment_sum(
        jnp.stack(parts, -1).reshape(-1, 4), cell.ravel(), (N_BINS + 2) * n_classes
    )
    held, dense, own, other = jnp.moveaxis(tables.reshape(N_BINS + 2, n_classes, 4), -1, 0)

    def above(values: jax.Array) -> jax.Array:
        return ratio(
            lax.cumsum(values, reverse=True) - values / 2, values.sum(axis=0, keepdims=True)
        )

    width = np.pad(np.diff(np.sinh(np.linspace(-3, 3, N_BINS + 1))), 1, constant_values=1e-3)
    share, one_point = above(held), closeness.mean(where=mass > 0)
    cost = (
        (dense + one_point / 10) / width.astype(mass.dtype)[:, None] / (share * (1 - share) + 1e-9)
    )
    separating = jnp.where((above(own) > 0.75) & (above(other) < 0.25), cost, jnp.inf)
    gap, now = separating.argmin(axis=0), abs(share - shares[None, :]).argmin(axis=0)
    classes, present = jnp.arange(n_classes), patches.any(axis=0)
    gain = jnp.log(cost[now, classes] / separating[gap, classes])
    found = present * share[gap, classes]
    partition = abs(found.sum() - 1) < found.min(where=present, initial=1) / 4
    decisive = gain.max(where=present, initial=0) > np.log(TUNED.decisive_gap)
    return jnp.where(
        partition & decisive & jnp.isfinite(gain).all(where=present), normalised(found), shares
    )


def _log_claims(scores: jax.Array, mass: jax.Array) -> jax.Array:
    won = normalised(is_largest(scores).astype(mass.dtype))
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
