"""Tables as people have them, with strings, categories and gaps, as one matrix of numbers."""

import datetime
import numbers
from typing import Any, NamedTuple, Self

import jax
import narwhals as nw
import numpy as np
import scipy.sparse
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import check_array

from jinforeg import devices
from jinforeg.checks import refuse_rows
from jinforeg.features.checking import DENSE_ENTRIES
from jinforeg.features.maps import WIDE_COLUMNS
from jinforeg.features.rows import LARGE_ENTRIES, Features
from jinforeg.missing import factorised, is_gap, looks_missing
from jinforeg.numerics import dense, namespace

# Rows enough to measure a column.
SAMPLE_ROWS = 2048
# A column keeps its commonest categories, and the others share one indicator.
MAX_CATEGORIES = 100
# Text is a category if more than this part of its distinct values spell no number.
STRAY_WORDS = 0.1


class Encoder(NamedTuple):
    """Numeric columns first, with gaps at the median, then an indicator for each category."""

    categorical: np.ndarray  # per input column
    indicators: OneHotEncoder | None
    medians: np.ndarray  # per numeric column
    keep_sparse: bool

    @classmethod
    def fit(cls, X: Any) -> tuple[Self, Features]:
        """The encoder of `X`, and `X` encoded, which may share its memory."""
        numeric, words, categorical = _split(X, None)
        indicators = None
        if categorical.any():
            # A category seen once, such as a name, says nothing about any other row.
            options = {"min_frequency": 2, "max_categories": MAX_CATEGORIES}
            indicators = OneHotEncoder(handle_unknown="ignore", sparse_output=False, **options)
            indicators.fit(words)
        n_rows, width = numeric.shape
        keep_sparse = scipy.sparse.issparse(numeric) and width > min(
            WIDE_COLUMNS, DENSE_ENTRIES / n_rows
        )
        numeric = (
            numeric if keep_sparse or not scipy.sparse.issparse(numeric) else numeric.toarray()
        )
        medians = np.zeros(width) if keep_sparse else _medians(numeric)
        encoder = cls(categorical, indicators, medians, keep_sparse)
        return encoder, encoder._joined(numeric, words)

    def __call__(self, X: Any) -> Features:
        """New rows, encoded. A category that the fit did not see sets no indicator."""
        return self._joined(*_split(X, self.categorical)[:2])

    def _joined(self, numeric: Features, words: Any) -> Features:
        if self.keep_sparse:
            numeric = scipy.sparse.csr_array(numeric, dtype=float, copy=True)
            numeric.sum_duplicates()
            numeric.data[np.isnan(numeric.data)] = 0
            numeric.eliminate_zeros()
            return numeric
        numeric = numeric.toarray() if scipy.sparse.issparse(numeric) else numeric
        xp = namespace(numeric)
        if xp is not np or np.isnan(numeric.sum()):
            numeric = xp.where(xp.isnan(numeric), self.medians.astype(numeric.dtype)[None], numeric)
        if self.indicators is None:
            return numeric
        return np.hstack([numeric, self.indicators.transform(words)])


