import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression

import jinforeg as jr
from experiments.candidate_sets import random_distractors
from jinforeg.mixture import stacking
from jinforeg.mixture.folds import Labels
from jinforeg.mixture.members import Member, View
from jinforeg.mixture.training import Trainer
from jinforeg.settings import TUNED


def trainer_of(X, y):
    evidence = np.eye(y.max() + 1, dtype=np.float32)[y]
    labels = Labels.dealt(np.arange(len(y)), evidence, np.ones(len(y), np.float32))
    return Trainer({"X": np.float32(X)}, {"plain": View("X")}, labels, ambiguous=False)


def test_mixture_weights_recover_the_shares_of_disjoint_experts():
    chances = np.eye(3)[:, [0, 0, 0, 1]]
    weights = stacking.mixture_weights(chances, np.full(4, 1e6), np.full(3, 1 / 3))
    np.testing.assert_allclose(weights, [0.75, 0.25, 0], atol=1e-6)


def test_mixture_weights_maximise_the_posterior():
    rng = np.random.default_rng(0)
    chances, importance, prior = rng.random((2, 30)), rng.random(30), np.array([0.8, 0.2])

    def loss(first):
        weights = np.array([first, 1 - first])
        return -importance @ np.log(weights @ chances) - TUNED.prior_rows * prior @ np.log(weights)

    best = minimize_scalar(loss, bounds=(1e-6, 1 - 1e-6)).x
    assert stacking.mixture_weights(chances, importance, prior)[0] == pytest.approx(best, abs=1e-3)


def test_each_hidden_row_is_predicted_by_a_fit_without_its_fold():
    X, y = make_blobs(60, n_features=3, centers=3, cluster_std=4.0, random_state=0)
    trainer = trainer_of(X, y)
    hidden = trainer.labels.hidden()
    found = trainer.trial(Member("maxent", "plain", 2.0), hidden).probs
    for fold in hidden:
        oracle = LogisticRegression(C=0.5).fit(X[~fold], y[~fold])
        np.testing.assert_allclose(found[fold], oracle.predict_proba(X[fold]), atol=0.02)


@pytest.mark.parametrize("start", [1 / 81, 3.0, 729.0])
def test_the_l2_search_climbs_either_way(start):
    X, y = make_blobs(60, n_features=30, centers=3, cluster_std=25.0, random_state=0)
    trainer = trainer_of(X / 25, y)
    hidden = trainer.labels.hidden()

    def score(l2, search=False):
        probs = trainer.trial(Member("maxent", "plain", l2), hidden, search).probs
        return np.log(0.98 * probs[np.arange(60), y] + 0.02 / 3).mean()

    assert score(start, search=True) > max(map(score, 3.0 ** np.arange(-4, 7))) - 5e-3


def test_no_row_is_scored_by_a_fold_that_lacks_its_class():
    y = np.array([0] * 10 + [1] * 10 + [2])
    hidden = trainer_of(y[:, None], y).labels.hidden()
    assert hidden.sum(axis=0).tolist() == [1] * 20 + [0]
    for fold in hidden:
        assert np.bincount(y[fold]).tolist() == [2, 2]


def test_rows_beyond_the_selection_sample_are_trained_on(monkeypatch):
    X, y = make_blobs(120, n_features=3, centers=4, cluster_std=3.0, random_state=0)
    sets = random_distractors(y, 1, np.random.default_rng(0))

    def proba():
        return jr.PartialLabelClassifier(model="linear", l2=1.0).fit(X, sets).predict_proba(X)

    expected = proba()
    monkeypatch.setattr(stacking, "SELECTION_ROWS", 30)
    np.testing.assert_allclose(proba(), expected, atol=1e-3)
