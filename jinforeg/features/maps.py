"""Views of the features that no shift or rescaling of a column changes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist

from jinforeg.devices import padded_size
from jinforeg.features.rows import Features, blocks, squared_norms
from jinforeg.numerics import dense

FeatureMap = Callable[[Features], Features]

# Above this many columns a covariance matrix costs more than the fit that it would speed up.
WIDE_COLUMNS = 1024
# Kernel and wide features share this variance, which puts their best L2 weight near the others'.
TOTAL_VARIANCE = 100.0
RANK_KNOTS = 256
# Twice as many landmarks gained nothing on the design sets.
LANDMARKS = 512
# The kernel falls to exp(-0.7) at the mean distance. Anything from 0.5 to 1 did as well.
KERNEL_DECAY = 0.7
# A column that varies less than this, relative to its size, differs only by rounding.
ROUNDING = 1e-13


@dataclass(frozen=True)
class Standardised:
    """z-scores. Wide data is scaled by range instead, so that rare features are not inflated."""

    centre: np.ndarray  # the mean, or zero in a mostly empty column, which so stays sparse
    scale: np.ndarray

    @classmethod
    def fit(cls, X: Features) -> Self:
        """Measure the columns of `X`."""
        n_rows, n_columns = X.shape
        mean = X.mean(axis=0, dtype=float)
        spread = dense(X.max(axis=0)).astype(float) - dense(X.min(axis=0))
        varies = spread > ROUNDING * abs(mean)
        is_sparse = scipy.sparse.issparse(X)
        centre = mean
        if is_sparse or n_columns > WIDE_COLUMNS:
            centre = np.where(2 * (X != 0).sum(axis=0) > n_rows, mean, 0)
        shift = cls(centre, np.ones(n_columns))
        slices = [slice(None)] if is_sparse else blocks(n_rows, n_columns)
        variance = sum(squared_norms(shift(X[rows]).T) for rows in slices) / n_rows
        variance -= (mean - centre) ** 2
        if n_columns > WIDE_COLUMNS:
            total = np.sum(variance[varies] / spread[varies] ** 2)
            variance = spread**2 * total / TOTAL_VARIANCE
        return cls(centre, varies / np.sqrt(np.where(varies, variance, 1)))

    def __call__(self, X: Features) -> Features:
        if not scipy.sparse.issparse(X):
            return (X - self.centre) * self.scale
        ones = scipy.sparse.csr_array(np.ones((X.shape[0], 1)))
        shifted = X - ones @ scipy.sparse.csr_array(self.centre[None, :])
        return shifted @ scipy.sparse.diags_array(self.scale)


@dataclass(frozen=True)
class Ranks:
    """Each column's interpolated rank, which tames outliers and skew."""

    knots: list[tuple[np.ndarray, np.ndarray]]

    @classmethod
    def fit(cls, X: np.ndarray, varies: np.ndarray) -> Self:
        """Rank the columns of `X` marked in `varies`; the others map to zero."""
        knots = []
        for column in np.sort(X * varies, axis=0).T:
            values = np.unique(column[np.linspace(0, len(X) - 1, RANK_KNOTS).astype(int)])
            below, through = (np.searchsorted(column, values, side) for side in ("left", "right"))
            # Uniform on this interval has mean zero and variance one.
            knots.append((values, np.sqrt(3) * ((below + through) / len(X) - 1)))
        return cls(knots)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        pairs = zip(X.T, self.knots, strict=True)
        return np.column_stack([np.interp(column, *knots) for column, knots in pairs])


@dataclass(frozen=True)
class Kernel:
    """Nystrom features of `exp(-distance / bandwidth)` between rows of another view."""

    view: FeatureMap
    metric: str
    landmarks: np.ndarray
    bandwidth: float
    projection: Any  # None gives the kernel values themselves

    @classmethod
    def fit(cls, X: np.ndarray, view: FeatureMap, metric: str) -> Self:
        """Take the first rows of `X` as landmarks."""
        landmarks = view(X[:LANDMARKS])
        distances = _distances(landmarks, landmarks, metric)
        bandwidth = (distances.mean() or 1.0) / KERNEL_DECAY
        gram = np.exp(-distances / bandwidth)
        # The jitter keeps repeated landmarks from making the matrix singular.
        factor = np.linalg.cholesky(gram + 1e-6 * np.eye(len(gram)))
        variance = max(1 - gram.mean(), 1e-6)
        projection = np.linalg.inv(factor).T * np.sqrt(TOTAL_VARIANCE / variance)
        spare = padded_size(len(gram)) - len(gram)
        return cls(view, metric, landmarks, bandwidth, np.pad(projection, ((0, 0), (0, spare))))

    def __call__(self, X: np.ndarray) -> np.ndarray:
        distances = _distances(self.view(X), self.landmarks, self.metric)
        values = np.exp(distances / -self.bandwidth)
        return values if self.projection is None else values @ self.projection


def _distances(A: np.ndarray, B: np.ndarray, metric: str) -> np.ndarray:
    if metric == "sqeuclidean":
        return np.maximum(squared_norms(A)[:, None] - 2 * A @ B.T + squared_norms(B), 0)
    return cdist(A, B, metric)
