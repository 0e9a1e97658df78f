"""Draw a few regions of a cover, to estimate its average information from a minibatch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jinforeg.checks import is_traced
from jinforeg.covers.assemble import membership_matrix
from jinforeg.covers.cover import Cover
from jinforeg.devices import pad_rows, padded_size
from jinforeg.numerics import normalised

# A larger region is judged by this many members, which understates its information by O(1/32).
MAX_MEMBERS = 32


class RegionTable(NamedTuple):
    """The informative regions of a cover as lists of rows, so that a few can be read alone."""

    cumulative: Any  # (regions,): the running sum of M*_Q / V_Q
    start: Any  # (regions + 1,): where each region's members begin
    row: Any  # (memberships,)
    weight: Any  # (memberships,): P(i|Q)
    slots: Any  # 0, 1, ...: the members read from each region


def region_table(cover: Cover) -> RegionTable:
    """Unpack a built cover on the host."""
    if is_traced(cover):
        raise ValueError("Minibatches need a cover built outside jit. Pass batch_size=None.")
    with jax.ensure_compile_time_eval():
        coefficient = np.asarray(cover.average_coefficient, float)
    cover = jax.device_get(cover)
    row_of_point = np.zeros(len(cover.mass), np.int32)
    row_of_point[cover.rows.point] = np.arange(cover.n_rows)
    # Columns are points, whose order ignores the order of the rows.
    members = membership_matrix(cover, weighted=True)
    size = padded_size(members.nnz)
    return RegionTable(
        cumulative=np.cumsum(coefficient),
        start=members.indptr,
        row=pad_rows(row_of_point[members.indices], size),
        weight=pad_rows(members.data, size),
        slots=np.arange(min(np.diff(members.indptr).max(), MAX_MEMBERS)),
    )


def draw_regions(table: RegionTable, n_regions: int, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rows and `P(i|Q)` `(n_regions, slots)` of regions drawn in proportion to `M*_Q / V_Q`."""
    total, width = table.cumulative[-1], len(table.slots)
    place, offset = jax.random.uniform(key, (2, n_regions))
    region = jnp.searchsorted(table.cumulative, (1 - place) * total)
    first = table.start[region][:, None]
    size = table.start[region + 1][:, None] - first
    spread = ((table.slots[None, :] + offset[:, None]) * size / width).astype(first.dtype)
    position = jnp.where(size > width, jnp.minimum(spread, size - 1), table.slots[None, :])
    entry = first + jnp.where(position < size, position, 0)
    return table.row[entry], normalised(jnp.where(position < size, table.weight[entry], 0))
