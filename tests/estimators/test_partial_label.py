import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from experiments.candidate_sets import random_distractors
from jinforeg.estimators.candidate_scores import candidate_likelihood_score
from jinforeg.estimators.partial_label import PartialLabelClassifier
from tests.problems import NOT_COPIES


def rings(n_rows, seed):
    """Four classes that no linear model separates; the third feature is noise."""
    rng = np.random.default_rng(seed)
    y, angle = np.arange(n_rows) % 4, rng.uniform(0, 2 * np.pi, n_rows)
    radius = 1 + 4 * (y // 2) + rng.normal(0, 0.3, n_rows)
    X = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), 6 * (y % 2)])
    X[:, 2] += rng.normal(size=n_rows)
    return np.round(8 * X), y


X, Y = rings(120, 0)
X_NEW, Y_NEW = rings(200, 1)
SETS = random_distractors(Y, 1, np.random.default_rng(0))


@pytest.fixture(scope="module")
def fitted():
    return PartialLabelClassifier().fit(X, SETS)


def test_the_default_learns_what_the_linear_model_cannot(fitted):
    assert fitted.score(X_NEW, Y_NEW) > 0.95
    linear = PartialLabelClassifier(model="linear").fit(X, SETS)
    assert fitted.score(X_NEW, Y_NEW) > linear.score(X_NEW, Y_NEW) + 0.2
    assert not fitted.label_distributions_[~SETS].any()
    assert np.mean(fitted.label_distributions_.argmax(axis=1) == Y) > 0.95
    np.testing.assert_allclose(fitted.label_distributions_.sum(axis=1), 1)
    np.testing.assert_allclose(fitted.predict_proba(X_NEW).sum(axis=1), 1)


def test_the_default_stays_linear_where_the_truth_is():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(120, 3))
    y = (features @ rng.normal(size=(3, 4)) + rng.gumbel(size=(120, 4))).argmax(axis=1)
    assert PartialLabelClassifier().fit(features, y).weights_ == {"maxent_linear": 1.0}


def test_the_linear_model_on_labels_is_logistic_regression_on_z_scores():
    ours = PartialLabelClassifier(model="linear", l2=2.0).fit(X, Y)
    oracle = make_pipeline(StandardScaler(), LogisticRegression(C=0.5, tol=1e-10)).fit(X, Y)
    np.testing.assert_allclose(ours.predict_proba(X_NEW), oracle.predict_proba(X_NEW), atol=1e-3)


def test_naive_keeps_the_evidence():
    naive = PartialLabelClassifier(method="naive").fit(X, SETS)
    np.testing.assert_allclose(naive.label_distributions_, SETS / 2)


@settings(max_examples=3)
@given(st.integers(0, 1000), st.sampled_from([0, 1e6]))
def test_row_order_class_names_shift_and_scale_change_nothing(fitted, seed, shift):
    rng = np.random.default_rng(seed)
    rows, names = rng.permutation(len(X)), rng.permutation(list("abcd"))
    scale = rng.permutation([1e-6, 1, 1e6])
    y = [set(names[row]) for row in SETS[rows]]
    other = PartialLabelClassifier().fit((X[rows] + shift) * scale, y)
    columns = np.argsort(names)
    p = other.predict_proba((X_NEW + shift) * scale)
    np.testing.assert_allclose(p, fitted.predict_proba(X_NEW)[:, columns], atol=5e-3)
    expected = fitted.label_distributions_[rows][:, columns]
    np.testing.assert_allclose(other.label_distributions_, expected, atol=5e-3)


@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame, np.ndarray.tolist, np.int16, np.float16, np.float32, scipy.sparse.csc_matrix],
    ids=["pandas", "list", "integer", "float16", "float32", "sparse"],
)
def test_containers_give_the_dense_result(fitted, convert):
    p = PartialLabelClassifier().fit(convert(X), SETS).predict_proba(convert(X_NEW))
    np.testing.assert_allclose(p, fitted.predict_proba(X_NEW), atol=1e-6)


def test_unlabelled_rows_are_predicted_and_change_nothing(fitted):
    y = np.vstack([SETS, np.zeros((100, 4)), np.ones((100, 4))])
    model = PartialLabelClassifier().fit(np.vstack([X, X_NEW]), y)
    np.testing.assert_allclose(model.label_distributions_[120:], fitted.predict_proba(X_NEW))


