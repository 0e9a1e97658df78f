"""Cross-validation for partly labelled data: hide labels, keep rows, score labelled rows only."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import BaseCrossValidator
from sklearn.pipeline import Pipeline

from jinforeg.checks import check_count
from jinforeg.estimators.labels import encode_labels
from jinforeg.evidence import has_evidence
from jinforeg.mixture.folds import label_folds
from jinforeg.types import MatrixLike


class LabelledKFold(BaseCrossValidator):
    """Stratified folds over the labelled rows. Unlabelled rows are in every training set.

    So is a class's only label. `hidden_label_score` puts the test rows back without their labels.

    Args:
        n_splits: The number of folds.
        random_state: Seeds the order in which labels are dealt out.
        classes: As for the classifier, where `y` needs them to be read.
        unlabelled: The marker for no label, besides `None`, NaN and `""`.

    >>> y = ["a", "a", None, "b", "b"]
    >>> [2 in train for train, test in LabelledKFold(2).split([[0]] * 5, y)]
    [True, True]
    """

    def __init__(
        self, n_splits: int = 5, *, random_state: int = 0, classes: Any = None, unlabelled: Any = -1
    ) -> None:
        self.classes = classes
        self.n_splits = n_splits
        self.random_state = random_state
        self.unlabelled = unlabelled

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def split(
        self, X: MatrixLike, y: MatrixLike | None = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Training and test rows for each fold.

        Args:
            X: Features `(n, d)`, dense or SciPy sparse.
            y: Any labels that the classifiers take, for each row.
            groups: Ignored.

        Returns:
            The indices of both, fold by fold.
        """
        check_count("n_splits", self.n_splits, least=2)
        n_rows = np.shape(X)[0]
        evidence = encode_labels(y, n_rows, classes=self.classes, unlabelled=self.unlabelled)[1]
        rows = np.flatnonzero(has_evidence(evidence))
        rows = np.random.default_rng(self.random_state).permutation(rows)
        fold = np.full(n_rows, -1)
        fold[rows] = label_folds(np.arange(len(rows)), evidence[rows], self.n_splits)
        if fold.max() < self.n_splits - 1:
            raise ValueError(
                f"Only {np.count_nonzero(fold >= 0)} labels can be hidden, too few for "
                f"n_splits={self.n_splits}. A class's only label is never hidden."
            )
        for index in range(self.n_splits):
            yield np.flatnonzero(fold != index), np.flatnonzero(fold == index)


def hidden_label_score(estimator: BaseEstimator, X: MatrixLike, y: MatrixLike) -> float:
    """The accuracy on the labelled rows of `X`, once they join the fit with their labels hidden.

    A `scoring=` function for an `InfoRegClassifier`, or a pipeline that ends in one. scikit-learn
    drops test rows from a fit; this refits with them, so that each fold sees the whole cover.

    Args:
        estimator: A fitted classifier, or a pipeline or search that ends in one.
        X: The held-out rows `(n, d)`.
        y: Any labels that the classifiers take, for each row.

    Returns:
        The accuracy, from 0 to 1.

    >>> from sklearn.model_selection import cross_val_score
    >>> from jinforeg.estimators.inforeg import InfoRegClassifier
    >>> X = [[0.0], [0.4], [1.0], [1.3], [5.0], [5.2], [5.9], [6.5]]
    >>> y = [0, -1, -1, 0, 1, -1, -1, 1]
    >>> folds = {"cv": LabelledKFold(2), "scoring": hidden_label_score}
    >>> cross_val_score(InfoRegClassifier(), X, y, **folds).tolist()
    [1.0, 1.0]
    """
    while isinstance(estimator, Pipeline):
        # Step by step: a slice of the pipeline that ends in a stateless step calls itself unfitted.
        for _, step in estimator.steps[:-1]:
            X = X if step in (None, "passthrough") else step.transform(X)
        estimator = estimator[-1]
    return estimator.with_rows(X).score(X, y)
