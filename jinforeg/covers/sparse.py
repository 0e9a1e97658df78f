"""A sparse matrix packed for gathers, which XLA runs many times faster than scatters."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinforeg.numerics import namespace, take
from jinforeg.types import pytree

# A product is unrolled over at most this many slots, which bounds its compilation time.
MAX_WIDTH = 32
# Lines this much wider than the mean row leave few rows to overflow and few slots empty.
WIDTH_OVER_MEAN = 1.35
# Spare overflow lines up to this many cost little and let similar data share a program.
CHEAP_SPARE_LINES = 2048
# Lines that hold whole rows are widened to a multiple of this, for the same reason.
WIDTH_STEP = 8
# A point and its ten neighbours, as most covers have them.
DEFAULT_WIDTH = 11
# With fewer columns a CPU gains nothing from unrolling, which doubles the compilation time.
UNROLLED_COLUMNS = 4


@pytree
class PackedRows:
    """The pattern of a sparse matrix, as lines of equal width.

    Line `r` holds the first entries of row `r`. Longer rows go on in overflow lines, so memory
    follows the number of entries however large a hub is. Values are separate arrays shaped like
    `index`, zero in the empty slots.
    """

    index: jax.Array  # (width, lines): the column of each slot
    # The row that each overflow line continues. Never empty: that crashes jax 0.11's `shard_map`.
    overflow_row: jax.Array | None
    # If set, later slots are empty in every line. Loops then stop there, but have no gradient.
    n_used: jax.Array | None = None

    @property
    def n_rows(self) -> int:
        return self.index.shape[1] - (0 if self.overflow_row is None else len(self.overflow_row))

    def per_line(self, per_row: Any) -> Any:
        """Each row's value, repeated for each of its lines."""
        if self.overflow_row is None:
            return per_row
        return namespace(per_row).concatenate([per_row, take(per_row, self.overflow_row)])

    def row_sums(self, per_line: jax.Array) -> jax.Array:
        """The sum over each row's lines."""
        return self._combined(per_line, "add")

    def row_minima(self, per_line: jax.Array) -> jax.Array:
        """The minimum over each row's lines."""
        return self._combined(per_line, "min")

    def _combined(self, per_line: Any, how: str) -> Any:
        if self.overflow_row is None:
            return per_line
        first, rest = per_line[: self.n_rows], per_line[self.n_rows :]
        if namespace(per_line) is jnp:
            combine = getattr(first.at[self.overflow_row], how)
            return combine(rest, indices_are_sorted=True, mode="promise_in_bounds")
        first = first.copy()
        {"add": np.add, "min": np.minimum}[how].at(first, self.overflow_row, rest)
        return first

    @jax.jit
    def product(self, values: jax.Array, operand: jax.Array) -> jax.Array:
        """The matrix times `operand`, which has one leading entry per column."""
        unrolled = operand.size >= UNROLLED_COLUMNS * len(operand)
        return self._summed(lambda i, v: _scaled(v, take(operand, i)), values, unrolled)

    def sum_terms(
        self,
        term: Callable[[jax.Array, jax.Array], jax.Array],
        values: jax.Array,
        per_column: jax.Array,
        per_row: jax.Array,
    ) -> jax.Array:
        """`sum_j values[r, j] term(per_column[j], per_row[r])` for each row `r`."""
        own = self.per_line(per_row)
        return self._summed(lambda i, v: _scaled(v, term(take(per_column, i), own)), values)

    def least(self, values: jax.Array, ids: jax.Array, none: int) -> jax.Array:
        """The least of `ids` over each row's non-zero entries, or `none`."""

        def held(index: jax.Array, value: jax.Array) -> jax.Array:
            return jnp.where(value > 0, take(ids, index), none)

        def in_turn() -> jax.Array:
            start = jnp.full(self.index.shape[1], none, ids.dtype)
            return self._fold(lambda least, *slot: jnp.minimum(least, held(*slot)), start, values)

        def at_once() -> jax.Array:
            return held(self.index, values).min(axis=0)

        return self.row_minima(lax.platform_dependent(cpu=in_turn, default=at_once))

    def trimmed(self, values: jax.Array) -> Self:
        """The same pattern, for loops that skip the last slots where all `values` are zero."""
        position = jnp.arange(1, len(values) + 1, dtype=jnp.int32)[:, None]
        return dataclasses.replace(self, n_used=jnp.where(values != 0, position, 0).max())

    def _summed(self, term: Callable, values: jax.Array, unrolled: bool = False) -> jax.Array:
        """The sum of `term(index, value)` over each row's slots."""
        term = jax.jit(term)  # Traced once, for its shape and for both platforms.
        slot = (jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in (self.index, values))
        like = term.eval_shape(*slot)
        zero = functools.partial(jnp.zeros, like.shape, like.dtype)

        def in_turn(unroll: int = 1) -> jax.Array:
            return self._fold(lambda total, *slot: total + term(*slot), zero(), values, unroll)

        def in_one_pass() -> jax.Array:
            # XLA's CPU backend would fuse whatever makes the operand into every gather and redo it
            # there, at ten times the cost. It does not fuse across a branch that it cannot predict.
            always = lax.optimization_barrier(jnp.array(True))
            return lax.cond(always, lambda: in_turn(MAX_WIDTH), zero)

        def at_once() -> jax.Array:
            # An accelerator fuses a gather and a sum; a CPU does not.
            return _recomputed(lambda: jax.vmap(term)(self.index, values).sum(axis=0))()

        on_cpu = in_one_pass if unrolled else in_turn
        return self.row_sums(lax.platform_dependent(cpu=on_cpu, default=at_once))

    def _fold(self, add: Callable, start: jax.Array, values: jax.Array, unroll: int = 1) -> Any:
        slots = self.index, values
        if self.n_used is None or unroll > 1:
            step = _recomputed(lambda total, slot: (add(total, *slot), None))
            return lax.scan(step, start, slots, unroll=unroll)[0]

        def step_at(position: jax.Array, total: jax.Array) -> jax.Array:
            pick = functools.partial(lax.dynamic_index_in_dim, allow_negative_indices=False)
            return add(total, *(pick(x, position, keepdims=False) for x in slots))

        return lax.fori_loop(jnp.int32(0), self.n_used, step_at, start)