def test_wide_sparse_data_stays_sparse_and_linear():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 4
    words = np.hstack(
        [10 * y[:, None] + rng.integers(0, 10, (400, 3)), rng.integers(0, 10**5, (400, 5))]
    )
    text = scipy.sparse.csr_array((np.ones(3200), words.ravel(), 8 * np.arange(401)), (400, 10**5))
    sets = random_distractors(y, 1, rng)
    tracemalloc.start()
    model = PartialLabelClassifier().fit(text[:300], sets[:300])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * 10**5 * 2  # Half of a dense float32 copy.
    assert list(model.weights_) == ["maxent_linear"]
    assert model.score(text[300:], y[300:]) > 0.95

    narrower = text[:, :1100]
    sparse, dense = (
        PartialLabelClassifier(l2=1.0).fit(data, sets).predict_proba(data)
        for data in (narrower, narrower.toarray())
    )
    np.testing.assert_allclose(sparse, dense, atol=2e-3)


def test_a_constant_feature_an_outlier_and_a_far_query():
    blobs, y = make_blobs(120, centers=[[0, 0], [0, 9], [9, 0], [9, 9]], random_state=0)
    features = np.column_stack([blobs, np.full(120, 0.1)])
    features[0, :2] = 1e9
    model = PartialLabelClassifier().fit(features, y)
    assert model.score(features, y) > 0.95
    np.testing.assert_allclose(model.predict_proba([[1e15, 0, 0]]), 0.25, atol=1e-3)


def test_copies_with_opposite_labels_share_an_answer_between_them():
    model = PartialLabelClassifier().fit(np.ones((120, 3)), np.tile([0, 0, 0, 1, 2, 3], 20))
    np.testing.assert_allclose(model.predict_proba(np.ones((1, 3)))[0, 0], 0.5, atol=1e-3)


def test_a_class_without_rows_keeps_its_column():
    model = PartialLabelClassifier(classes=[3, 5, 7, 9]).fit(X, np.where(Y % 2, 7, 3))
    assert model.classes_.tolist() == [3, 5, 7, 9]
    assert model.predict_proba(X_NEW)[:, [1, 3]].max() < 0.01
    assert model.score(X_NEW, np.where(Y_NEW % 2, 7, 3)) > 0.95


def test_one_label_per_class():
    model = PartialLabelClassifier().fit([[0], [1], [9]], [1, -1, 0])
    assert model.predict([[0], [1], [9]]).tolist() == [1, 1, 0]


def test_folds_and_batch_sizes_do_not_recompile(fitted, compilations):
    cross_val_score(PartialLabelClassifier(), X, SETS, cv=KFold(3), error_score="raise")
    for size in 1, 7, 200:
        fitted.predict(X_NEW[:size])
    assert compilations == []


def test_grid_search_over_a_pipeline_needs_no_true_label():
    y = [{"abcd"[k] for k in np.flatnonzero(row)} for row in SETS]
    pipeline = make_pipeline(StandardScaler(), PartialLabelClassifier(l2=1.0))
    grid = {"partiallabelclassifier__model": ["linear", "auto"]}
    search = GridSearchCV(pipeline, grid, scoring=candidate_likelihood_score, cv=KFold(3))
    restored = pickle.loads(pickle.dumps(search.fit(X, y)))
    assert restored.best_params_ == {"partiallabelclassifier__model": "auto"}
    assert np.mean(restored.predict(X_NEW) == np.array(list("abcd"))[Y_NEW]) > 0.95


@pytest.mark.parametrize("options", [{"method": "x"}, {"model": "x"}, {"l2": -1}])
def test_bad_settings_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PartialLabelClassifier(**options).fit(X, SETS)


def test_scikit_learn_estimator_checks():
    # One check uses -1 as a class, so the marker is turned off. The linear model compiles least.
    model = PartialLabelClassifier(model="linear", unlabelled=None)
    check_estimator(model, on_skip=None, expected_failed_checks=NOT_COPIES)


@pytest.mark.parametrize("seed", [5, 7])
def test_a_class_too_rare_for_the_selection_rows_is_still_learned(seed):
    rng = np.random.default_rng(seed)
    truth = np.append(np.full(12, 4), rng.integers(4, size=200_000))
    centres = np.vstack([rng.normal(0, 0.5, (4, 8)), np.full(8, 2.5)])
    X = centres[truth] + rng.normal(size=(len(truth), 8))
    model = PartialLabelClassifier(model="linear").fit(X, truth)
    assert np.mean(model.predict(centres[4] + rng.normal(size=(500, 8))) == 4) > 0.7
