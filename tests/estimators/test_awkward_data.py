"""Data on which a cover alone, or one rule for scaling, gives a wrong answer."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_digits, make_blobs, make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import jinforeg as jr
from jinforeg import InfoRegClassifier, PartialLabelClassifier
from tests.problems import few_labels, moons


def accuracy(X, truth, per_class, seed=0, **options):
    y = few_labels(truth, per_class, seed)
    return np.mean(InfoRegClassifier(**options).fit_predict(X, y) == truth)


def first_labelled(truth, count):
    return np.where(np.arange(len(truth)) < count, truth, -1)


def test_one_wide_column_may_hold_the_class():
    X, truth = np.random.default_rng(0).normal(size=(2000, 20)), np.arange(2000) % 4
    X[:, 3] += 10 * truth
    assert accuracy(X, truth, 5) > 0.999


def test_many_wide_columns_may_be_noise():
    X, truth = make_moons(1000, noise=0.1, random_state=0)
    X = np.hstack([X, np.random.default_rng(0).normal(0, 1e4, (1000, 5))])
    assert accuracy(X, truth, 5) > max(accuracy(scale(X), truth, 5) - 0.02, 0.8)


@pytest.mark.parametrize("per_class", [1, 3])
@pytest.mark.parametrize("n_rows", [2000, 8000])
def test_uneven_shares_are_found_however_many_rows_there_are(n_rows, per_class):
    X, truth = make_blobs(
        [n_rows * 19 // 20, n_rows // 20], centers=[[0, 0], [6, 0]], random_state=1
    )
    model = InfoRegClassifier().fit(X, few_labels(truth, per_class))
    assert np.mean(model.transduction_ == truth) > 0.98
    assert model.class_prior_[1] == pytest.approx(0.05, abs=0.025)


def test_labels_overrule_a_prior_that_they_refute_and_no_other():
    X, truth = make_blobs([1400, 600], centers=[[0, 0], [6, 0]], random_state=1)
    with pytest.warns(UserWarning, match="contradict class_prior"):
        assert accuracy(X, truth, 200, class_prior=[0.5, 0.5]) > 0.98
    X, truth = make_blobs([1800, 200], centers=[[0, 0], [1.5, 0]], random_state=1)
    model = InfoRegClassifier([0.9, 0.1]).fit(X, few_labels(truth, 100))
    np.testing.assert_allclose(model.class_prior_, [0.9, 0.1])


def test_noisy_copies_do_not_cut_rows_off():
    X, truth = (part[:400] for part in load_digits(return_X_y=True))
    rng = np.random.default_rng(0)
    rows = rng.integers(400, size=5600)
    X, truth = X[rows] + rng.normal(0, 0.1, (5600, 64)), truth[rows]
    y = few_labels(truth, 5)
    supervised = LogisticRegression(max_iter=1000).fit(X[y >= 0], y[y >= 0]).score(X, truth)
    assert accuracy(X, truth, 5) > supervised


@pytest.mark.parametrize("majority", [0, 1])
def test_the_hub_of_a_star_follows_most_of_its_leaves(majority):
    star = jr.graph_cover(np.pad(np.ones((1, 12)), ((0, 12), (1, 0))))
    y = [-1] + [majority] * 9 + [1 - majority] * 3
    assert InfoRegClassifier().fit_predict(None, y, star)[0] == majority


def test_a_label_is_not_certain_for_the_duplicates_of_its_row():
    rng = np.random.default_rng(0)
    X = rng.integers(5, size=(2000, 3))
    truth = (X.sum(axis=1) + rng.normal(0, 1.5, 2000) > 6).astype(int)
    model = InfoRegClassifier().fit(X, first_labelled(truth, 100))
    for probs in model.label_distributions_, model.predict_proba(X):
        assert -np.log(probs[np.arange(2000), truth][100:]).mean() < 0.6
    np.testing.assert_allclose(model.label_distributions_.sum(axis=1), 1, atol=1e-5)


def test_hidden_labels_are_predicted_from_the_duplicates_that_keep_theirs():
    group = np.random.default_rng(0).integers(12, size=2000)
    model = InfoRegClassifier().fit(np.eye(12)[group], first_labelled(group % 2, 200))
    assert (model.transduction_ == group % 2).all()
    assert model.estimate_accuracy().accuracy > 0.99
    assert model.suspect_labels().doubt.max() < 0.2


@pytest.mark.parametrize("container", [scipy.sparse.csr_array, np.asarray])
def test_rows_without_a_direction_get_the_prior(container):
    rng, topic = np.random.default_rng(0), np.arange(200) % 2
    words = (rng.random((200, 1200)) < 0.05) * (np.arange(1200) // 700 == topic[:, None]) * 1.0
    words[190:] = 0
    y = first_labelled(topic, 10)
    with pytest.warns(jr.UnreachedWarning, match="10 of 200"):
        model = InfoRegClassifier(metric="cosine").fit(container(words), y)
    for probs in model.label_distributions_, model.predict_proba(container(words)):
        np.testing.assert_allclose(probs[190:], [model.class_prior_] * 10, atol=1e-6)
    assert (model.transduction_ == topic)[:190].all()


def test_the_interval_covers_the_accuracy_on_uneven_classes():
    covered = []
    for seed in range(12):
        X, truth = make_blobs([950, 50], centers=[[0, 0], [2.5, 0]], random_state=seed)
        model = InfoRegClassifier().fit(X, first_labelled(truth, 100))
        estimate = model.estimate_accuracy()
        covered.append(estimate.low < np.mean((model.transduction_ == truth)[100:]) < estimate.high)
        assert estimate.high - estimate.low < 0.16
    assert sum(covered) >= 11


def test_edges_and_features_together_beat_either():
    rng, truth = np.random.default_rng(0), np.arange(1000) % 4
    edges = rng.random((1000, 1000)) < np.where(truth[:, None] == truth, 0.008, 0.0012)
    X, y = rng.normal(size=(1000, 30)) + 1.5 * np.eye(30)[truth], few_labels(truth, 10)
    cover = jr.graph_cover(edges + np.roll(np.eye(1000), 4, axis=1))
    both, *alone = (
        np.mean(InfoRegClassifier().fit_predict(features, y, graph) == truth)
        for features, graph in ((X, cover), (None, cover), (X, None))
    )
    assert both > max(alone) + 0.03


@pytest.mark.parametrize("make", [InfoRegClassifier, PartialLabelClassifier])
def test_editing_the_input_afterwards_changes_nothing(make):
    X, y, _ = moons(200)
    queries, expected = X + 0.01, make().fit(X.copy(), y)
    model = make().fit(X, y)
    X[:], y[:] = 0, 0
    np.testing.assert_array_equal(model.predict_proba(queries), expected.predict_proba(queries))
    np.testing.assert_array_equal(model.label_distributions_, expected.label_distributions_)


@pytest.mark.parametrize("model", ["linear", "auto"])
@pytest.mark.parametrize("value", [99999, -1e12])
def test_one_row_of_fillers_changes_little(model, value):
    X, truth = make_blobs(200, n_features=4, centers=5, random_state=3)
    spoiled = np.vstack([X, [value] * 4])
    assert PartialLabelClassifier(model=model).fit(spoiled, [*truth, 0]).score(X, truth) > 0.98


@pytest.mark.parametrize("make", [InfoRegClassifier, PartialLabelClassifier])
def test_a_query_too_far_to_square_gets_the_prior(make):
    model = make().fit(*moons(200)[:2])
    prior = getattr(model, "class_prior_", [0.5, 0.5])
    np.testing.assert_allclose(model.predict_proba([[1e200, 0], [-1e308, 1e308]]), [prior] * 2)


def test_cosine_ignores_a_tiny_scale():
    X, y, _ = moons(200)
    X = np.pad(X, ((0, 0), (0, 1)), constant_values=3)
    tiny, plain = (
        InfoRegClassifier(metric="cosine").fit(X * s, y).predict_proba(X * s + 0.01 * s)
        for s in (1e-17, 1)
    )
    np.testing.assert_allclose(tiny, plain, atol=1e-3)
