"""Any `y` that a user holds, as sorted class names and an evidence matrix."""

from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils.validation import column_or_1d

from jinforeg.checks import refuse_rows
from jinforeg.evidence import UNLABELLED, as_evidence, check_rows, require_labels

# The evidence matrix is dense, and this many entries take 4 GB.
MAX_ENTRIES = 1 << 29
_COLLECTIONS = (Set, Mapping, list, tuple, range, np.ndarray)


def encode_labels(
    y: Any, n_rows: int, *, classes: Any = None, unlabelled: Any = UNLABELLED
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes of `y`, and its `(n_rows, K)` evidence matrix.

    Each row of `y` is a class name, a set of names or a `{name: weight}` mapping. `None`, NaN,
    `pd.NA`, `""` and the marker `unlabelled` mean no label. A rectangular table of numbers, dense
    or sparse, is an evidence matrix; a data frame's header or `classes` names its columns.
    `classes` may hold classes that no row has been given.

    >>> classes, evidence = encode_labels(["cat", None, {"cat", "dog"}, "owl"], 4)
    >>> classes.tolist(), evidence[1:3].tolist()
    (['cat', 'dog', 'owl'], [[0.0, 0.0, 0.0], [0.5, 0.5, 0.0]])
    """
    names, weights = read_labels(y, n_rows, classes=classes, unlabelled=unlabelled)
    found = _sorted_names(names if classes is None else _as_list(classes))
    unknown = [name not in found.tolist() for name in names]
    refuse_rows(weights[:, unknown].any(axis=1), f"The label is not in classes={found.tolist()}")
    if classes is not None and any(_is_missing(name, unlabelled) for name in found.tolist()):
        raise ValueError(f"classes holds a marker for no label. {_marker_advice(unlabelled)}")

    used = [name for name, column in zip(names, weights.T, strict=True) if column.any()]
    if len(used) == 1 and (classes is None or len(found) == 1):
        advice = "" if weights.any(axis=1).all() else _marker_advice(unlabelled)
        raise ValueError(f"y has only one class ({used[0]!r}); two are needed. {advice}".strip())
    evidence = as_evidence(align_columns(weights, names, found)) if used else weights
    return found, require_labels(evidence)


def read_labels(
    y: Any, n_rows: int, *, classes: Any = None, unlabelled: Any = UNLABELLED
) -> tuple[list[Any], np.ndarray]:
    """The class names that `y` mentions, and each row's raw weight on each of them."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    (unlabelled,) = _as_list([unlabelled])
    table = _as_array(y)
    if table.ndim == 2 and table.shape[1] == 1:
        table = column_or_1d(table, warn=True) if table.dtype != object else table[:, 0]
    if table.ndim == 2 and table.dtype.kind in "biuf":
        weights = as_evidence(table, n_rows=n_rows)
        return _column_names(y, weights.shape[1], classes), weights
    check_rows(table, n_rows)
    if table.ndim == 1 and table.dtype != object:
        names, weights = _read_vector(table, unlabelled)
    else:
        names, weights = _read_rows(table, unlabelled)
    continuous = [isinstance(name, float) and not name.is_integer() for name in names]
    refuse_rows(
        weights[:, continuous].any(axis=1), "Unknown label type: y is continuous or infinite"
    )
    return names, weights


def align_columns(weights: np.ndarray, names: list[Any], classes: np.ndarray) -> np.ndarray:
    """`weights` with one column for each of `classes`; other names are dropped."""
    if names == classes.tolist():
        return weights
    column_of = {name: column for column, name in enumerate(names)}
    columns = [column_of.get(name, -1) for name in classes.tolist()]
    return np.pad(weights, ((0, 0), (0, 1)))[:, columns]


def _as_array(y: Any) -> np.ndarray:
    """A typed array where that loses nothing, else an object array."""
    if scipy.sparse.issparse(y):
        _check_size(y.shape[0], y.shape[-1])
        return y.toarray()
    if isinstance(y, list | tuple) or (getattr(y, "ndim", 0) == 1 and hasattr(y, "isna")):
        table = np.fromiter(y, object, len(y))
    else:
        table = np.asarray(y)
    if table.dtype != object or table.ndim == 0:
        return table
    try:
        typed = np.array(table.tolist())
    except ValueError:  # Rows of unequal length are candidate sets.
        return table
    return typed if typed.dtype.kind in "biuf" and typed.size else table


def _read_vector(y: np.ndarray, unlabelled: Any) -> tuple[list[Any], np.ndarray]:
    if y.dtype.kind == "f":  # Refused before a column is made for each distinct value.
        refuse_rows(np.isinf(y), "The label is infinite")
        refuse_rows((y != np.round(y)) & ~np.isnan(y), "Unknown label type: y is continuous")
    if y.dtype.kind == "U":  # NumPy spells out a NaN that it finds among strings.
        y = np.where(y == "nan", "", y)
    values = np.unique(y)
    kept = np.flatnonzero([not _is_missing(value, unlabelled) for value in values.tolist()])
    _check_size(len(y), len(kept))
    return values[kept].tolist(), np.searchsorted(values, y)[:, None] == kept


def _read_rows(y: np.ndarray, unlabelled: Any) -> tuple[list[Any], np.ndarray]:
    column_of: dict[Any, int] = {}
    rows, columns, values = [], [], []
    for row, entry in enumerate(y):
        for name, weight in _weighted_names(entry):
            if not _is_missing(name, unlabelled):
                rows.append(row)
                columns.append(column_of.setdefault(name, len(column_of)))
                values.append(weight)
    _check_size(len(y), len(column_of))
    weights = np.zeros((len(y), len(column_of)))
    np.add.at(weights, (np.array(rows, int), np.array(columns, int)), values)
    return list(column_of), weights


def _check_size(n_rows: int, n_classes: int) -> None:
    if n_rows * n_classes > MAX_ENTRIES:
        raise ValueError(
            f"y has {n_rows} rows and {n_classes} classes, past the limit of {MAX_ENTRIES} "
            "entries. Merge classes or use fewer rows."
        )


def _weighted_names(entry: Any) -> Iterator[tuple[Any, float]]:
    names = entry if isinstance(entry, _COLLECTIONS) else [entry]
    for name in names:
        weight = entry[name] if isinstance(entry, Mapping) else 1.0
        yield (name.item() if isinstance(name, np.generic) else name), weight


def _column_names(y: Any, n_columns: int, classes: Any) -> list[Any]:
    header = _as_list(getattr(y, "columns", range(n_columns)))
    if classes is None or (hasattr(y, "columns") and set(header) <= set(_as_list(classes))):
        names = header
    else:
        names = _as_list(classes)
    if len(set(names)) != n_columns or len(names) != n_columns:
        raise ValueError(f"y has {n_columns} columns, but their class names are {names}.")
    return names


def _as_list(names: Any) -> list[Any]:
    return [name.item() if isinstance(name, np.generic) else name for name in names]


def _sorted_names(names: list[Any]) -> np.ndarray:
    try:
        return np.array(sorted(set(names)))
    except TypeError:
        kinds = sorted({type(name).__name__ for name in names})
        raise ValueError(f"Class names must be of one type, but y mixes {kinds}.") from None


def _is_missing(name: Any, unlabelled: Any) -> bool:
    # NaN differs from itself, and pd.NA answers every comparison with pd.NA.
    if name is None or (name == name) is not True or name == "":
        return True
    if isinstance(name, str) and isinstance(unlabelled, int):
        return name in (str(unlabelled), str(float(unlabelled)))
    return (name == unlabelled) is True


def _marker_advice(unlabelled: Any) -> str:
    return (
        f"{unlabelled!r} means unlabelled. If it is one of your classes, choose another marker: "
        "with unlabelled=None, only None and NaN mean unlabelled."
    )
