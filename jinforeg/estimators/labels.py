"""Any `y` that a user holds, as sorted class names and an evidence matrix.

This is the one place that reads `y`. `docs/inputs.md` has its rules as a table.
"""

import numbers
from collections.abc import Iterator, Mapping, Set
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse
from sklearn.utils.validation import column_or_1d

from jinforeg.checks import refuse_rows
from jinforeg.evidence import (
    UNLABELLED,
    WRAPPED_MARKERS,
    check_rows,
    has_evidence,
    refuse_candidate_lists,
    refuse_invalid,
    require_labels,
    row_shares,
)
from jinforeg.missing import factorised, is_gap, looks_missing

# The evidence matrix is dense, and this many entries take 4 GB.
MAX_ENTRIES = 1 << 29
# Numbers that other libraries and data sets use for no label.
OTHER_MARKERS = (-9, -99, -100, -999, -9999)
_COLLECTIONS = (Set, Mapping, list, tuple, range, np.ndarray)


def encode_labels(
    y: Any, n_rows: int, *, classes: Any = None, unlabelled: Any = UNLABELLED
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes of `y`, and its `(n_rows, K)` evidence matrix.

    >>> classes, evidence = encode_labels(["cat", None, {"cat", "dog"}, "owl"], 4)
    >>> classes.tolist(), evidence[1:3].tolist()
    (['cat', 'dog', 'owl'], [[0.0, 0.0, 0.0], [0.5, 0.5, 0.0]])
    """
    return encode_counted(y, n_rows, classes, unlabelled)[:2]


def encode_counted(
    y: Any, n_rows: int, classes: Any, unlabelled: Any, max_entries: int = MAX_ENTRIES
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`encode_labels`, and each row's largest count where `y` holds whole numbers, else one."""
    names, weights = read_labels(
        y, n_rows, classes=classes, unlabelled=unlabelled, max_entries=max_entries
    )
    found = all_classes(names, classes, unlabelled)
    _check_size(n_rows, len(found), max_entries)
    refuse_unknown(weights, names, found)

    rows = np.flatnonzero(has_evidence(weights != 0))
    given = align_columns(weights[rows], names, found)
    used = found[given.any(axis=0)].tolist()
    if len(used) == 1:
        advice = "" if len(rows) == n_rows else _marker_advice(unlabelled)
        raise ValueError(f"y has only one class ({used[0]!r}); two are needed. {advice}".strip())
    evidence, counts = np.zeros((n_rows, len(found))), np.ones(n_rows)
    if used:
        evidence[rows] = shares = row_shares(given.astype(float))
        refuse_invalid(rows, shares)
        counts[rows] = given.max(axis=1) if (given % 1 == 0).all() else 1
    return found, require_labels(evidence), counts


def read_labels(
    y: Any,
    n_rows: int,
    *,
    classes: Any = None,
    unlabelled: Any = UNLABELLED,
    max_entries: int = MAX_ENTRIES,
) -> tuple[list[Any], np.ndarray]:
    """The class names that `y` mentions, and each row's raw weight on each of them."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if scipy.sparse.issparse(y):
        _check_size(y.shape[0], y.shape[-1], max_entries)
    table = _as_array(y)
    if table.ndim == 2 and table.shape[1] == 1:
        table = column_or_1d(table, warn=True) if table.dtype != object else table[:, 0]
    check_rows(table, n_rows)
    if table.ndim == 2 and table.dtype.kind in "biuf":
        _check_size(n_rows, table.shape[1], max_entries)
        names = _column_names(y, table.shape[1], classes)
        if (classes is None or len(names) != len(classes)) and not scipy.sparse.issparse(y):
            refuse_candidate_lists(table, "classes= with one name for each column")
        return names, table

    if table.dtype.kind == "f":  # Refused before each distinct value is looked at.
        refuse_rows(np.isinf(table), "The label is infinite")
        refuse_rows(
            (table != np.round(table)) & ~np.isnan(table), "Unknown label type: y is continuous"
        )
    values: Any = None
    rows, entries = np.arange(n_rows), table
    if table.ndim == 2 or (
        table.dtype == object and any(isinstance(row, _COLLECTIONS) for row in table)
    ):
        triples = [
            (row, *pair) for row, entry in enumerate(table) for pair in _weighted_names(entry)
        ]
        rows, entries, values = (
            np.fromiter((t[i] for t in triples), kind)
            for i, kind in enumerate((int, object, float))
        )
    names, code = _named(entries, classes, unlabelled, _is_unsigned(y))
    continuous = np.array(
        [isinstance(name, float) and not name.is_integer() for name in [*names, 0]]
    )
    refuse_rows(
        np.bincount(rows[continuous[code]]), "Unknown label type: y is continuous or infinite"
    )
    _check_size(n_rows, len(names), max_entries)
    weights, given = np.zeros((n_rows, len(names)), bool if values is None else float), code >= 0
    np.add.at(weights, (rows[given], code[given]), True if values is None else values[given])
    return names, weights


def class_codes(labels: np.ndarray, classes: Any, unlabelled: Any) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes of a vector of names, and each one's index, or -1 for no label."""
    names, code = _named(labels, classes, unlabelled, _is_unsigned(labels))
    require_labels(code >= 0)
    found = all_classes(names, classes, unlabelled)
    if len(found) < 2:
        raise ValueError(f"The votes have only one class ({names[0]!r}); two are needed.")
    place = {name: index for index, name in enumerate(found.tolist())}
    index = np.array([*(place.get(name, -2) for name in names), -1])[code]
    refuse_rows(index == -2, f"The label is not in classes={found.tolist()}")
    return found, index


def refuse_unknown(weights: np.ndarray, names: list[Any], classes: np.ndarray) -> None:
    """Refuse rows that give weight to a name that is not among `classes`."""
    known = set(classes.tolist())
    unknown = [column for column, name in enumerate(names) if name not in known]
    refuse_rows(weights[:, unknown].any(axis=1), f"The label is not in classes={classes.tolist()}")


def is_unlabelled(name: Any, unlabelled: Any) -> bool:
    """Whether `name` is a gap, or one of the markers `unlabelled`."""
    return is_gap(name) or name in _markers(unlabelled)


def align_columns(weights: np.ndarray, names: list[Any], classes: np.ndarray) -> np.ndarray:
    """`weights` with one column for each of `classes`; other names are dropped."""
    if names == classes.tolist():
        return weights
    column_of = {name: column for column, name in enumerate(names)}
    columns = [column_of.get(name, -1) for name in classes.tolist()]
    return np.pad(weights, ((0, 0), (0, 1)))[:, columns]


def _as_array(y: Any) -> np.ndarray:
    """A typed array where that loses nothing, else an object array with gaps for masked entries."""
    if scipy.sparse.issparse(y):
        return y.toarray()
    if np.ma.isMaskedArray(y):
        if y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf":
            return y.filled(0)
        y = np.where(np.ma.getmaskarray(y), None, y.data.astype(object))  # type: ignore[call-overload]
    if hasattr(y, "isna") and y.ndim == 1:
        y = list(y)
    elif nw.dependencies.is_into_series(y):
        # NumPy would turn integers with gaps into floats.
        y = nw.from_native(y, series_only=True).to_list()
    table = np.fromiter(y, object, len(y)) if isinstance(y, list | tuple) else np.asarray(y)
    if table.dtype != object or table.ndim == 0:
        return table
    try:
        typed = np.array(table.tolist())
    except ValueError:  # Rows of unequal length are candidate sets.
        return table
    return typed if typed.dtype.kind in "biuf" and typed.size else table


def _named(
    entries: np.ndarray, classes: Any, unlabelled: Any, unsigned: bool
) -> tuple[list[Any], np.ndarray]:
    """The classes among `entries`, and each entry's place among them, or -1 for no label."""
    distinct, code = factorised(entries)
    declared = set() if classes is None else set(_as_list(classes))
    markers = _markers(unlabelled)
    if entries.dtype.kind in "US":  # NumPy spells out a NaN that it finds among strings.
        markers |= {"nan", b"nan"} - declared
    is_class = np.array([not (is_gap(name) or name in markers) for name in distinct], bool)
    names = [name for name, kept in zip(distinct, is_class, strict=True) if kept]
    if unlabelled is not None:
        known = set(names)
        for name in known - declared:
            if _may_be_a_marker(name, known, unsigned):
                raise ValueError(
                    f"The label {name!r} may be a class, or may mean that a row has no label. For "
                    f"no label, pass unlabelled={name!r} or write None. For a class, list it in "
                    "classes=, or pass unlabelled=None."
                )
    return names, np.where(is_class, np.cumsum(is_class) - 1, -1)[code]


def _may_be_a_marker(name: Any, names: set[Any], unsigned: bool) -> bool:
    if not isinstance(name, numbers.Real):
        return looks_missing(name) and not (name == "-" and "+" in names)
    wrapped = float(name) in WRAPPED_MARKERS
    return (wrapped and unsigned) or (
        (wrapped or name in OTHER_MARKERS) and not {name - 1, name + 1} & names
    )


def _markers(unlabelled: Any) -> set[Any]:
    """The markers for no label. A number may also have been turned into text."""
    given = _as_list(unlabelled if isinstance(unlabelled, list | tuple | Set) else [unlabelled])
    text = [str(form(m)) for m in given if isinstance(m, int) for form in (int, float)]
    text += [marker for marker in given if isinstance(marker, str)]
    return {*given, *text, *(word.encode() for word in text)}


def _is_unsigned(y: Any) -> bool:
    return str(getattr(y, "dtype", "")).lower().startswith("uint")


def all_classes(names: list[Any], classes: Any, unlabelled: Any) -> np.ndarray:
    """The sorted `classes`, or else the sorted `names`."""
    names = names if classes is None else _as_list(classes)
    if classes is not None and any(is_unlabelled(name, unlabelled) for name in names):
        raise ValueError(f"classes holds a marker for no label. {_marker_advice(unlabelled)}")
    try:
        return np.array(sorted(set(names)))
    except TypeError:
        kinds = sorted({type(name).__name__ for name in names})
        raise ValueError(f"Class names must be of one type, but y mixes {kinds}.") from None


def _check_size(n_rows: int, n_classes: int, max_entries: int) -> None:
    if n_rows * n_classes > max_entries:
        raise ValueError(
            f"y has {n_rows} rows and {n_classes} classes, past the limit of {max_entries:,} "
            "entries. Merge classes, or fit on fewer rows and predict the rest."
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
        raise ValueError(
            f"y has {n_columns} columns, but their class names are {names}. To list each row's "
            "candidates, give a set for each row."
        )
    return names


def _as_list(names: Any) -> list[Any]:
    return [name.item() if isinstance(name, np.generic) else name for name in names]


def _marker_advice(unlabelled: Any) -> str:
    return (
        f"{unlabelled!r} means unlabelled. If it is one of your classes, choose another marker: "
        "with unlabelled=None, only None and NaN mean unlabelled."
    )
