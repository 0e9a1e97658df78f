"""The scikit-learn classifier for partly labelled data."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from jinforeg.checks import UnreachedWarning, check_choice, check_count, check_length
from jinforeg.covers.cover import Cover
from jinforeg.covers.knn import knn_cover
from jinforeg.estimators.candidate_scores import covering_rate
from jinforeg.estimators.inforeg_queries import Placement, QueryIndex
from jinforeg.estimators.labels import encode_labels
from jinforeg.features.checking import check_features
from jinforeg.features.rows import Features
from jinforeg.features.scaling import feature_scales, rescaled
from jinforeg.few_labels.sharpening import check_prior
from jinforeg.mixture import diagnostics
from jinforeg.mixture.diagnostics import AccuracyEstimate, SuspectLabels
from jinforeg.mixture.querying import choose_points
from jinforeg.mixture.transduction import Transduction
from jinforeg.types import Metric

# A region holds at most this part of the distinct rows, so that it stays local.
MAX_REGION_SHARE = 0.25
# Rows times classes; a fit this large takes about 6 GB.
MAX_ENTRIES = 100_000_000


class InfoRegClassifier(ClassifierMixin, BaseEstimator):
    """Classify partly labelled rows by information regularization (Szummer and Jaakkola, eq. 7).

    Evidence is spread over a neighbour cover, the class shares are read from the result, and
    boundaries are sharpened where regions are sparse; see `classify`. `y` may mix labels,
    candidate sets, priors, votes and unlabelled rows.

    Args:
        class_prior: The share of each class in the data, as a sequence in the order of
            `classes_` or a `{class: share}` mapping. By default it is estimated.
        k: Neighbours in a region; lowered to a quarter of the distinct rows if that is fewer.
        metric: `"euclidean"` or `"cosine"`.
        scale: `"auto"` evens out features in mixed units; `None` takes them as they are.
        classes: All classes, if some have no label, or the names of an evidence matrix's columns.
        unlabelled: The marker for no label, besides `None`, NaN and `""`.

    Attributes:
        classes_: The sorted classes.
        transduction_: The class of each training row.
        label_distributions_: Calibrated probabilities for each training row.
        reached_: Whether each row is connected to some evidence; others get `class_prior_`.
        class_prior_: The given or estimated class shares.
        feature_scales_: What each feature was divided by.
        n_iter_: Steps of the linear solve.

    >>> X = [[0.0], [0.4], [1.0], [1.3], [5.0], [5.2], [5.9], [6.5]]
    >>> y = ["low", None, None, None, None, None, None, "high"]
    >>> InfoRegClassifier().fit(X, y).predict([[0.7], [5.5]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        class_prior: Any = None,
        *,
        k: int = 10,
        metric: Metric = "euclidean",
        scale: Literal["auto"] | None = "auto",
        classes: Any = None,
        unlabelled: Any = -1,
    ) -> None:
        self.class_prior = class_prior
        self.k = k
        self.metric = metric
        self.scale = scale
        self.classes = classes
        self.unlabelled = unlabelled

    def fit(self, X: Any, y: Any, cover: Cover | None = None) -> Self:
        """Classify the rows of `X`, or of a built `cover`, for which `X` may be `None`."""
        self._check_settings(cover)
        X = None if X is None and cover is not None else self._features(X, reset=True)
        n_rows = X.shape[0] if cover is None else cover.n_rows
        check_length("X", (n_rows,) if X is None else X.shape[:1], n_rows)
        classes, evidence = encode_labels(
            y, n_rows, classes=self.classes, unlabelled=self.unlabelled
        )
        if evidence.size > MAX_ENTRIES:
            raise ValueError(
                f"{n_rows:,} rows by {len(classes):,} classes is past the limit of "
                f"{MAX_ENTRIES:,} entries. Fit on fewer rows, and predict the rest."
            )
        prior = self._given_prior(classes)

        self.feature_scales_ = np.ones(0 if X is None else X.shape[1])
        if cover is None:
            if self.scale == "auto" and self.metric == "euclidean":
                self.feature_scales_ = feature_scales(X)
            cover = self._local_cover(rescaled(X, self.feature_scales_))
        self._fitted = fitted = Transduction(cover, evidence, prior)
        self._index = None
        if X is not None:
            k = self._local_k(fitted.point.max() + 1)
            self._index = QueryIndex(X, self.feature_scales_, fitted.point, k, self.metric)

        self.classes_ = classes
        self.class_prior_ = fitted.class_prior
        self.transduction_ = classes[fitted.winners(fitted.probs)[fitted.point]]
        self.reached_ = fitted.result.reached[fitted.point]
        self.n_iter_ = int(fitted.result.n_iter)
        if not self.reached_.all():
            warnings.warn(
                f"{np.count_nonzero(~self.reached_)} of {n_rows} rows are connected to no label, "
                "and get the class prior. See reached_, and rows_to_label().",
                UnreachedWarning,
                stacklevel=2,
            )
        return self

    def fit_predict(self, X: Any, y: Any, cover: Cover | None = None) -> np.ndarray:
        """Fit, and return the class of each row."""
        return self.fit(X, y, cover).transduction_

    @property
    def label_distributions_(self) -> np.ndarray:
        """Calibrated probabilities. The first use reruns the fit five times with labels hidden."""
        check_is_fitted(self)
        return self._fitted.calibrated[self._fitted.point]

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each new row."""
        place = self._place(X)
        return self.classes_[self._fitted.winners(self._mixed(place))]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities for new rows; far from the data they fall to the prior."""
        place, fitted = self._place(X), self._fitted
        mixed = self._mixed(place)
        known = (place.trust * (place.weights @ fitted.result.reached))[:, None]
        probs = known * fitted.calibration(mixed) + (1 - known) * mixed
        probs[place.same] = place.weights[place.same] @ fitted.calibrated
        return probs

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy over the labelled rows; for candidate sets, the `covering_rate`."""
        return covering_rate(self, X, y, sample_weight)

    def with_rows(self, X: Any) -> Self:
        """A new fit, on the training rows followed by the rows of `X` without labels."""
        known, new = self._query_index().X, self._features(X, reset=False)
        sparse = scipy.sparse.issparse(known) or scipy.sparse.issparse(new)
        both = (scipy.sparse.vstack if sparse else np.vstack)([known, new])
        evidence = np.zeros((both.shape[0], len(self.classes_)))
        evidence[self._fitted.labelled_rows] = self._fitted.evidence
        refit = clone(self).set_params(classes=self.classes_).fit(both, evidence)
        if hasattr(self, "feature_names_in_"):
            refit.feature_names_in_ = self.feature_names_in_
        return refit.set_params(classes=self.classes)

    def estimate_accuracy(self) -> AccuracyEstimate:
        """The accuracy to expect on unlabelled rows, from five folds of hidden labels."""
        check_is_fitted(self)
        return diagnostics.estimate_accuracy(self._fitted.held_out, self._fitted.calibration)

    def suspect_labels(self) -> SuspectLabels:
        """The labelled rows, most suspect first, each with the class that the others suggest."""
        check_is_fitted(self)
        suspects = diagnostics.rank_suspects(self._fitted.cross_examined, self._fitted.calibration)
        return suspects._replace(suggested=self.classes_[suspects.suggested])

    def rows_to_label(self, n_rows: int = 10) -> np.ndarray:
        """Up to `n_rows` unlabelled rows worth a label: islands first, then spread over doubt."""
        check_is_fitted(self)
        check_count("n_rows", n_rows, least=0)
        fitted = self._fitted
        labelled = np.unique(fitted.labelled_points)
        points = choose_points(fitted.links, fitted.probs, fitted.result.reached, labelled, n_rows)
        return np.unique(fitted.point, return_index=True)[1][points]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "transduction_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _check_settings(self, cover: Any) -> None:
        check_count("k", self.k)
        check_choice("metric", self.metric, Metric)
        check_choice("scale", self.scale, Literal["auto", None])
        if not isinstance(cover, Cover | None):
            raise ValueError("cover must be a Cover. Pass an adjacency matrix to graph_cover.")

    def _features(self, X: Any, reset: bool) -> Features:
        if X is None:
            raise ValueError("X is None. Only fit can do without it, and only given a cover.")
        features = check_features(X)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return features

    def _given_prior(self, classes: np.ndarray) -> np.ndarray | None:
        prior = self.class_prior
        if isinstance(prior, Mapping) or hasattr(prior, "to_dict"):
            if set(prior.keys()) != set(classes.tolist()):
                raise ValueError(f"class_prior must name exactly the classes {classes.tolist()}.")
            prior = [prior[name] for name in classes.tolist()]
        return None if prior is None else check_prior(prior, len(classes))

    def _local_k(self, n_points: int) -> int:
        return min(self.k, max(int(MAX_REGION_SHARE * n_points), 1))

    def _local_cover(self, X: Features) -> Cover:
        k = self._local_k(X.shape[0])
        cover = knn_cover(X, k, metric=self.metric)
        fewer = self._local_k(np.asarray(cover.rows.point).max() + 1)  # Duplicates count once.
        return cover if fewer == k else knn_cover(X, fewer, metric=self.metric)

    def _query_index(self) -> QueryIndex:
        check_is_fitted(self)
        if self._index is None:
            raise ValueError("This fit had no X, so it cannot place new rows. See transduction_.")
        return self._index

    def _place(self, X: Any) -> Placement:
        return self._query_index().place(self._features(X, reset=False), len(self._fitted.probs))

    def _mixed(self, place: Placement) -> np.ndarray:
        trust = place.trust[:, None]
        return trust * (place.weights @ self._fitted.probs) + (1 - trust) * self.class_prior_