def pack_rows(
    row_start: np.ndarray, columns: Any, n_rows: int, roomy: bool = False
) -> tuple[PackedRows, np.ndarray]:
    """Pack a CSR pattern into `n_rows` or more lines; also return each entry's flat slot.

    A `roomy` layout wastes some slots, so that more patterns have the same one.
    """
    lengths = np.diff(row_start)
    width, n_overflow = (_roomy_layout if roomy else _layout)(lengths, n_rows)
    overflow_row = np.repeat(np.arange(len(lengths), dtype=np.int32), _extra_lines(lengths, width))
    spare = n_overflow - len(overflow_row)
    overflow_row = np.pad(overflow_row, (0, spare), constant_values=n_rows - 1)
    row_start = np.pad(row_start, (0, n_rows - len(lengths)), "edge").astype(np.int32)
    entry, filled = _line_entries(row_start, overflow_row, width)
    slot, flat = np.empty(len(columns), np.int32), np.flatnonzero(filled)
    slot[entry.ravel()[flat]] = flat
    index = take(columns.astype(np.int32, copy=False), entry) if len(columns) else 0 * entry
    parts: Any = index, overflow_row if n_overflow else None
    return PackedRows(*parts), slot


def transposed_lists(index: jax.Array, filled: jax.Array) -> tuple[PackedRows, jax.Array]:
    """Pack the transpose of a square pattern of whole lines, on the device.

    Also return each of its slots as a flat slot of `index`, or one past the last if it is empty.
    There are overflow lines for the worst hubs that so many entries could make.
    """
    length, size = index.shape
    width = _usual_width(length)
    n_overflow = max(size * length // width, 1)
    column = jnp.where(filled, index, size).ravel()
    column, slot = lax.sort((column, jnp.arange(index.size, dtype=jnp.int32)), num_keys=1)
    row_start = jnp.searchsorted(column, jnp.arange(size + 1)).astype(jnp.int32)
    extra = _extra_lines(jnp.diff(row_start), width)
    # The spare lines are dealt out evenly, since a scatter waits for lines of the same row.
    spare = n_overflow - extra.sum()
    extra += spare // size + (jnp.arange(size) < spare % size)
    own = jnp.arange(size, dtype=jnp.int32)
    overflow_row = jnp.repeat(own, extra, total_repeat_length=n_overflow)
    entry, used = _line_entries(row_start, overflow_row, width)
    slot = take(slot, entry)
    return PackedRows(slot % size, overflow_row), jnp.where(used, slot, index.size)


def _line_entries(row_start: Any, overflow_row: Any, width: int) -> tuple[Any, Any]:
    """The entry of a CSR pattern in each slot, and whether the slot is filled."""
    xp = namespace(row_start)
    line = xp.arange(len(overflow_row), dtype="int32")
    nth = line + 1 - xp.searchsorted(overflow_row, overflow_row).astype("int32")
    start = xp.concatenate([row_start[:-1], take(row_start, overflow_row) + nth * width])
    last = xp.concatenate([row_start[1:], take(row_start, overflow_row + 1)])[None, :] - 1
    entry = start[None, :] + xp.arange(width, dtype="int32")[:, None]
    # An empty slot repeats its neighbour, which is already in the cache.
    return xp.minimum(entry, xp.maximum(last, 0)), entry <= last


def _usual_width(mean_length: float) -> int:
    return int(np.clip(4 * np.round(WIDTH_OVER_MEAN * mean_length / 4), 4, MAX_WIDTH))


def _layout(lengths: np.ndarray, n_rows: int) -> tuple[int, int]:
    """The width of the lines, and how many of them there are for overflow."""
    longest = max(int(lengths.max()), 1)
    if lengths.min() == longest:
        width = -(-longest // -(-longest // MAX_WIDTH))
        if width == longest:
            return width, 0
    else:
        width = _usual_width(lengths.mean())
    step = max(n_rows // 16, min(n_rows // 2, CHEAP_SPARE_LINES))
    n_overflow = int(_extra_lines(lengths, width).sum() // step + 1) * step
    # Overflow costs a scatter in every product, so whole rows win where they take no more slots.
    whole = -(-longest // WIDTH_STEP) * WIDTH_STEP
    return (whole, 0) if whole * n_rows <= width * (n_rows + n_overflow) else (width, n_overflow)


def _roomy_layout(lengths: np.ndarray, n_rows: int) -> tuple[int, int]:
    longest, mean = max(int(lengths.max()), 1), lengths.sum() / max(np.count_nonzero(lengths), 1)
    if longest <= min(mean + 1, MAX_WIDTH):
        return max(longest, DEFAULT_WIDTH), 0
    width = int(np.clip(WIDTH_STEP * (mean // WIDTH_STEP + 1), 2 * WIDTH_STEP, MAX_WIDTH))
    step = n_rows // 2
    return width, int(_extra_lines(lengths, width).sum() // step + 1) * step


def _extra_lines(lengths: Any, width: int) -> Any:
    return namespace(lengths).maximum(lengths - 1, 0) // width


def _scaled(value: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.expand_dims(value, tuple(range(1, rows.ndim))) * rows


def _recomputed(function: Callable) -> Callable:
    """Recomputing in reverse mode saves storing a term for every slot."""
    return jax.checkpoint(function, prevent_cse=False)
