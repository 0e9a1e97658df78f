"""A scikit-learn classifier that learns from candidate label sets."""

import functools
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from jinforeg.candidates.maxent import check_l2, final_beta
from jinforeg.candidates.votes import Votes
from jinforeg.checks import check_choice
from jinforeg.estimators.base import EvidenceClassifier
from jinforeg.evidence import UNLABELLED
from jinforeg.mixture.induction import Induction
from jinforeg.mixture.members import member_weights
from jinforeg.types import MatrixLike, Method


class PartialLabelClassifier(EvidenceClassifier):
    """Learn from rows whose true class is one of several candidates (Jin and Ghahramani, 2002).

    Minimises `-sum_i log sum_y prior_iy p(y|x_i)` (eq. 7) plus an L2 penalty. Rows without
    evidence do not affect the fit.

    Args:
        method: `"em"` works out which candidate is true. `"naive"` trains on all alike.
        model: `"linear"` is the paper's maximum-entropy model, on z-scores. `"auto"` mixes linear
            and kernel models by held-out candidate likelihood, and learns which classes are often
            distractors. It stays linear where mixing gains nothing, and above 1024 features.
        l2: The weight of `|weights|^2 / 2`. By default it is chosen on held-out rows.
        classes: All the classes, if some have no row. It names the columns of a matrix `y`.
        unlabelled: The marker for no label, or a list of them, besides `None`, NaN and `""`.

    Attributes:
        classes_: The sorted classes `(K,)`.
        label_distributions_: The calibrated posterior of each training row `(n, K)`: its
            disambiguated label. `"naive"` keeps the evidence. Rows without any get predictions.
        weights_: The share of each model in the mixture, by name.
        l2_: The L2 weight of each maximum-entropy model in it, by name.
        annotators_: The `Annotators`, if `y` came from `read_votes`; else `None`.
        prior_weight_: 0 if a few labels refuted the priors on most other rows; else 1.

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

    def fit(
        self, X: MatrixLike, y: MatrixLike | Votes, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the model.

        Args:
            X: Rows `(n, d)`: numbers, dense or sparse, or a frame with categories and gaps.
            y: For each row a label, a set of labels or a `{label: weight}` mapping; a matrix
                `(n, K)` of sets, priors or counts; or the result of `read_votes`.
            sample_weight: How much each row's evidence counts `(n,)`, where 1 is one row.

        Returns:
            The fitted classifier.
        """
        beta = final_beta(self.method)
        check_choice("model", self.model, Literal["auto", "linear"])
        if self.l2 is not None:
            check_l2(self.l2)
        encoder, encoded = self._fit_encoder(X)
        classes, given = self._read(y, X, encoded.shape[0], sample_weight)
        options: dict[str, Any] = {
            "beta": beta,
            "linear_only": self.model == "linear",
            "l2": self.l2 and float(self.l2),
        }
        self._learn(classes, given, functools.partial(Induction, encoded.copy(), **options))
        self._encoder, members = encoder, self._fitted.result.stack.fitted
        self.weights_ = member_weights(members)
        self.l2_ = {
            name: float(members[name].regularisation) for name in self.weights_ if "maxent" in name
        }
        return self

    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """Class probabilities. Far outside the training data they fall to the class shares.

        Args:
            X: Rows `(m, d)`, with the columns of the fit.

        Returns:
            Probabilities `(m, K)`, in the order of `classes_`.
        """
        encoded = self._encoded(X)
        return self._fitted.proba(encoded)

    def predict(self, X: MatrixLike) -> np.ndarray:
        """The likeliest class of each row.

        Args:
            X: Rows `(m, d)`, with the columns of the fit.

        Returns:
            Classes `(m,)`.
        """
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
