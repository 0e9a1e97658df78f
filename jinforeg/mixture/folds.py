"""Deal labelled rows into folds."""

import numpy as np

from jinforeg.features.rows import inverse_permutation

N_FOLDS = 5


def deal(strata: np.ndarray, n_folds: int) -> np.ndarray:
    """A fold for each item, dealing out one stratum after another."""
    return inverse_permutation(np.argsort(strata, kind="stable")) % n_folds


def label_folds(points: np.ndarray, evidence: np.ndarray, n_folds: int) -> np.ndarray:
    """A fold for each labelled row, or -1 where a class has no evidence at any other point.

    `points` is sorted. Each class is dealt out in turn, and the rows of a point stay together.
    """
    _, first, place = np.unique(points, return_index=True, return_inverse=True)
    support = np.add.reduceat(evidence, first) > 0
    spare = np.flatnonzero(~support[:, support.sum(axis=0) == 1].any(axis=1))
    kind = np.where(support.sum(axis=1) == 1, support.argmax(axis=1), -1)[spare]
    # Ordering the classes by their first point ignores how they are numbered.
    _, leader, group = np.unique(kind, return_index=True, return_inverse=True)
    fold = np.full(len(first), -1)
    fold[spare] = deal(leader[group], n_folds)
    return fold[place]
