"""A sparse matrix packed for gathers, which XLA runs many times faster than scatters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A product is unrolled over the width, so the width bounds its compilation time.
MAX_WIDTH = 32
# Lines this much wider than the mean row leave few rows to overflow and few slots empty.
WIDTH_OVER_MEAN = 1.35
# Spare overflow lines up to this many cost little and let similar data share a program.
CHEAP_SPARE_LINES = 2048


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedRows:
    """The pattern of a sparse matrix, as lines of equal width.

    Line `r` holds the first entries of row `r`. Longer rows go on in overflow lines, so memory
    follows the number of entries however large a hub is. Values are separate arrays shaped like
    `index`, zero in the empty slots.
    """

    index: jax.Array  # (width, lines): the column of each slot
    overflow_row: jax.Array  # (overflow lines,): the row that each continues

    @property
    def n_rows(self) -> int:
        return self.index.shape[1] - self.overflow_row.shape[0]

    def per_line(self, per_row: jax.Array) -> jax.Array:
        """Each row's value, repeated for each of its lines."""
        if not self.overflow_row.size:
            return per_row
        return namespace(per_row).concatenate([per_row, take(per_row, self.overflow_row)])

    def row_sums(self, per_line: jax.Array) -> jax.Array:
        """The sum over each row's lines."""
        return self._combined(per_line, "add")

    def row_minima(self, per_line: jax.Array) -> jax.Array:
        """The minimum over each row's lines."""
        return self._combined(per_line, "min")

    def _combined(self, per_line: Any, how: str) -> Any:
        first, rest = per_line[: self.n_rows], per_line[self.n_rows :]
        if namespace(per_line) is jnp:
            return getattr(first.at[self.overflow_row], how)(rest, mode="promise_in_bounds")
        first = first.copy()
        {"add": np.add, "min": np.minimum}[how].at(first, self.overflow_row, rest)
        return first

    def product(self, values: jax.Array, operand: jax.Array) -> jax.Array:
        """The matrix times `operand`, which has one leading entry per column."""
        return _product(self, values, operand)

    def sum_terms(
        self,
        term: Callable[[jax.Array, jax.Array], jax.Array],
        values: jax.Array,
        per_column: jax.Array,
        per_row: jax.Array,
    ) -> jax.Array:
        """`sum_j values[r, j] term(per_column[j], per_row[r])` for each row `r`."""
        own = self.per_line(per_row)

        def add(total: jax.Array, slot: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            index, value = slot
            return total + _scaled(value, term(take(per_column, index), own)), None

        like = jax.eval_shape(lambda: term(take(per_column, self.index[0]), own))
        zero = jnp.zeros(like.shape, jnp.result_type(like.dtype, values.dtype))
        # Recomputing in reverse mode keeps memory at one slot's terms.
        return self.row_sums(lax.scan(jax.checkpoint(add), zero, (self.index, values))[0])

    def least(self, values: jax.Array, ids: jax.Array, none: int) -> jax.Array:
        """The least of `ids` over each row's non-zero entries, or `none`."""

        def lower(least: jax.Array, slot: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            index, value = slot
            return jnp.minimum(least, jnp.where(value > 0, take(ids, index), none)), None

        start = jnp.full(self.index.shape[1], none, ids.dtype)
        return self.row_minima(lax.scan(lower, start, (self.index, values))[0])


def namespace(array: Any) -> Any:
    """NumPy for a host array, else JAX. Work done once on the host needs no compilation."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def take(array: Any, index: Any) -> Any:
    """`array[index]` without the bounds checks, which cost more than the gather."""
    if namespace(array) is np:
        return array.take(index, axis=0, mode="clip")
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def pack_rows(
    row_start: np.ndarray, columns: np.ndarray, n_rows: int
) -> tuple[PackedRows, np.ndarray]:
    """Pack a CSR pattern into `n_rows` or more lines; also return each entry's flat slot."""
    lengths = np.diff(row_start)
    width = _width(lengths)
    extra_lines = np.maximum(lengths - 1, 0) // width
    overflow_row = np.repeat(np.arange(len(lengths), dtype=np.int32), extra_lines)
    step = max(n_rows // 16, min(n_rows // 2, CHEAP_SPARE_LINES))
    n_overflow = 0 if (lengths == width).all() else (len(overflow_row) // step + 1) * step

    line_lengths = np.minimum(lengths, width)
    line_start = np.concatenate([row_start[:-1], np.zeros(len(overflow_row), row_start.dtype)])
    nth = np.arange(len(overflow_row)) - (np.cumsum(extra_lines) - extra_lines)[overflow_row] + 1
    line_start[len(lengths) :] = row_start[overflow_row] + nth * width
    line_lengths = np.concatenate(
        [line_lengths, np.minimum(lengths[overflow_row] - nth * width, width)]
    )
    line = np.concatenate([np.arange(len(lengths)), n_rows + np.arange(len(overflow_row))])

    index = np.zeros((width, n_rows + n_overflow), np.int32)
    slot = np.empty(len(columns), np.int32)
    for position in range(width):
        if position:  # An empty slot repeats its neighbour, which is already in the cache.
            index[position] = index[position - 1]
        filled = line_lengths > position
        entries, lines = line_start[filled] + position, line[filled]
        index[position, lines] = columns[entries]
        slot[entries] = position * index.shape[1] + lines
    spare = np.full(n_overflow - len(overflow_row), n_rows - 1, np.int32)
    return PackedRows(index, np.concatenate([overflow_row, spare])), slot  # type: ignore[arg-type]


def _width(lengths: np.ndarray) -> int:
    longest = max(int(lengths.max()), 1)
    if lengths.min() == longest:
        return -(-longest // -(-longest // MAX_WIDTH))
    return int(np.clip(4 * np.round(WIDTH_OVER_MEAN * lengths.mean() / 4), 4, MAX_WIDTH))


def _scaled(value: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.expand_dims(value, tuple(range(1, rows.ndim))) * rows


@jax.jit
def _product(rows: PackedRows, values: jax.Array, operand: jax.Array) -> jax.Array:
    def gathered(operand: jax.Array) -> jax.Array:
        # A sum of column gathers fuses into one pass; a gather and a reduction do not.
        total = _scaled(values[0], take(operand, rows.index[0]))
        for position in range(1, len(values)):
            total += _scaled(values[position], take(operand, rows.index[position]))
        return total

    def unfused(operand: jax.Array) -> jax.Array:
        # XLA's CPU backend would fuse whatever makes the operand into every gather and redo it
        # there, at ten times the cost. It does not fuse across a branch that it cannot predict.
        shape = (values.shape[1], *operand.shape[1:])
        always = lax.optimization_barrier(jnp.array(True))
        return lax.cond(always, gathered, lambda _: jnp.zeros(shape, operand.dtype), operand)

    operand = operand.astype(jnp.result_type(values, operand))
    return rows.row_sums(lax.platform_dependent(operand, cpu=unfused, default=gathered))