def canonical_sample(X: Features) -> Features:
    """Host rows spaced evenly along a fixed projection, so that their order does not matter."""
    step = max(X.shape[0] // SAMPLE_ROWS, 1)
    if isinstance(X, jax.Array):
        return jax.device_get(X[::step])
    if step == 1:
        return X
    with np.errstate(all="ignore"):
        place = X @ np.random.default_rng(0).uniform(1, 2, X.shape[1]).astype(X.dtype)
    gaps = np.flatnonzero(np.isnan(place))
    place[gaps] = np.nansum(dense(X[gaps]), axis=1)
    return X[np.argsort(place, kind="stable")[::step]]


def _medians(numeric: Features) -> np.ndarray:
    ordered = np.sort(canonical_sample(numeric), axis=0)  # Gaps sort last.
    middle = np.count_nonzero(~np.isnan(ordered), axis=0) // 2
    return np.nan_to_num(ordered[middle, np.arange(ordered.shape[1])].astype(float))


def _split(X: Any, categorical: np.ndarray | None) -> tuple[Features, Any, np.ndarray]:
    """The numeric columns, the others as strings, and which are which."""
    if X is None:
        raise ValueError("X is None. Only fit can do without it, and only given a cover.")
    columns = _named_columns(X, categorical)
    if columns is None:
        if np.ma.isMaskedArray(X):
            X = np.ma.filled(X.astype(float), np.nan)
        if not (isinstance(X, jax.Array) and X.ndim == 2 and not devices.on_cpu()):
            options = {"accept_sparse": "csr", "ensure_all_finite": False, "order": "C"}
            X = check_array(X, dtype=[np.float64, np.float32], **options)
            X = X if X.size > LARGE_ENTRIES or not devices.on_cpu() else X.astype(float, copy=False)
        X = scipy.sparse.csr_array(X) if scipy.sparse.issparse(X) else X
        _refuse_infinity(X, "X")
        return X, None, np.zeros(X.shape[1], bool)

    known = [None] * len(columns) if categorical is None else categorical.tolist()
    read = [_read_column(*column, kind) for column, kind in zip(columns, known, strict=True)]
    is_word = np.array([column.dtype.kind != "f" for column in read])
    numeric, words = ([c for c, w in zip(read, is_word, strict=True) if w == k] for k in (0, 1))
    matrix = np.column_stack(numeric or [np.empty((len(read[0]), 0))])
    return matrix, np.column_stack(words) if words else None, is_word


def _named_columns(X: Any, categorical: Any) -> list[tuple[Any, np.ndarray, bool]] | None:
    """Each column's name, values and whether it is declared categorical; `None` for numbers."""
    if nw.dependencies.is_into_dataframe(X) and all(np.shape(X)):
        if hasattr(X, "iloc"):  # pandas allows names that are not strings.
            series = [nw.from_native(column, series_only=True) for _, column in X.items()]
        else:
            series = list(nw.from_native(X, eager_only=True).iter_columns())
        return [(s.name, _values(s), s.dtype in (nw.Categorical, nw.Enum)) for s in series]
    if scipy.sparse.issparse(X) or isinstance(X, jax.Array):
        return None
    table = np.asarray(X)
    all_numbers = table.dtype.kind not in "OUSMm" and not np.any(categorical)
    if all_numbers or table.ndim != 2 or not table.size:
        return None
    table = np.asarray(X, object) if table.dtype.kind in "US" else table
    return [(index, column, False) for index, column in enumerate(table.T)]


def _values(series: Any) -> np.ndarray:
    if series.dtype in (nw.Datetime, nw.Date):
        series = series.dt.timestamp("us")
    elif series.dtype == nw.Duration:
        series = series.dt.total_microseconds()
    if series.dtype.is_numeric() and not series.is_null().any():
        return series.to_numpy()
    return np.fromiter(series.to_list(), object, len(series))


def _read_column(
    name: Any, values: np.ndarray, declared: bool, categorical: bool | None
) -> np.ndarray:
    """Floats with NaN for gaps, or else strings with "" for gaps."""
    if values.dtype.kind in "Mm":
        values = np.where(np.isnat(values), np.nan, values.astype(np.int64))
    if values.dtype.kind in "biuf" and not categorical:
        _refuse_infinity(values[:, None], f"Column {name!r}")
        return values.astype(float)
    try:
        distinct, codes = factorised(values)
        distinct = [None if is_gap(value) else value for value in distinct]
        if categorical or (declared and categorical is None):
            return np.array([_spelled(value) for value in distinct], object)[codes]
        parsed = np.array([_number(value) for value in distinct], float)
    except TypeError as error:
        raise UnusableColumnError(
            f"Column {name!r} cannot be used: each argument must be a string, a number, a date or "
            f"a gap ({error}). Drop the column, or encode it."
        ) from None
    word = np.isnan(parsed) & [not (v is None or looks_missing(v)) for v in distinct]
    # Strings that all spell numbers are numbers, and a few words among many are a mistake.
    if categorical is None and word.mean() > STRAY_WORDS:
        return _read_column(name, values, declared, True)
    if word.any():
        example = distinct[word.argmax()]
        refuse_rows(word[codes], f"Column {name!r} holds numbers, but has text like {example!r}")
    _refuse_infinity(parsed[codes, None], f"Column {name!r}")
    return parsed[codes]


class UnusableColumnError(TypeError, ValueError):
    """A column holds values that are neither numbers nor categories."""


def _number(value: Any) -> float:
    """NaN for a gap or a word. What is neither a number nor a word raises a `TypeError`."""
    if isinstance(value, datetime.date):
        return float(np.datetime64(value, "us").astype(np.int64))
    try:
        return np.nan if value is None else float(value)
    except ValueError:
        return np.nan


def _spelled(value: Any) -> str:
    """A category's name, which is the same for 1 and 1.0."""
    return (
        ""
        if value is None
        else repr(float(value))
        if isinstance(value, numbers.Real)
        else str(value)
    )


def _refuse_infinity(X: Features, subject: str) -> None:
    xp, values = namespace(X), X.data if scipy.sparse.issparse(X) else X
    if jax.device_get(xp.isinf(values).any()):
        refuse_rows(
            np.isinf(abs(X).sum(axis=1)), f"{subject} contains infinity", "Use NaN for a gap."
        )
