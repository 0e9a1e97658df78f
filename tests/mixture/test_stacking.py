import numpy as np
import pytest
from sklearn.datasets import make_blobs

from experiments.candidate_sets import random_distractors
from jinforeg.mixture import stacking
from jinforeg.mixture.candidate_folds import Folds, choose_l2


def test_mixture_weights_recover_the_shares_of_disjoint_experts():
    likelihoods = np.eye(3)[:, [0, 0, 0, 1]]
    np.testing.assert_allclose(stacking.mixture_weights(likelihoods), [0.75, 0.25, 0])


@pytest.mark.parametrize("best", [1 / 9, 3.0, 81.0])
def test_the_l2_search_climbs_either_way(best):
    l2 = choose_l2(lambda l2: np.exp(-(np.log([l2 / best]) ** 2)))
    assert l2 == pytest.approx(best)


def test_no_row_is_scored_by_a_fold_that_trains_on_it_or_lacks_its_class():
    labels = np.array([0] * 10 + [1] * 10 + [2])
    folds = Folds.of(np.eye(3)[labels])
    assert sorted(np.concatenate(folds.scored)) == list(range(20))
    for weight, rows in zip(folds.training, folds.scored, strict=True):
        assert not weight[rows].any()
        assert np.bincount(labels[rows]).tolist() == [2, 2]


def test_rows_beyond_the_selection_sample_are_trained_on(monkeypatch):
    X, y = make_blobs(120, n_features=3, centers=4, cluster_std=3.0, random_state=0)
    evidence = random_distractors(y, 1, np.random.default_rng(0)) / 2

    def proba():
        return stacking.fit_stack(X, evidence, beta=1.0, linear_only=True, l2=1.0).proba(X)

    expected = proba()
    monkeypatch.setattr(stacking, "SELECTION_ROWS", 30)
    np.testing.assert_allclose(proba(), expected, atol=1e-3)
