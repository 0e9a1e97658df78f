import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import make_blobs
from sklearn.metrics import roc_auc_score

import jinforeg as jr
from experiments.candidate_sets import random_distractors
from experiments.common import only_labelled
from jinforeg.mixture import space
from tests.problems import few_labels

CENTRES = 3.0 * np.eye(4, 12)
X, TRUTH = make_blobs(1000, centers=CENTRES, random_state=0)


def test_the_first_rows_cover_every_cluster():
    blobs, truth = make_blobs([700, 200, 50, 50], centers=4 * CENTRES, random_state=0)
    rows = jr.InfoRegClassifier().first_rows_to_label(blobs, 12)
    assert len(set(rows)) == 12 and set(truth[rows]) == {0, 1, 2, 3}


def test_more_labels_give_the_fit_that_they_would_have_given_at_once(monkeypatch):
    y = np.where(TRUTH == 1, -1, few_labels(TRUTH, 4))
    rows = np.flatnonzero(TRUTH == 1)[:4]
    expected = jr.InfoRegClassifier().fit(X, np.where(np.isin(np.arange(1000), rows), 1, y))
    model = jr.InfoRegClassifier().fit(X, y)
    monkeypatch.setattr(space, "knn_cover", lambda *_, **__: pytest.fail("Built a cover."))
    refit = model.with_labels(rows, TRUTH[rows])
    np.testing.assert_allclose(refit.label_distributions_, expected.label_distributions_, atol=1e-5)
    assert model.classes_.tolist() == [0, 2, 3]


def test_rows_of_a_class_without_labels_are_the_most_novel():
    model = jr.InfoRegClassifier().fit(X, np.where(TRUTH == 1, -1, few_labels(TRUTH, 5)))
    assert roc_auc_score(TRUTH == 1, model.novelty_) > 0.9
    assert 0 <= model.novelty_.min() < model.novelty_.max() <= 1


def test_the_estimate_holds_after_chosen_labels_even_in_a_new_fit():
    for seed in range(3):
        y = few_labels(TRUTH, 2, seed)
        rows = np.append(np.flatnonzero(y >= 0), jr.InfoRegClassifier().fit(X, y).rows_to_label(90))
        model = jr.InfoRegClassifier().fit(X, only_labelled(TRUTH, rows))
        estimate = model.estimate_accuracy()
        assert estimate.low < np.delete(model.transduction_ == TRUTH, rows).mean() < estimate.high
        assert 30 <= estimate.n_labels < 40


@pytest.mark.parametrize("make", [jr.InfoRegClassifier, jr.PartialLabelClassifier])
def test_priors_on_all_other_rows_are_kept_only_if_the_labels_bear_them_out(make):
    rows, truth = X[:400], TRUTH[:400]
    y = few_labels(truth, 5)

    def fit(logits):
        evidence = np.where(y[:, None] < 0, softmax(logits / 3, axis=1), jr.as_evidence(y))
        return make().fit(rows, evidence)

    biased = fit(rows @ CENTRES[[1, 0, 2, 3]].T / 3)
    assert biased.score(rows, truth) >= make().fit(rows, y).score(rows, truth)
    rows = rows + 2 * np.random.default_rng(0).normal(size=rows.shape)  # Now the labels say little.
    assert (biased.prior_weight_, fit(20 * np.eye(4)[truth]).prior_weight_) == (0, 1)


def test_disambiguated_labels_are_as_often_right_as_they_are_sure():
    rng = np.random.default_rng(0)
    rows = X[:400] + 1.5 * rng.normal(size=(400, 12))
    sets = random_distractors(TRUTH[:400], 1, rng)
    probs = (
        jr.PartialLabelClassifier()
        .fit(np.hstack([rows, rng.normal(size=(400, 60))]), sets)
        .label_distributions_
    )
    right = np.mean(probs.argmax(axis=1) == TRUTH[:400])
    assert probs.max(axis=1).mean() == pytest.approx(right, abs=0.05)


def test_sets_that_miss_the_truth_are_the_most_suspect():
    blobs, truth = make_blobs(200, centers=3 * CENTRES, random_state=0)
    sets = random_distractors(truth, 1, np.random.default_rng(0))
    sets[:6] = ~sets[:6]
    suspects = jr.PartialLabelClassifier().fit(blobs, sets).suspect_labels()
    assert sorted(suspects.rows[:6]) == list(range(6))
    assert (suspects.suggested[:6] == truth[suspects.rows[:6]]).all()


def test_explicit_priors_are_not_reweighted():
    prior = np.random.default_rng(0).dirichlet([9, 1, 1, 1], 100) * (
        np.random.default_rng(1).random((100, 4)) < [1, 1, 0.5, 0.1]
    )
    model = jr.PartialLabelClassifier().fit(np.ones((100, 1)), prior)
    plain = jr.PartialLabelClassifier(model="linear").fit(np.ones((100, 1)), prior)
    np.testing.assert_allclose(model.label_distributions_, plain.label_distributions_, atol=0.02)
