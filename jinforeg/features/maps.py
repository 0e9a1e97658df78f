"""Views of the features for the dense models. Each runs in NumPy or in JAX, as its input does."""

import dataclasses
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist

from jinforeg.features.rows import Features, squared_norms
from jinforeg.loops import stacked
from jinforeg.numerics import decayed, dense, float_type, matmul, namespace, ratio
from jinforeg.settings import TUNED
from jinforeg.types import pytree

# Above this many columns a covariance matrix costs more than the fit that it would speed up.
WIDE_COLUMNS = 1024
RANK_KNOTS = 256
# Fainter directions of a kernel, whose diagonal is one, cost time and change no answer.
LEAST_EIGENVALUE = 3e-3
# A column that varies less than this, relative to its size, differs only by rounding.
ROUNDING = 1e-13


@pytree
class Standardised:
    """Centred and scaled columns, in which an outlier stops at a fence."""

    low: Any
    high: Any
    centre: Any
    scale: Any

    @classmethod
    def fit(cls, X: Any, each: bool = True, weight: Any = None) -> Self:
        """Give `each` column a variance of one, or else all together, by a common factor."""
        xp = namespace(X)
        X = X.astype(float) if xp is np else X
        low, high = trimmed_range(X)
        # A column that is nearly always the same keeps its rare values.
        margin = TUNED.far * xp.where(high > low, high - low, xp.inf)
        if not each:
            margin = xp.where((high > low).any(), TUNED.far * (high - low).max(), xp.inf)
        low, high = low - margin, high + margin
        X = xp.clip(X, low[None, :], high[None, :])
        centre = xp.average(X, axis=0, weights=weight)
        variance = xp.average((X - centre[None, :]) ** 2, axis=0, weights=weight)
        varies = xp.ptp(X, axis=0) > ROUNDING * abs(centre)
        variance = variance if each else (variance * varies).sum()
        return cls(low, high, centre, ratio(varies, xp.sqrt(variance)))

    def __call__(self, X: Any) -> Any:
        xp, dtype = namespace(X), X.dtype
        with np.errstate(over="ignore"):
            low, high, centre, scale = (
                v.astype(dtype)[None, :] for v in (self.low, self.high, self.centre, self.scale)
            )
        X = xp.minimum(xp.maximum(X, low), high)
        X -= centre
        X *= scale
        return X.astype(float_type(), copy=False)

    def unfenced(self) -> Self:
        """The same view, in which outliers stay where they are."""
        return dataclasses.replace(self, low=self.low - np.inf, high=self.high + np.inf)


@pytree
class Scaled:
    """Columns times factors, which keeps sparse features sparse."""

    scale: Any

    @classmethod
    def by_range(cls, X: Features) -> Self:
        """Columns over their ranges, which does not inflate rare ones; unit variance in all."""
        spread = dense(X.max(axis=0)).astype(float) - dense(X.min(axis=0))
        mean = X.mean(axis=0, dtype=float)
        varies = spread > ROUNDING * abs(mean)
        variance = varies * np.maximum(squared_norms(X.T) / X.shape[0] - mean**2, 0)
        return cls(ratio(varies, spread * np.sqrt(ratio(variance, spread**2).sum())))

    @classmethod
    def unit(cls, X: Features) -> Self:
        """One factor, which gives the rows a mean squared length of one."""
        return cls(np.full(X.shape[1], ratio(1, np.sqrt(squared_norms(X).mean()))))

    def __call__(self, X: Features) -> Features:
        if scipy.sparse.issparse(X):
            return X @ scipy.sparse.diags_array(self.scale)
        return X * self.scale[None, :]


@pytree
class Ranks:
    """Each column's interpolated rank, which tames outliers and skew."""

    knots: Any  # (columns, RANK_KNOTS)
    values: Any

    @classmethod
    def fit(cls, X: Any) -> Self:
        """Rank the columns of `X`, with a mean of zero and, but for ties, a variance of one."""
        xp = namespace(X)
        ordered = xp.sort(X.T, axis=1)
        knots = ordered[:, np.linspace(0, len(X) - 1, RANK_KNOTS).round().astype(int)]

        def doubled_rank(column: Any, knots: Any) -> Any:
            return sum(xp.searchsorted(column, knots, side=side) for side in ("left", "right"))

        return cls(knots, 3**0.5 * (stacked(doubled_rank, ordered, knots) / len(X) - 1))

    def __call__(self, X: Any) -> Any:
        return stacked(namespace(X).interp, X.T, self.knots, self.values).T.astype(float_type())


