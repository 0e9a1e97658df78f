"""A scikit-learn classifier that learns from candidate label sets."""

from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from jinforeg.candidates.maxent import check_l2, final_beta
from jinforeg.checks import check_choice
from jinforeg.estimators.candidate_scores import covering_rate
from jinforeg.estimators.labels import encode_labels
from jinforeg.evidence import UNLABELLED, has_evidence
from jinforeg.features.checking import check_features, training_features
from jinforeg.mixture.stacking import fit_stack
from jinforeg.objectives.free_energy import posterior
from jinforeg.types import Method


class PartialLabelClassifier(ClassifierMixin, BaseEstimator):
    """Learn from rows whose true class is one of several candidates (Jin and Ghahramani, 2002).

    Minimises `-sum_i log sum_y prior_iy p(y|x_i)` (eq. 7) plus an L2 penalty. `y` may hold labels,
    sets of labels, `{label: weight}` mappings, or an `(n, K)` matrix of sets, priors or votes.
    Rows without evidence do not affect the fit.

    Parameters
    ----------
    method : "em" or "naive"
        "em" works out which candidate is true. "naive" trains on all candidates alike.
    model : "auto" or "linear"
        "linear" is the paper's maximum-entropy model, on z-scores. "auto" mixes linear and kernel
        models by held-out candidate likelihood, and favours candidates that occur in few sets. It
        stays linear where mixing gains nothing, and above 1024 features.
    l2 : float, optional
        The weight of `|weights|^2 / 2`. By default it is chosen on held-out rows.
    classes : sequence, optional
        All the classes, if some have no row. It names the columns of a matrix `y`.
    unlabelled : default -1
        The marker for no label, besides `None`, NaN and `""`.

    Attributes
    ----------
    classes_ : (K,) array
    label_distributions_ : (n, K) array
        The E-step's `q` for the training rows: their disambiguated labels. "naive" keeps the
        evidence. Rows without evidence get their predicted probabilities.
    weights_ : dict
        The share of each model in the mixture.
    l2_ : dict
        The L2 weight of each maximum-entropy model in it.

    Examples
    --------
    >>> X = [[0.0], [1.0], [4.0], [5.0], [8.0], [9.0]]
    >>> y = ["a", {"a", "b"}, {"b", "c"}, {"a", "b"}, {"b", "c"}, "c"]
    >>> PartialLabelClassifier(model="linear", l2=0.1).fit(X, y).predict([[4.5]]).tolist()
    ['b']
    """

    def __init__(
        self,
        method: Method = "em",
        model: Literal["auto", "linear"] = "auto",
        *,
        l2: float | None = None,
        classes: Any = None,
        unlabelled: Any = UNLABELLED,
    ) -> None:
        self.method = method
        self.model = model
        self.l2 = l2
        self.classes = classes
        self.unlabelled = unlabelled

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to features `X` and the evidence in `y`."""
        beta = final_beta(self.method)
        check_choice("model", self.model, Literal["auto", "linear"])
        if self.l2 is not None:
            check_l2(self.l2)
        given, X = X, training_features(X)
        validate_data(self, given, skip_check_array=True)
        classes, evidence = encode_labels(
            y, X.shape[0], classes=self.classes, unlabelled=self.unlabelled
        )
        labelled = has_evidence(evidence)
        self.mixture_ = fit_stack(
            X if labelled.all() else X[labelled],
            evidence if labelled.all() else evidence[labelled],
            beta=beta,
            linear_only=self.model == "linear",
            l2=None if self.l2 is None else float(self.l2),
        )
        self.classes_ = classes
        self.weights_ = {member.name: member.weight for member in self.mixture_.members}
        self.l2_ = {member.name: member.l2 for member in self.mixture_.members if member.l2}
        self.label_distributions_ = probs = self.mixture_.proba(X)
        probs[labelled] = posterior(probs[labelled] ** beta, evidence[labelled])
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Class probabilities. Far outside the training data they fall to the class shares."""
        check_is_fitted(self)
        checked = check_features(X)
        validate_data(self, X, reset=False, skip_check_array=True)
        return self.mixture_.proba(checked)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The `covering_rate`: on single labels, the accuracy over the labelled rows."""
        return covering_rate(self, X, y, sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
