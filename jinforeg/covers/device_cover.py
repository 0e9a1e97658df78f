"""`knn_cover` as one pure function of static shapes, for traced features and for accelerators.

There are as many points as padded rows. Those that merging leaves over come last, without mass.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jinforeg.covers.clumps import (
    NEAREST,
    WIDEST_CLUMP,
    probe_points,
    profile_floor,
    profile_ranks,
    squared_noise,
)
from jinforeg.covers.cover import Cover, RowMap, connected_labels, mass_shares, reshaped
from jinforeg.covers.device_search import all_distances, frame, nearest
from jinforeg.covers.geometry import RELATIVE_VARIANCE_FLOOR, Geometry
from jinforeg.covers.points import row_keys
from jinforeg.covers.sparse import PackedRows, transposed_lists
from jinforeg.devices import padded_size
from jinforeg.features.rows import unit_rows
from jinforeg.numerics import float_type, ratio, take


def device_cover(
    X: jax.Array, mass: jax.Array | None, k: int, soft: bool, cosine: bool
) -> tuple[Cover, jax.Array]:
    """The cover, and whether the input was usable. If it was not, the cover's weights are NaN."""
    cover, usable = _build(*_padded(X, mass), k, soft, cosine)
    return dataclasses.replace(cover, rows=_first_rows(cover.rows, len(X))), usable


@jax.jit
def _padded(X: jax.Array, mass: jax.Array | None) -> tuple[jax.Array, ...]:
    """Only this and `_first_rows` are compiled for each number of rows."""
    n_rows, size = len(X), padded_size(len(X))
    mass = jnp.ones(n_rows) if mass is None else mass
    X = jnp.pad(X.reshape(n_rows, -1).astype(float_type()), ((0, size - n_rows), (0, 0)))
    return X, jnp.pad(mass.astype(X.dtype), (0, size - n_rows)), jnp.arange(size) < n_rows


@functools.partial(jax.jit, static_argnames="n_rows")
def _first_rows(rows: RowMap, n_rows: int) -> RowMap:
    return jax.tree.map(lambda per_row: per_row[:n_rows], rows)


@functools.partial(jax.jit, static_argnames=("k", "soft", "cosine"))
def _build(
    X: jax.Array, mass: jax.Array, given: jax.Array, k: int, soft: bool, cosine: bool
) -> tuple[Cover, jax.Array]:
    size = len(X)
    usable = jnp.isfinite(X).all() & jnp.isfinite(mass).all() & (mass >= 0).all() & mass.any()
    X = jnp.where(usable, X, 0)
    X = unit_rows(X) if cosine else X
    point, indices = _merged_neighbours(lax.stop_gradient(X), given, min(k + 1, size))
    features, valid = _means(X, point)
    centre, squared_scale = frame(lax.stop_gradient(features), valid)

    # A slot is empty only where there are fewer points than slots.
    n_points, position = valid.sum(), jnp.arange(indices.shape[1], dtype=jnp.int32)[:, None]
    rank = jnp.where(valid[None, :] & (position < n_points), position, -1)
    members = PackedRows(jnp.where(rank >= 0, indices.T, 0), None)
    holders, holder_slot = transposed_lists(members.index, rank >= 0)
    geometry = Geometry(
        features=None,
        variance_floor=RELATIVE_VARIANCE_FLOOR * squared_scale,
        rank=rank,
        k=jnp.where(usable, jnp.minimum(k, n_points - 1), jnp.nan).astype(X.dtype),
        built_k=jnp.asarray(k, X.dtype),
        soft=soft,
    )
    per_point = jax.ops.segment_sum(mass, point, size)
    point = jnp.where(given, point, size - 1)
    parts: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(Cover))
    parts.update(
        rows=RowMap(point, mass_shares(mass, point, per_point), point),
        members=members,
        holders=holders,
        holder_slot=holder_slot,
        mass=per_point / mass.sum(),
        centred=True,
    )
    features = jnp.where(valid[:, None], features - centre, 0)
    cover = reshaped(Cover(**parts), geometry.moved(members, features))
    in_range = jnp.isfinite(cover.variance) & (cover.variance > 0)
    # Squares that all underflow would pass for one point.
    apart = (n_points == 1) | (cover.geometry.squared_distance > 0).any()
    return cover, usable & in_range.all() & apart


