"""The scikit-learn classifier for partly labelled data."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from jinforeg.candidates.votes import Votes
from jinforeg.checks import UnreachedWarning, check_choice, check_count
from jinforeg.covers.cover import Cover
from jinforeg.estimators.base import EvidenceClassifier
from jinforeg.estimators.labels import align_columns, all_classes, read_labels, refuse_unknown
from jinforeg.evidence import as_evidence
from jinforeg.features.encoding import Encoder
from jinforeg.features.scaling import divisors
from jinforeg.few_labels.classify import check_named_classes
from jinforeg.few_labels.sharpening import check_prior
from jinforeg.mixture import diagnostics
from jinforeg.mixture.choosing import audited, choose_points
from jinforeg.mixture.diagnostics import AccuracyEstimate, HeldOut
from jinforeg.mixture.members import member_weights
from jinforeg.mixture.novelty import novelty
from jinforeg.mixture.queries import QueryIndex
from jinforeg.mixture.sources import Given
from jinforeg.mixture.space import Space, make_space
from jinforeg.mixture.transduction import Transduction
from jinforeg.types import MatrixLike, Metric


class InfoRegClassifier(EvidenceClassifier):
    """Classify partly labelled rows by a mixture of the two papers' models.

    One member spreads the evidence over a neighbour cover (Szummer and Jaakkola; see `classify`).
    The others are Jin and Ghahramani's EM models of the features. Hidden labels choose the weights.

    Args:
        class_prior: The share of each class in the data, as a `{class: share}` mapping or a
            sequence in the order of `classes_`. By default it is estimated. Labels that refute it
            overrule it, with a warning.
        k: Neighbours in a region; lowered to a quarter of the distinct rows if that is fewer.
        metric: `"euclidean"` or `"cosine"`.
        scale: `"auto"` evens out features in mixed units; `None` takes them as they are.
        classes: All classes, if some have no label, or the names of an evidence matrix's columns.
        unlabelled: The marker for no label, or a list of them, besides `None`, NaN and `""`.

    Attributes:
        classes_: The sorted classes `(K,)`.
        transduction_: The class of each training row `(n,)`.
        label_distributions_: Calibrated probabilities for each training row `(n, K)`.
        weights_: The share of each member in the mixture, by name.
        reached_: Whether evidence reaches each row `(n,)`; the others get `class_prior_`.
        novelty_: From 0 to 1, how little each row resembles any labelled class `(n,)`.
        class_prior_: The given or estimated class shares `(K,)`.
        feature_scales_: What each column was divided by `(d,)`.
        annotators_: The `Annotators`, if `y` came from `read_votes`; else `None`.
        prior_weight_: 0 if a few labels refuted the priors on most other rows; else 1.
        n_iter_: Steps of the cover's linear solve.

    >>> X = [[0.0], [0.4], [1.0], [1.3], [5.0], [5.2], [5.9], [6.5]]
    >>> y = ["low", None, None, None, None, None, None, "high"]
    >>> InfoRegClassifier().fit(X, y).predict([[0.7], [5.5]]).tolist()
    ['low', 'high']
    """

    _max_entries = 100_000_000  # Rows times classes; a fit this large takes about 6 GB.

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

    def fit(
        self,
        X: MatrixLike | None,
        y: MatrixLike | Votes,
        cover: Cover | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Classify the rows.

        Args:
            X: Rows `(n, d)`: numbers, dense or sparse, or a frame with categories and gaps. With a
                `cover` it may be `None`, and then the cover alone decides.
            y: For each row a label, a marker for none, a set of labels or a `{label: weight}`
                mapping; a matrix `(n, K)` of evidence; or the result of `read_votes`.
            cover: A built cover of the rows, such as `graph_cover(adjacency)`, to use as it is.
            sample_weight: How much each row's evidence counts `(n,)`, where 1 is one row.

        Returns:
            The fitted classifier.
        """
        self._check_settings(cover)
        encoder, encoded = (None, None) if X is None and cover else self._fit_encoder(X)
        n_rows = encoded.shape[0] if cover is None else cover.n_rows  # type: ignore[union-attr]
        classes, given = self._read(y, X, n_rows, sample_weight)
        prior = self._given_prior(classes, given)
        self._space = self._make_space(encoder, encoded, cover, len(classes))
        self._encoder = encoder
        return self._classify(classes, given, prior)

    def fit_predict(
        self,
        X: MatrixLike | None,
        y: MatrixLike | Votes,
        cover: Cover | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> np.ndarray:
        """Fit, and give the class of each row.

        Args:
            X: As in `fit`.
            y: As in `fit`.
            cover: As in `fit`.
            sample_weight: As in `fit`.

        Returns:
            `transduction_`.
        """
        return self.fit(X, y, cover, sample_weight).transduction_

    def predict(self, X: MatrixLike) -> np.ndarray:
        """The likeliest class of each new row.

        Args:
            X: Rows `(m, d)`, with the columns of the fit.

        Returns:
            Classes `(m,)`.
        """
        probs = self._proba(X, calibrate=False)
        return self.classes_[self._fitted.winners(probs)]

    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """Calibrated probabilities for new rows; far from the data they fall to the prior.

        Args:
            X: Rows `(m, d)`, with the columns of the fit.

        Returns:
            Probabilities `(m, K)`, in the order of `classes_`.
        """
        return self._proba(X, calibrate=True)

    @property
    def novelty_(self) -> np.ndarray:
        """From 0 to 1, how little each training row resembles any labelled class."""
        check_is_fitted(self)
        return novelty(self._fitted)

    def with_rows(self, X: MatrixLike) -> Self:
        """A new fit, with more rows that have no labels.

        Args:
            X: Rows `(m, d)`, with the columns of the fit. They follow the training rows.

        Returns:
            The new fitted classifier. This one is unchanged.
        """
        new, known = self._new_rows(X), self._space.encoded_rows()
        both = (scipy.sparse.vstack if scipy.sparse.issparse(new) else np.vstack)([known, new])
        refit, given = copy.copy(self), self._given.padded(both.shape[0])
        refit._space = self._make_space(self._encoder, both, None, len(self.classes_))
        return refit._classify(self.classes_, given, self._given_prior(self.classes_, given))

    def with_labels(self, rows: ArrayLike, labels: MatrixLike) -> Self:
        """A new fit with more labels, which reuses the cover and the views of the features.

        Args:
            rows: Positions of training rows `(m,)`, as from `rows_to_label`.
            labels: Their labels, sets or priors, which replace any that they had. A class may be
                new. Beside votes they must be single labels, and count as gold.

        Returns:
            The new fitted classifier. This one is unchanged.
        """
        check_is_fitted(self)
        rows = np.arange(len(self.transduction_))[
            np.atleast_1d(np.asarray(rows) if np.size(rows) else np.empty(0, int))
        ]
        options = {"classes": self.classes_.tolist(), "unlabelled": self.unlabelled}
        names, weights = read_labels(
            [labels] if np.isscalar(labels) else labels, len(rows), **options
        )
        classes = all_classes([*self.classes_.tolist(), *names], self.classes, self.unlabelled)
        refuse_unknown(weights, names, classes)
        added = as_evidence(align_columns(weights, names, classes), len(classes))
        given = self._given.with_classes(np.searchsorted(classes, self.classes_), classes)
        given = given.with_evidence(rows, added)
        return copy.copy(self)._classify(classes, given, self._given_prior(classes, given))

    def estimate_accuracy(self) -> AccuracyEstimate:
        """The accuracy to expect on unlabelled rows, from five folds of hidden labels.

        Labels that `rows_to_label` chose are not typical, so after those it counts only the ones
        that were drawn at random.

        Returns:
            The estimate, with a 95% interval.
        """
        check_is_fitted(self)
        fitted, held_out = self._fitted, self._fitted.held_out
        if (points := audited(fitted.mass, fitted.labelled_points)) is not None:
            drawn = np.isin(fitted.point[held_out.rows], points)
            held_out = HeldOut._make(field[drawn] for field in held_out)._replace(
                weight=np.ones(drawn.sum())
            )
        return diagnostics.estimate_accuracy(held_out, fitted.calibration)

    def rows_to_label(self, n_rows: int = 10) -> np.ndarray:
        """Unlabelled rows worth a label: islands first, then spread over doubt, a third at random.

        Args:
            n_rows: How many are wanted.

        Returns:
            The positions of up to `n_rows` training rows.
        """
        check_is_fitted(self)
        check_count("n_rows", n_rows, least=0)
        fitted = self._fitted
        known = fitted.probs, fitted.result.reached, fitted.labelled_points
        return np.asarray(fitted.scene.row)[choose_points(fitted.scene.links, *known, n_rows)]

    def first_rows_to_label(
        self, X: MatrixLike | None, n_rows: int = 10, cover: Cover | None = None
    ) -> np.ndarray:
        """Rows to label before there is any label or fit: typical ones, spread over the data.

        Args:
            X: As in `fit`.
            n_rows: How many are wanted.
            cover: As in `fit`.

        Returns:
            The positions of up to `n_rows` rows.
        """
        self._check_settings(cover)
        check_count("n_rows", n_rows, least=0)
        encoder, encoded = (None, None) if X is None and cover else Encoder.fit(X)
        scene = self._make_space(encoder, encoded, cover, 2).scene
        nothing = np.ones((len(scene.row), 1)), np.ones(len(scene.row), bool), np.empty(0, int)
        return np.asarray(scene.row)[choose_points(scene.links, *nothing, n_rows)]

    def _check_settings(self, cover: Any) -> None:
        check_count("k", self.k)
        check_choice("metric", self.metric, Metric)
        check_choice("scale", self.scale, Literal["auto", None])
        if not isinstance(cover, Cover | None):
            raise ValueError("cover must be a Cover. Pass an adjacency matrix to graph_cover.")

    def _make_space(self, encoder: Any, encoded: Any, cover: Cover | None, n_classes: int) -> Space:
        n_numeric = None if encoder is None or self.scale is None else len(encoder.medians)
        return make_space(
            encoded,
            cover,
            n_numeric,
            self.metric,
            self.k,
            n_classes=n_classes,
            has_prior=self.class_prior is not None,
        )

    def _given_prior(self, classes: np.ndarray, given: Given) -> np.ndarray | None:
        prior, names = self.class_prior, classes.tolist()
        if prior is None:
            return None
        if isinstance(prior, Mapping) or hasattr(prior, "to_dict"):
            if set(prior.keys()) != set(names):
                raise ValueError(f"class_prior must name exactly the classes {names}.")
            prior = [prior[name] for name in names]
        elif self.classes is not None and np.shape(prior) == classes.shape:
            order = [list(self.classes).index(name) for name in names]
            if not np.array_equal(prior, np.take(prior, order)):
                raise ValueError(
                    f"class_prior may follow classes={list(self.classes)} or the sorted {names}. "
                    "Pass it as a {class: share} mapping."
                )
        prior = check_prior(prior, len(names))
        if given.votes is None:
            check_named_classes(prior, (given.weight > 0) @ given.evidence > 0)
        return prior

    def _classify(self, classes: np.ndarray, given: Given, prior: np.ndarray | None) -> Self:
        space = self._space

        def fit(evidence: np.ndarray, weight: np.ndarray) -> Transduction:
            return Transduction(space.scene, evidence, weight, prior, space.true_distances)

        self._learn(classes, given, fit)
        fitted = self._fitted
        if prior is not None and fitted.refutes_prior():
            message = "The labels contradict class_prior, so it is ignored. See class_prior_."
            warnings.warn(message, UserWarning, stacklevel=3)
            return self._classify(classes, given, None)

        self._given, self._index = given, QueryIndex(fitted, space.k)
        self.transduction_ = classes[fitted.best_classes()]
        self.weights_ = member_weights(fitted.result.fitted, cover=fitted.result.cover_weight)
        self.class_prior_ = fitted.class_prior
        self.feature_scales_ = divisors(
            space.scaling, self._encoder.categorical if self._encoder else np.empty(0, bool)
        )
        self.reached_ = fitted.result.reached[fitted.point]
        self.n_iter_ = int(fitted.result.cover.n_iter)
        if not self.reached_.all():
            warnings.warn(
                f"{np.count_nonzero(~self.reached_)} of {len(self.reached_)} rows are connected to "
                "no label, and get the class prior. See reached_, and rows_to_label().",
                UnreachedWarning,
                stacklevel=3,
            )
        return self

    def _new_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        if self._encoder is None:
            raise ValueError("This fit had no X, so it cannot place new rows. See transduction_.")
        return self._encoded(X)

    def _proba(self, X: Any, calibrate: bool) -> np.ndarray:
        encoded = self._new_rows(X)
        return self._index.predict(*self._space.located(encoded), calibrate)
