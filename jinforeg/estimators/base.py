"""What the two classifiers share: reading their input, weighing evidence, and the diagnostics."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from jinforeg.candidates.votes import Votes
from jinforeg.estimators.candidate_scores import covering_rate
from jinforeg.estimators.labels import MAX_ENTRIES, encode_counted, is_unlabelled
from jinforeg.estimators.votes import on_rows
from jinforeg.evidence import has_evidence
from jinforeg.features.checking import check_weights
from jinforeg.features.encoding import Encoder
from jinforeg.mixture.diagnostics import SuspectLabels, rank_suspects
from jinforeg.mixture.sources import Given, fit_evidence
from jinforeg.types import MatrixLike

LAZY = ("label_distributions_", "novelty_")


class EvidenceClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that takes any evidence, and is judged by hiding some of it."""

    classes: Any
    unlabelled: Any
    _fitted: Any
    _max_entries = MAX_ENTRIES

    @property
    def label_distributions_(self) -> np.ndarray:
        """Calibrated probabilities for the training rows. The first use may rerun the folds."""
        check_is_fitted(self)
        return self._fitted.label_distributions()

    def score(self, X: MatrixLike, y: MatrixLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy over the labelled rows; for candidate sets, the `covering_rate`.

        Args:
            X: Rows `(m, d)`, with the columns of the fit.
            y: Their labels, sets or priors. Unlabelled rows are skipped.
            sample_weight: How much each row counts `(m,)`.

        Returns:
            The score, from 0 to 1.
        """
        return covering_rate(self, X, y, sample_weight)

    def suspect_labels(self) -> SuspectLabels:
        """Rank the labelled rows by how little the other labels support their evidence.

        Returns:
            The rows, most suspect first, each with the class that the others suggest.
        """
        check_is_fitted(self)
        suspects = rank_suspects(self._fitted.cross_examined, self._fitted.calibration)
        return suspects._replace(suggested=self.classes_[suspects.suggested])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def __dir__(self) -> list[str]:
        # A notebook reads every listed attribute to show a model, and these take more fits.
        return [name for name in object.__dir__(self) if name not in LAZY and hasattr(self, name)]

    def _fit_encoder(self, X: Any) -> tuple[Encoder, Any]:
        encoder, encoded = Encoder.fit(X)
        validate_data(self, X, skip_check_array=True)
        return encoder, encoded

    def _encoded(self, X: Any) -> Any:
        check_is_fitted(self)
        if (
            len((X if hasattr(X, "shape") else np.asarray(X)).shape) == 2
        ):  # Other shapes get the encoder's error.
            validate_data(self, X, reset=False, skip_check_array=True)
        return self._encoder(X)

    def _read(self, y: Any, X: Any, n_rows: int, sample_weight: Any) -> tuple[np.ndarray, Given]:
        """The classes, and the evidence with its weights."""
        weight = (
            np.ones(n_rows)
            if sample_weight is None
            else check_weights(sample_weight, n_rows, "sample_weight")
        )
        if isinstance(y, Votes):
            if self.classes is not None and set(self.classes) != set(y.classes.tolist()):
                raise ValueError("The votes have other classes. Pass classes to read_votes too.")
            return y.classes, Given(None, weight, on_rows(y, X, n_rows))
        _refuse_renumbered_markers(self.unlabelled, y)
        classes, evidence, counts = encode_counted(
            y, n_rows, self.classes, self.unlabelled, self._max_entries
        )
        weight = weight * counts / counts[has_evidence(evidence)].mean()
        if np.count_nonzero((weight > 0) @ evidence) < 2:
            raise ValueError(
                "sample_weight is zero for all labels but those of one class, or for all."
            )
        return classes, Given(evidence, weight)

    def _learn(self, classes: np.ndarray, given: Given, fit: Callable) -> None:
        self._fitted, self.annotators_, self.prior_weight_ = fit_evidence(given, fit)
        self.classes_ = classes


def _refuse_renumbered_markers(unlabelled: Any, y: Any) -> None:
    """`cross_val_predict` renumbers `y` from 0 for `predict_proba`, so the marker becomes a class.

    Nothing that reaches `fit` shows this, so it is read from the calling frames. A worker process
    has no caller to ask, and there a class 0 that holds most rows is the sign.
    """
    frames = {
        frame.f_code.co_name: frame for frame, _ in traceback.walk_stack(inspect.currentframe())
    }
    fold = frames.get("_fit_and_predict")
    if unlabelled is None or fold is None or fold.f_locals.get("method") in ("predict", None):
        return
    if "cross_val_predict" in frames:
        names = getattr(frames["cross_val_predict"].f_locals.get("le"), "classes_", np.empty(0))
        renumbered = any(is_unlabelled(name, unlabelled) for name in names.tolist())
    else:
        renumbered = np.ndim(y) == 1 and np.mean(np.asarray(y) == 0) > 0.5
    if renumbered:
        raise ValueError(
            "cross_val_predict renumbers y for predict_proba, which turns the marker for no label "
            "into a class. Loop over LabelledKFold instead or, if every row has a label, pass "
            "unlabelled=None."
        )