def _merged_neighbours(X: jax.Array, given: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Each row's point, once equal rows and clumps are merged; and each point's neighbours."""
    size = len(X)
    own = jnp.arange(size, dtype=jnp.int32)

    def search(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        point, _, n_searches, _ = state
        features, valid = _means(X, point)
        indices, squared = nearest(features, features, valid, width, valid)
        # A point whose distance underflows may have come before the centre.
        indices = jnp.where(indices == own[:, None], indices[:, :1], indices).at[:, 0].set(own)
        leader = lax.cond(
            (n_searches == 0) & (valid.sum() > NEAREST),
            lambda: _clump_leaders(features, valid, indices, squared),
            lambda: own,
        )
        place = jnp.cumsum(leader == own, dtype=jnp.int32) - 1
        point = jnp.where(given, take(place, take(leader, jnp.where(given, point, 0))), size)
        return point, indices, n_searches + 1, (leader != own).any()

    unknown = jnp.zeros((size, width), jnp.int32)
    start: tuple[jax.Array, ...] = _distinct(X, given), unknown, jnp.int32(0), jnp.array(True)
    point, indices, *_ = lax.while_loop(lambda state: state[3], search, start)
    return point, indices


def _distinct(X: jax.Array, given: jax.Array) -> jax.Array:
    """Each row's point, in the order of `distinct_rows`. Padding gets an index past the last."""
    size = len(X)
    bits = lax.bitcast_convert_type(jnp.where(X == 0, 0, X), jnp.uint32).reshape(size, -1)
    hashes = []
    for keys in row_keys(2 * bits.shape[1])[0].astype("uint32").reshape(2, 1, -1):
        mixed = (bits ^ (bits >> 16)) * keys
        mixed = (mixed ^ (mixed >> 13)) * jnp.uint32(0x85EBCA6B)
        hashes.append((mixed ^ (mixed >> 16)).sum(axis=1, dtype=jnp.uint32))
    own = jnp.arange(size, dtype=jnp.int32)
    padding, first, second, row = lax.sort((~given, *hashes, own), num_keys=3)
    starts = ~padding & (
        (own == 0) | (first != jnp.roll(first, 1)) | (second != jnp.roll(second, 1))
    )
    direction = row_keys(X.shape[1])[1].astype(X.dtype)[None, :]
    projection = take(((X - take(X, row[:1])) * direction).sum(axis=1), row)
    order = lax.sort((~starts, projection, own), num_keys=2)[2]
    place = take(own.at[order].set(own), lax.cummax(jnp.where(starts, own, 0)))
    return own.at[row].set(jnp.where(padding, size, place))


def _means(X: jax.Array, point: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean of each point's rows, and which points have any. Equal rows keep every bit."""
    size = len(X)
    first = jax.ops.segment_min(jnp.arange(size), point, size)
    count = jax.ops.segment_sum(jnp.ones(size, X.dtype), point, size)
    base = take(lax.stop_gradient(X), jnp.minimum(first, size - 1))
    gaps = jax.ops.segment_sum(X - take(base, jnp.minimum(point, size - 1)), point, size)
    return base + ratio(gaps, count[:, None]), count > 0


def _clump_leaders(
    features: jax.Array, valid: jax.Array, indices: jax.Array, squared: jax.Array
) -> jax.Array:
    """`clump_leaders` on the device."""
    n_points, own = valid.sum(), jnp.arange(len(valid), dtype=jnp.int32)
    probes = take(features, probe_points(jnp.where(valid, squared[:, -1], jnp.inf), n_points))
    ranks = profile_ranks(len(valid))
    profile = jnp.sort(all_distances(probes, features, valid), axis=1)[:, ranks]
    profile = jnp.minimum(profile, profile[:, (ranks < n_points).sum() - 1][:, None])
    lengths = ((probes - frame(features, valid)[0]) ** 2).sum(axis=1)[:, None]
    profile = jnp.maximum(profile, profile_floor(lengths))
    noise = squared_noise(profile, ranks, n_points, indices.shape[1] - 1)
    linked = jnp.where((squared < noise) & valid[:, None], indices, own[:, None])

    def least_nearby(ids: jax.Array) -> jax.Array:
        least = take(ids, linked).min(axis=1)
        return least.at[linked].min(jnp.broadcast_to(least[:, None], linked.shape))

    leader = connected_labels(least_nearby, len(own))
    extent = jax.ops.segment_max(
        ((features - take(features, leader)) ** 2).sum(1), leader, len(own)
    )
    return jnp.where(take(extent, leader) > WIDEST_CLUMP**2 * noise, own, leader)
