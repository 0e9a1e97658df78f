"""Put features in mixed units on one scale, and leave alone those whose scales mean something."""

import numpy as np
import scipy.sparse

from jinforeg.features.rows import Features
from jinforeg.numerics import dense

SAMPLE_ROWS = 1024
# A spread leaves out this part of the rows at each end. Unlike a standard deviation it does not
# shrink for a rarely set feature, so pixels and indicators keep their common scale.
TRIMMED = 0.01
# This many features within this factor of the widest are taken to share a unit.
SHARED_COUNT, SHARED_FACTOR = 5, 4.0
# Fewer features than that, which tower over all others by this factor, are in another unit.
GIANT_FACTOR = 30.0
# Principal components are uncorrelated: exactly on the rows that they were fitted to, and roughly
# on a part of them. Their spreads then also fall, up to this much noise.
EXACT_CORRELATION, ROUGH_CORRELATION, ORDER_NOISE = 1e-3, 0.1, 1.3
# Enough leading features to recognise principal components.
MAX_COMPARED = 32


def feature_scales(X: Features) -> np.ndarray:
    """What to divide each feature by. Shifts, a common factor and row order change nothing."""
    spread = _spreads(X)
    scales = np.ones(X.shape[1])
    widest = np.argsort(-spread, kind="stable")[: np.count_nonzero(spread)]
    if _share_a_unit(spread[widest]) or _correlations(X, widest).max() < EXACT_CORRELATION:
        return scales

    leading = spread[widest[:SHARED_COUNT]]
    gaps = np.flatnonzero(leading[:-1] > GIANT_FACTOR * leading[1:])
    giants, rest = np.split(widest, [gaps[-1] + 1 if gaps.size else 0])
    if _share_a_unit(spread[rest]) or _look_principal(X, np.sort(rest)):
        scales[giants] = spread[giants] / np.median(spread[rest])
        return scales
    full_range = dense(X.max(axis=0)) - dense(X.min(axis=0))
    spread = np.where(spread > 0, spread, np.where(_varies(full_range, X), full_range, 0))
    return np.where(spread > 0, spread / np.median(spread[widest]), 1)


def rescaled(X: Features, scales: np.ndarray) -> Features:
    """`X` with each feature divided by its scale."""
    if (scales == 1).all():
        return X
    return X @ scipy.sparse.diags_array(1 / scales) if scipy.sparse.issparse(X) else X / scales


def _spreads(X: Features) -> np.ndarray:
    """Each feature's trimmed range, on rows spaced evenly along a fixed projection."""
    projection = X @ np.random.default_rng(0).uniform(1, 2, X.shape[1])
    sample = X[np.argsort(projection, kind="stable")[:: max(X.shape[0] // SAMPLE_ROWS, 1)]]
    # Any other column is zero once trimmed; that keeps wide sparse data sparse.
    used = np.flatnonzero((sample != 0).sum(axis=0) >= max(TRIMMED * sample.shape[0], 1))
    ordered = np.sort(dense(sample[:, used]), axis=0)
    cut = int(np.ceil(TRIMMED * len(ordered))) if len(ordered) >= 10 else 0
    spread = np.zeros(X.shape[1])
    spread[used] = ordered[-1 - cut] - ordered[cut]
    return np.where(_varies(spread, sample), spread, 0)


def _varies(spread: np.ndarray, X: Features) -> np.ndarray:
    """Whether a spread is more than the rounding of a constant."""
    return spread > 64 * np.finfo(float).eps * np.abs(dense(X[:1])[0])


def _share_a_unit(descending: np.ndarray) -> bool:
    peer = min(SHARED_COUNT - 1, len(descending) // 2)
    return len(descending) < 2 or bool(descending[0] <= SHARED_FACTOR * descending[peer])


def _look_principal(X: Features, columns: np.ndarray) -> bool:
    deviation = dense(X[:, columns[:MAX_COMPARED]]).std(axis=0)
    falling = (deviation <= ORDER_NOISE * np.minimum.accumulate(deviation)).all()
    noise = X.shape[0] ** -0.5
    return bool(falling and _correlations(X, columns).mean() < ROUGH_CORRELATION + noise)


def _correlations(X: Features, columns: np.ndarray) -> np.ndarray:
    matrix = np.corrcoef(dense(X[:, columns[:MAX_COMPARED]]), rowvar=False)
    return np.abs(matrix[np.triu_indices(len(matrix), 1)])