@pytree
class Kernel:
    """`exp(-distance / bandwidth)` to each landmark."""

    landmarks: Any
    bandwidth: Any
    metric: Literal["sqeuclidean", "cityblock"] = dataclasses.field(metadata={"static": True})

    def __call__(self, X: Any) -> Any:
        return decayed(self.distances(X) / -self.bandwidth)

    def distances(self, X: Any) -> Any:
        xp, marks = namespace(X), self.landmarks
        if self.metric == "sqeuclidean":
            squares = (X * X).sum(axis=1, keepdims=True) + (marks * marks).sum(axis=1)[None, :]
            return xp.maximum(squares + matmul(X, -2 * marks.T), 0)
        if xp is np:
            return cdist(X, marks, self.metric).astype(X.dtype)
        return abs(X[:, None, :] - marks[None, :, :]).sum(axis=2)


@pytree
class Projection:
    """A linear map. Sparse features are first cut down to the `columns` that it uses."""

    basis: Any
    columns: Any = None

    @classmethod
    def principal(cls, X: Features, rank: int) -> Self:
        """On about the `rank` leading principal axes of `X`, by subspace iteration."""
        xp, columns = namespace(X), None
        if scipy.sparse.issparse(X):
            columns = np.flatnonzero(X.count_nonzero(axis=0))
            X = X[:, columns].astype(float_type())
        if X.shape[1] <= 2 * rank and columns is None:
            return cls(principal_axes(X)[:, -rank:])
        span = np.random.default_rng(0).standard_normal((X.shape[0], rank)).astype(float_type())
        for _ in range(3):
            basis = _orthonormal(matmul(X.T, xp.asarray(span)))
            span = _orthonormal(matmul(X, basis))
        return cls(basis, columns)

    def __call__(self, X: Features) -> Any:
        X = X if self.columns is None else X[:, self.columns].astype(self.basis.dtype)
        return matmul(X, self.basis)


@pytree
class Squares:
    """The features, then their squares."""

    def __call__(self, X: Any) -> Any:
        return namespace(X).hstack([X, X * X])


@pytree
class Directions:
    """Rows of length one."""

    def __call__(self, X: Any) -> Any:
        return ratio(X, namespace(X).sqrt((X * X).sum(axis=1, keepdims=True)))


def nystrom(
    sample: Any, count: int, metric: Literal["sqeuclidean", "cityblock"]
) -> tuple[Kernel, Projection]:
    """Features with a total variance of one, whose inner products are those of a kernel.

    The landmarks are `count` evenly spaced rows of `sample`. The kernel falls to `1 / e` at their
    mean distance.
    """
    xp = namespace(sample)
    landmarks = sample[np.linspace(0, len(sample) - 1, min(len(sample), count)).astype(int)]
    distances = Kernel(landmarks, 1.0, metric).distances(landmarks)
    bandwidth = distances.mean() + (distances.mean() == 0)
    gram = xp.exp(-distances / bandwidth)
    values, vectors = xp.linalg.eigh(gram)
    kept = values > LEAST_EIGENVALUE
    basis = (
        vectors
        * (kept / xp.sqrt(xp.where(kept, values, 1) * xp.maximum(1 - gram.mean(), 1e-6)))[None, :]
    )
    basis = basis[:, kept] if xp is np else basis
    return Kernel(landmarks, bandwidth, metric), Projection(basis)


def trimmed_range(X: Any) -> tuple[Any, Any]:
    """Each column's least and greatest value, without the most extreme rows."""
    ordered = namespace(X).sort(X, axis=0)
    cut = int(np.ceil(TUNED.trimmed * len(X))) if len(X) >= 10 else 0
    return ordered[cut], ordered[-1 - cut]


def principal_axes(X: Any) -> Any:
    """Orthonormal axes that span the centred rows of `X`, along which they are uncorrelated."""
    xp = namespace(X)
    if len(X) < X.shape[1]:
        span = xp.linalg.qr(X.T)[0]
        return matmul(span, principal_axes(matmul(X, span)))
    return xp.linalg.eigh(matmul(X.T, X))[1]


def _orthonormal(columns: Any) -> Any:
    """The same span, from a Gram matrix: far faster than a QR factorisation of a tall matrix."""
    xp = namespace(columns)
    values, vectors = xp.linalg.eigh(matmul(columns.T, columns))
    kept = values > 1e-6 * values[-1]
    return matmul(columns, vectors * (kept / xp.sqrt(xp.where(kept, values, 1)))[None, :])
