"""Distances and features of a cover, and the edge rules that turn them into memberships."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jinforeg.covers.sparse import PackedRows
from jinforeg.numerics import namespace, ratio, take
from jinforeg.types import pytree

# The k-th neighbour keeps exp(-3), a twentieth, of the centre's weight.
SOFT_DECAY = 3.0
# V_Q is at least this times the data's squared scale: float32 resolves nothing smaller.
RELATIVE_VARIANCE_FLOOR = 1e-12


@pytree
class Geometry:
    """What a cover keeps of the feature space, so that it can be reshaped under `jit`."""

    features: jax.Array | None  # per point, centred; None where the input was sparse
    variance_floor: jax.Array
    # Per slot of `members`: the squared distance from the region's centre, and the member's
    # rank by that distance. Empty slots have distance 0 and rank -1.
    squared_distance: jax.Array | None = None
    rank: Any = None
    # In place of sparse features: the squared distances between each region's members, by rank.
    between_members: jax.Array | None = None
    radius: Any = None
    built_radius: Any = None
    k: Any = None
    built_k: Any = None
    soft: bool = dataclasses.field(default=False, metadata={"static": True})

    def variance(self, members: PackedRows, weight: jax.Array) -> jax.Array:
        """`V_Q`: the trace of each region's covariance."""
        if self.features is None:
            return jnp.maximum(self._pair_variance(members, weight), self.variance_floor)
        means = members.product(weight, self.features)
        spread = members.sum_terms(_squared_gap, weight, self.features, means)
        return jnp.maximum(spread, self.variance_floor)

    def _pair_variance(self, members: PackedRows, weight: jax.Array) -> jax.Array:
        """Half the mean squared distance between two members."""
        if self.between_members is None:
            raise ValueError(
                "This cover of sparse features has regions too large to be reshaped. "
                "Use a smaller k or radius, or reduce the features with TruncatedSVD."
            )
        region = members.per_line(jnp.arange(members.n_rows))[None, :]
        by_rank = jnp.zeros(self.between_members.shape[:2], weight.dtype)
        by_rank = by_rank.at[region, self.rank].add(weight)
        return (by_rank[:, :, None] * self.between_members * by_rank[:, None]).sum(axis=(1, 2)) / 2

    def moved(self, members: PackedRows, features: jax.Array) -> Self:
        """The geometry of the same members at new places."""
        centres = members.per_line(take(features, members.index[0, : members.n_rows]))
        gaps = jax.lax.map(lambda slot: _squared_gap(take(features, slot), centres), members.index)
        squared_distance = jnp.where(self.rank >= 0, gaps, 0)
        return dataclasses.replace(
            self, features=features, squared_distance=squared_distance, between_members=None
        )


def inside_ball(squared_distance: Any, radius: Any) -> Any:
    """The closed ball, with room for the rounding of both sides."""
    return squared_distance <= radius**2 * (1 + 8 * np.finfo(squared_distance.dtype).eps)


def ball_weight(squared_distance: Any, radius: Any, soft: bool) -> Any:
    """1 in the ball, or `(1 - d^2/r^2)^2`, which meets zero smoothly at the edge."""
    inside = inside_ball(squared_distance, radius).astype(squared_distance.dtype)
    if not soft:
        return inside + 0 * radius  # NaN marks an invalid traced radius.
    return inside * (1 - ratio(inside * squared_distance, radius**2)) ** 2


def neighbour_weight(squared_distance: Any, squared_reach: Any) -> Any:
    """`exp(-3 d^2 / d_k^2)`, the soft edge of a neighbour region."""
    return namespace(squared_distance).exp(-SOFT_DECAY * ratio(squared_distance, squared_reach))


def ball_membership(geometry: Geometry, members: PackedRows) -> jax.Array:
    """Memberships of a radius cover at `geometry.radius`."""
    weight = ball_weight(geometry.squared_distance, geometry.radius, geometry.soft)
    return jnp.where(geometry.rank >= 0, weight, 0)


def neighbour_membership(geometry: Geometry, members: PackedRows) -> jax.Array:
    """Memberships of a neighbour cover at `geometry.k`."""
    inside = (geometry.rank >= 0) & (geometry.rank <= geometry.k)
    weight = inside + 0 * geometry.k  # NaN marks an invalid traced k.
    if not geometry.soft:
        return weight
    squared_distance = inside * geometry.squared_distance
    last = jnp.where(geometry.rank == jnp.floor(geometry.k), squared_distance, 0)
    reach = members.per_line(members.row_sums(last.sum(axis=0)))
    return weight * neighbour_weight(squared_distance, reach[None, :])


def _squared_gap(a: jax.Array, b: jax.Array) -> jax.Array:
    return ((a - b) ** 2).sum(axis=-1)
