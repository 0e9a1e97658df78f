"""The ways in which people write that a value is missing."""

from typing import Any

import numpy as np

# What readers of tables take for a gap, and what people type for one. Any may also be a real name.
SPELLINGS = frozenset(
    {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "none", "null", "nil"}
    | {"?", "??", "-", "--", ".", "missing", "unknown", "unlabelled", "unlabeled"}
)


def is_gap(value: Any) -> bool:
    """Whether `value` can only mean that there is none: `None`, NaN, `pd.NA`, NaT or blank text."""
    if isinstance(value, str | bytes):
        return not value.strip()
    # NaN differs from itself, and pd.NA answers every comparison with pd.NA.
    same = value == value
    return value is None or not (same is True or same is np.True_)


def looks_missing(value: Any) -> bool:
    """Whether `value` is text that often stands for a gap."""
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    return isinstance(text, str) and text.strip().casefold() in SPELLINGS


def factorised(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The distinct values of a vector, gaps included, and the place of each entry among them."""
    if values.dtype != object:
        distinct, code = unique_inverse(values)
        return distinct.tolist(), code
    place: dict[Any, int] = {}
    code = np.array([place.setdefault(value, len(place)) for value in values.tolist()], int)
    return [value.item() if isinstance(value, np.generic) else value for value in place], code


def unique_inverse(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique_inverse` of a vector, without the sort for integers that lie close together."""
    if values.dtype.kind == "i" and len(values):
        low, high = int(values.min()), int(values.max())
        if high - low <= 2 * len(values):
            offset = np.subtract(values, low, dtype=np.intp)
            present = np.bincount(offset) > 0
            distinct = (np.flatnonzero(present) + low).astype(values.dtype)
            return distinct, (present.cumsum() - 1)[offset]
    return np.unique_inverse(values)
