"""The labelled rows, dealt into folds. It runs in NumPy or in JAX, as its input does."""

from typing import Any, NamedTuple

import numpy as np

from jinforeg.numerics import namespace, normalised, ratio, segment_sums

N_FOLDS = 5
# No more folds are fitted than hide this many rows between them.
MOST_HIDDEN = 1800


class Labels(NamedTuple):
    """The rows that have evidence, in an order that ignores the input's."""

    point: Any  # (m,): where each one's features are
    evidence: Any  # (m, K)
    weight: Any  # (m,)
    fold: Any  # (m,): -1 for a row that is never hidden

    @classmethod
    def dealt(cls, point: Any, evidence: Any, weight: Any) -> "Labels":
        """These rows, each in a fold of its own turn, even where several share a point."""
        fold = label_folds(namespace(point).arange(len(point)), evidence, N_FOLDS)
        return cls(point, evidence, weight, fold)

    @property
    def counts(self) -> Any:
        """The weight of evidence for each class."""
        return (self.weight[:, None] * self.evidence).sum(axis=0)

    def importance(self, class_prior: Any) -> Any:
        """How many rows each stands for. Labels are often drawn equally per class; rows are not."""
        if class_prior is None:
            return self.weight
        per_class = ratio(class_prior, normalised(self.counts))
        return self.weight * (self.evidence * per_class[None, :]).sum(axis=1)

    def thinned(self, most: int) -> "Labels":
        """At most this many rows, evenly spaced."""
        if len(self.point) <= most:
            return self
        rows = np.linspace(0, len(self.point) - 1, most).astype(np.int32)
        return Labels._make(field[rows] for field in self)

    def hidden(self, every_fold: bool = False) -> Any:
        """Which rows each fold hides `(folds, m)`. Many rows need only the first folds."""
        xp, enough = namespace(self.fold), max(MOST_HIDDEN * N_FOLDS // len(self.fold), 1)
        n_folds = N_FOLDS if every_fold else min(enough, N_FOLDS)
        n_folds = min(n_folds, self.fold.max() + 1) if xp is np else n_folds
        return self.fold[None, :] == xp.arange(n_folds)[:, None]


def label_folds(points: Any, evidence: Any, n_folds: int) -> Any:
    """A fold for each labelled row, or -1 where a class has no evidence at any other point.

    `points` is sorted. Each class is dealt out in turn, and the rows of a point stay together.
    """
    xp, (n_rows, n_classes) = namespace(evidence), evidence.shape
    first = xp.searchsorted(points, points)
    support = segment_sums(evidence, first, n_rows) > 0  # at the first row of each point
    size = support.sum(axis=1)
    spare = (size > 0) & ~(support & (support.sum(axis=0, keepdims=True) == 1)).any(axis=1)
    kind = xp.where(size == 1, support.argmax(axis=1), n_classes)
    # Ordering the classes by their first point ignores how they are numbered.
    leader = (spare[:, None] & (kind[:, None] == xp.arange(n_classes + 1)[None, :])).argmax(axis=0)
    turn = xp.argsort(xp.argsort(xp.where(spare, leader[kind], n_rows), stable=True))
    return xp.where(spare, turn % n_folds, -1)[first]
