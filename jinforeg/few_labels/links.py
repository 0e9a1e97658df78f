"""A cover read as weighted pairs of points: what the few-label steps move evidence along."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jinforeg.covers.cover import Cover
from jinforeg.covers.sparse import PackedRows
from jinforeg.numerics import namespace, ratio, safe_sqrt, take
from jinforeg.programs import still_wanted
from jinforeg.settings import TUNED
from jinforeg.types import T, pytree

# Distances this close to a region's edge are inside it, whatever the rounding.
EDGE_TOLERANCE = 1e-4


@pytree
class Links:
    """A symmetric matrix `A` over the points of a cover, with a mean row sum of one.

    Where each point has a region around it, `A` joins the centre to each other member. That is
    one hop, where `W'W` takes two and blurs close classes. Other covers use `W'W`.
    """

    members: PackedRows
    holders: PackedRows
    weight: jax.Array  # per slot of `members`
    holder_weight: jax.Array  # the same per slot of `holders`
    region_weight: jax.Array  # P(i|Q) per slot of `members`
    degree: jax.Array  # row sums of A; 1 where a point has no link
    own_degree: jax.Array  # the same for the links of the point's own region
    closeness: jax.Array  # `1 / V_Q` of the point's region
    mass: jax.Array
    component: jax.Array
    centred: bool = dataclasses.field(metadata={"static": True})
    ticket: Any = None  # see `programs.stoppable`

    def loop(self, first: Any, last: Any, step: Callable[[Any, T], T], state: T) -> T:
        """`lax.fori_loop`, which ends early if the call is interrupted."""
        if self.ticket is None:
            return lax.fori_loop(first, last, step, state)
        return lax.while_loop(
            lambda s: (s[0] < last) & still_wanted(self.ticket, s[0]),
            lambda s: (s[0] + 1, step(*s)),
            (jnp.int32(first), state),
        )[1]

    def sums(self, u: jax.Array) -> jax.Array:
        """`A u`."""
        gathered = self.members.product(self.weight, u)
        if self.centred:
            return gathered + self.holders.product(self.holder_weight, u)
        return self.holders.product(self.holder_weight, gathered)

    def means(self, u: jax.Array) -> jax.Array:
        """The mean of `u` over each point's own links.

        Leaving out those that only list the point saves most of the time and costs no accuracy.
        """
        if not self.centred:
            return self.sums(u) / self.degree[:, None]
        return self.members.product(self.weight, u) / self.own_degree[:, None]

    def region_means(self, u: jax.Array) -> jax.Array:
        """The mean of `u` over each point's own region, as the cover weighs its members."""
        return self.members.product(self.region_weight, u) if self.centred else self.means(u)

    def conductance(self, probs: jax.Array) -> jax.Array:
        """The mean over the predicted classes of how much their regions hold of other classes."""
        inside = jax.nn.one_hot(probs.argmax(axis=1), probs.shape[1], dtype=probs.dtype)
        volume = self.mass[:, None] * inside
        cut = (volume * (1 - self.region_means(inside))).sum(axis=0)
        return ratio(cut, volume.sum(axis=0)).mean(where=volume.any(axis=0))

    def leak(self, scores: jax.Array) -> jax.Array:
        """The part of the class signal in `scores` that one step along the links loses.

        It is below 0.01 where classes lie on thin sheets, and ten times that in a shapeless cloud.
        """
        degree = self.degree[:, None]
        weight = degree * (self.mass > 0)[:, None]
        start = without_spikes(scores)
        start -= (weight * start).sum(axis=0, keepdims=True) / weight.sum()
        u, moved = self.loop(
            0,
            TUNED.leak_steps + 1,
            lambda _, us: (us[1], self.sums(us[1]) / degree),
            (start, start),
        )
        return jnp.clip(ratio((weight * u * (u - moved)).sum(), (weight * u**2).sum()), 0, 1)


def without_spikes(scores: jax.Array) -> jax.Array:
    """Standardised `scores`, cut off where they peak at labels."""
    return jnp.clip(scores, -TUNED.largest_potential, TUNED.largest_potential)


def link_points(cover: Cover) -> Links:
    """The links of a cover, weighted by length in a neighbour cover and by degree in a graph."""
    members, holders, xp = cover.members, cover.holders, namespace(cover.weight)
    if cover.centred:
        centre = members.per_line(xp.arange(members.n_rows, dtype=members.index.dtype))
        massive = members.per_line(cover.mass > 0)
        linked = (cover.weight > 0) & (members.index != centre[None, :]) & massive[None, :]
        by_length = cover.geometry is not None and cover.geometry.k is not None
        weight = linked * (_length_weights if by_length else _hub_weights)(cover, linked)
    else:
        weight = cover.weight * members.per_line(safe_sqrt(cover.region_mass))[None, :]

    holder_weight = cover.transposed(weight)
    if cover.centred:
        own_degree = members.row_sums(weight.sum(axis=0))
        degree = own_degree + holders.row_sums(holder_weight.sum(axis=0))
    else:
        roots = take(safe_sqrt(cover.region_mass), holders.index)
        own_degree = degree = holders.row_sums((holder_weight * roots).sum(axis=0))
    density = ratio((degree > 0).sum(dtype=degree.dtype), degree.sum())
    scale = density if cover.centred else xp.sqrt(density)
    degree, own_degree = (xp.where(d > 0, d * density, 1) for d in (degree, own_degree))
    closeness = ratio(1, cover.variance) if cover.centred else xp.ones_like(degree)
    weights = weight * scale, holder_weight * scale, cover.weight, degree, own_degree
    return Links(members, holders, *weights, closeness, cover.mass, cover.component, cover.centred)


def _length_weights(cover: Any, linked: jax.Array) -> jax.Array:
    """`exp(-5 d^2 / (r_i r_j))` between points whose regions have radii `r_i` and `r_j`."""
    members, squared, xp = cover.members, cover.geometry.squared_distance, namespace(linked)
    reach = safe_sqrt(-members.row_minima(-(linked * squared).max(axis=0)))
    own, other = members.per_line(reach)[None, :], take(reach, members.index)
    weight = xp.exp(
        -TUNED.link_decay * xp.minimum(ratio(ratio(squared, own), other), TUNED.longest_link)
    )
    return xp.where(
        squared <= other**2 * (1 + EDGE_TOLERANCE), weight, TUNED.one_way_weight * weight
    )


def _hub_weights(cover: Cover, linked: jax.Array) -> jax.Array:
    """Memberships over the root of both ends' degrees, so that hubs do not join all classes."""
    members = cover.members
    scale = ratio(1, safe_sqrt(members.row_sums((linked * cover.membership).sum(axis=0))))
    return cover.membership * members.per_line(scale)[None, :] * take(scale, members.index)
