"""Put features in mixed units on one scale, and leave alone those whose scales mean something."""

from typing import Any, Self

import numpy as np
import scipy.sparse

from jinforeg.features.maps import ROUNDING, Ranks, Scaled, Standardised, trimmed_range
from jinforeg.features.rows import Features
from jinforeg.numerics import dense, namespace, ratio
from jinforeg.settings import TUNED
from jinforeg.types import pytree

# Enough leading features to recognise principal components.
MAX_COMPARED = 32


@pytree
class Scores:
    """For numbers in mixed units: the mean of a z-score and a standardised rank, each clipped.

    Indicators of categories follow the numbers, and stay 0 or 1.
    """

    z_scores: Standardised
    ranks: Ranks
    rank_scale: Any

    @classmethod
    def fit(cls, numbers: np.ndarray) -> Self:
        z_scores = Standardised.fit(numbers)
        ranks = Ranks.fit(z := z_scores(numbers))
        return cls(z_scores, ranks, ratio(z_scores.scale > 0, ranks(z).std(axis=0)))

    def __call__(self, X: Any) -> Any:
        xp, width, limit = namespace(X), len(self.rank_scale), TUNED.largest_score
        z = self.z_scores(X[:, :width])
        parts = (
            xp.clip(part, -limit, limit) for part in (z, self.ranks(z) * self.rank_scale[None])
        )
        return xp.hstack([sum(parts) / 2, X[:, width:].astype(z.dtype)])


def fit_scaling(sample: Features, n_numeric: int) -> Scores | Scaled | None:
    """What puts these rows on one scale, or `None` if they are. Shifts and a common factor change
    nothing. Columns after the first `n_numeric` are indicators.
    """
    if n_numeric < sample.shape[1]:
        return Scores.fit(sample[:, :n_numeric]) if n_numeric else None
    spread = _spreads(sample)
    widest = np.argsort(-spread, kind="stable")[: np.count_nonzero(spread)]
    if len(widest) < 2 or _correlations(sample, widest).max() < TUNED.principal_correlation**3:
        return None
    falls = spread[widest[:-1]] / spread[widest[1:]]
    few = np.arange(1, len(widest)) < TUNED.shared_count
    gaps = np.flatnonzero(falls > TUNED.giant_factor ** np.where(few, 1, 2))
    giants, rest = np.split(widest, [gaps[-1] + 1 if gaps.size else 0])
    if not (_share_a_unit(spread[rest]) or _look_principal(sample, np.sort(rest))):
        if not scipy.sparse.issparse(sample):
            return Scores.fit(sample)
        giants = widest
    elif (
        len(giants) > len(rest)
        and not _share_a_unit(spread[giants])
        and not scipy.sparse.issparse(sample)
    ):
        return Scores.fit(sample)
    scale = np.ones(len(spread))
    scale[giants] = np.median(spread[rest]) / spread[giants]
    return Scaled(scale) if giants.size else None


def divisors(scaling: Scores | Scaled | None, categorical: np.ndarray) -> np.ndarray:
    """What each input column was divided by, before any clipping or ranking."""
    result = np.ones(len(categorical))
    if scaling is not None:
        scale = (scaling.z_scores if isinstance(scaling, Scores) else scaling).scale
        result[~categorical] = ratio(1, scale)
    return result


def _spreads(sample: Features) -> np.ndarray:
    # Any other column is zero once trimmed; that keeps wide sparse data sparse.
    used = np.flatnonzero((sample != 0).sum(axis=0) >= max(TUNED.trimmed * sample.shape[0], 1))
    low, high = trimmed_range(dense(sample[:, used]))
    spread = np.zeros(sample.shape[1])
    spread[used] = (high - low) * (high - low > ROUNDING * abs(high))
    return spread


def _share_a_unit(descending: np.ndarray) -> bool:
    peer = min(TUNED.shared_count - 1, len(descending) // 2)
    return bool(descending[0] <= TUNED.shared_factor * descending[peer])


def _look_principal(X: Features, columns: np.ndarray) -> bool:
    """Nearly uncorrelated, and with deviations that fall, up to the noise of a sample."""
    deviation = dense(X[:, columns[:MAX_COMPARED]]).std(axis=0)
    falling = (deviation <= TUNED.order_noise * np.minimum.accumulate(deviation)).all()
    limit = TUNED.principal_correlation + X.shape[0] ** -0.5
    return bool(falling and _correlations(X, columns).mean() < limit)


def _correlations(X: Features, columns: np.ndarray) -> np.ndarray:
    matrix = np.corrcoef(dense(X[:, columns[:MAX_COMPARED]]), rowvar=False)
    return np.abs(matrix[np.triu_indices(len(matrix), 1)])
