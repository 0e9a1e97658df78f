"""Scorers for scikit-learn that need no true label. Pass one as `scoring=`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from jinforeg.candidates.annotators import annotator_em
from jinforeg.candidates.votes import Votes
from jinforeg.estimators.labels import align_columns, read_labels
from jinforeg.estimators.votes import on_rows
from jinforeg.evidence import UNLABELLED, as_evidence, has_evidence, require_labels
from jinforeg.types import MatrixLike

# A row that the model rules out costs 36 nats, not a whole fold's score.
_LEAST_LIKELIHOOD = np.finfo(float).eps


def candidate_likelihood_score(
    estimator: BaseEstimator, X: MatrixLike, y: MatrixLike, sample_weight: ArrayLike | None = None
) -> float:
    """The mean of `log sum_y prior p` over the rows with evidence; higher is better.

    On single labels this is minus the log loss.

    Args:
        estimator: A fitted classifier, or a pipeline or search that ends in one.
        X: Features `(n, d)`, dense or SciPy sparse.
        y: Any labels that the classifiers take, for each row.
        sample_weight: How much each row counts `(n,)`.

    Returns:
        The score.

    >>> from sklearn.dummy import DummyClassifier
    >>> coin = DummyClassifier().fit([[0], [1]], ["a", "b"])
    >>> round(candidate_likelihood_score(coin, [[0], [1]], ["a", None]), 4)
    -0.6931
    """
    p, prior, weights = _predictions_and_evidence(estimator, X, y, sample_weight)
    likelihoods = np.maximum(np.sum(p * prior, axis=1), _LEAST_LIKELIHOOD)
    return float(np.average(np.log(likelihoods), weights=weights))


def covering_rate(
    estimator: BaseEstimator, X: MatrixLike, y: MatrixLike, sample_weight: ArrayLike | None = None
) -> float:
    """The share of the rows with evidence whose predicted class is one of their candidates.

    On single labels this is the accuracy. Smoothed evidence allows every class, so score that by
    likelihood.

    Args:
        estimator: A fitted classifier, or a pipeline or search that ends in one.
        X: Features `(n, d)`, dense or SciPy sparse.
        y: Any labels that the classifiers take, for each row.
        sample_weight: How much each row counts `(n,)`.

    Returns:
        The score.

    >>> from sklearn.dummy import DummyClassifier
    >>> always_a = DummyClassifier().fit([[0]] * 4, ["a", "a", "b", "c"])
    >>> covering_rate(always_a, [[0]] * 3, [{"a", "b"}, {"b", "c"}, None])
    0.5
    """
    p, prior, weights = _predictions_and_evidence(estimator, X, y, sample_weight)
    return float(np.average(prior[np.arange(len(p)), p.argmax(axis=1)] > 0, weights=weights))


def _predictions_and_evidence(
    estimator: Any, X: Any, y: Any, sample_weight: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Probabilities and evidence on the same columns, and weights that skip unlabelled rows."""
    p = estimator.predict_proba(X)
    final = _final_estimator(estimator)
    known = np.asarray(estimator.classes_).tolist()
    if isinstance(y, Votes):  # Scored against the class that the votes alone favour.
        fit = annotator_em(on_rows(y, X, len(p)), None)
        y = np.where(has_evidence(fit.evidence), y.classes[fit.probs.argmax(axis=1)], None)  # type: ignore[call-overload]
    names, raw = read_labels(
        y,
        len(p),
        classes=known if getattr(final, "classes", None) is None else final.classes,
        unlabelled=getattr(final, "unlabelled", UNLABELLED),
    )
    # A class that the training fold lacked keeps its column, with no probability.
    columns = np.array(known + [name for name in names if name not in known], object)
    prior = as_evidence(align_columns(raw, names, columns), len(columns))
    weights = has_evidence(prior) * (1.0 if sample_weight is None else np.asarray(sample_weight))
    return align_columns(p, known, columns), prior, require_labels(weights)


def _final_estimator(estimator: Any) -> Any:
    inner = estimator[-1] if isinstance(estimator, Pipeline) else None
    inner = getattr(estimator, "best_estimator_", inner)
    return estimator if inner is None else _final_estimator(inner)
