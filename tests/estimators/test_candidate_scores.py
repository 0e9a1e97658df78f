import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.dummy import DummyClassifier
from sklearn.metrics import log_loss
from sklearn.naive_bayes import GaussianNB

from jinforeg.estimators.candidate_scores import candidate_likelihood_score, covering_rate


def test_labels_give_log_loss_and_accuracy_over_the_labelled_rows():
    X, y = load_iris(return_X_y=True)
    model, hidden = GaussianNB().fit(X, y), np.where(np.arange(150) % 2, -1, y)
    expected = -log_loss(y[::2], model.predict_proba(X[::2]))
    assert candidate_likelihood_score(model, X, hidden) == pytest.approx(expected)
    assert covering_rate(model, X, hidden) == pytest.approx(model.score(X[::2], y[::2]))


def test_sets_and_classes_the_model_never_saw():
    model = DummyClassifier().fit([[0]] * 4, ["a", "a", "b", "c"])
    X, y = [[0]] * 2, [{"a", "b"}, {"c", "new"}]
    assert candidate_likelihood_score(model, X, y) == pytest.approx(np.log([3 / 8, 1 / 8]).mean())
    assert covering_rate(model, X, y, sample_weight=[3, 1]) == 0.75
    assert covering_rate(model, X, [[0, 1, 1], [1, 0, 1]]) == 0.5
    with pytest.raises(ValueError, match="no labels"):
        covering_rate(model, X, [None, None])
