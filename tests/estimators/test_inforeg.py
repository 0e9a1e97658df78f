import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits, load_wine, make_blobs
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jinforeg as jr
from jinforeg import InfoRegClassifier
from tests.problems import NOT_COPIES, few_labels, moons

X, Y, TRUTH = moons(200)
QUERIES = moons(50, noise=0.15)[0]


@pytest.fixture(scope="module")
def fitted():
    return InfoRegClassifier().fit(X, Y)


def assert_on_the_simplex(probs):
    assert (probs >= 0).all()
    np.testing.assert_allclose(probs.sum(axis=1), 1, atol=1e-5)


def test_two_moons_from_six_labels(fitted):
    assert np.mean(fitted.transduction_ == TRUTH) > 0.98
    assert fitted.score(QUERIES, moons(50, noise=0.15)[2]) > 0.95
    np.testing.assert_array_equal(fitted.predict(X), fitted.transduction_)
    np.testing.assert_allclose(fitted.predict_proba(X), fitted.label_distributions_)
    np.testing.assert_array_equal(fitted.predict_proba(QUERIES).argmax(1), fitted.predict(QUERIES))
    assert_on_the_simplex(fitted.predict_proba(QUERIES))


def test_a_built_cover_and_a_pickle_give_the_same_answer(fitted):
    both = InfoRegClassifier().fit(X, Y, cover=jr.knn_cover(X))
    np.testing.assert_allclose(both.label_distributions_, fitted.label_distributions_)
    on_cover = InfoRegClassifier().fit(None, Y, cover=jr.knn_cover(X))
    assert on_cover.weights_ == {"cover": 1}
    with pytest.raises(ValueError, match="had no X"):
        on_cover.predict(X)
    restored = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(restored.predict_proba(QUERIES), fitted.predict_proba(QUERIES))


@given(st.integers(0, 99), st.sampled_from([1e-6, 1.0, 1e6]), st.sampled_from([0.0, 1e6]))
def test_row_order_class_names_scale_and_shift_change_nothing(fitted, seed, scale, shift):
    order = np.random.default_rng(seed).permutation(len(X))
    names = np.array(["z", "a", None])[Y]
    other = InfoRegClassifier().fit((X[order] + shift) * scale, names[order])
    expected = fitted.label_distributions_[order]
    np.testing.assert_allclose(other.label_distributions_[:, ::-1], expected, atol=1e-3)
    probs = other.predict_proba((QUERIES + shift) * scale)
    np.testing.assert_allclose(probs[:, ::-1], fitted.predict_proba(QUERIES), atol=1e-3)
    assert_on_the_simplex(other.label_distributions_)


@given(st.integers(0, 199), st.sampled_from([0.0, 1e-9]))
def test_many_copies_of_a_row_agree_and_stay_connected(row, jitter):
    copies = X[row] + jitter * np.random.default_rng(row).normal(size=(14, 2))
    model = InfoRegClassifier().fit(np.vstack([X, copies]), np.append(Y, [-1] * 14))
    assert model.reached_.all()
    probs = model.label_distributions_
    assert (
        probs[200:] == probs[row if Y[row] < 0 else 200]
    ).all()  # A label is sure of its own row only.
    assert (model.transduction_[200:] == model.transduction_[row]).all()
    assert np.mean(model.transduction_[:200] == TRUTH) > 0.9


def test_identical_rows_with_opposite_labels_share_an_answer_between_them():
    row = np.flatnonzero(Y == 0)[0]
    probs = InfoRegClassifier().fit(np.vstack([X, X[row]]), np.append(Y, 1)).label_distributions_
    np.testing.assert_allclose(probs[[row, -1]], 0.5, atol=1e-6)


def test_an_island_gets_the_prior_and_is_the_first_row_to_label():
    with pytest.warns(jr.UnreachedWarning, match="2 of 4 rows") as caught:
        model = InfoRegClassifier([0.3, 0.7], k=1).fit([[0], [1], [50], [51]], [0, 1, -1, -1])
    assert len(caught) == 1
    assert model.reached_.tolist() == [True, True, False, False]
    assert model.transduction_.tolist() == [0, 1, 1, 1]
    np.testing.assert_allclose(model.label_distributions_[2:], [[0.3, 0.7]] * 2)
    np.testing.assert_allclose(model.predict_proba([[50.2]]), [[0.3, 0.7]], atol=1e-6)
    assert model.rows_to_label(1)[0] in (2, 3)


@pytest.mark.parametrize("y", [[0, 1, -1, -1], [1, 0, -1, -1]])
def test_a_tie_in_the_prior_goes_to_the_nearest_label(y):
    with pytest.warns(jr.UnreachedWarning):
        found = InfoRegClassifier([0.5, 0.5], k=1).fit_predict([[0], [1], [50], [51]], y)
    assert found[2:].tolist() == [y[1]] * 2


@pytest.mark.parametrize("n", [400, 4000])
def test_the_halves_of_a_chain_split_in_the_middle(n):
    found = InfoRegClassifier().fit_predict(np.arange(n)[:, None], [0, *[-1] * (n - 2), 1])
    assert (np.diff(found) >= 0).all()
    assert abs(found.sum() - n // 2) <= n // 1000


def test_fewer_rows_than_k():
    assert InfoRegClassifier().fit_predict([[0], [1], [9]], [1, -1, 0]).tolist() == [1, 1, 0]


def test_a_constant_feature_an_outlier_and_a_far_query():
    awkward = np.pad(np.vstack([X, [1e9, 1e9]]), ((0, 0), (0, 1)), constant_values=7)
    model = InfoRegClassifier().fit(awkward, np.append(Y, -1))
    assert_on_the_simplex(model.label_distributions_)
    assert np.mean(model.transduction_[:200] == TRUTH) > 0.98
    np.testing.assert_allclose(
        model.predict_proba([[-1e4, 0, 7]])[0], model.class_prior_, atol=1e-3
    )


def test_mixed_units_are_evened_out_and_principal_components_are_not():
    digits, truth = load_digits(return_X_y=True)
    y = few_labels(truth, 5)
    noise = np.random.default_rng(0).normal(0, 1000 * digits.std(), (len(y), 1))
    for features in (digits, PCA(20, random_state=0).fit_transform(digits)):
        clean = InfoRegClassifier().fit(features, y)
        assert (clean.feature_scales_ == 1).all()
        noisy = InfoRegClassifier().fit_predict(np.hstack([features, noise]), y)
        assert np.mean(noisy == truth) > np.mean(clean.transduction_ == truth) - 0.02 > 0.93
    wine, truth = load_wine(return_X_y=True)
    assert np.mean(InfoRegClassifier().fit_predict(wine, few_labels(truth, 3)) == truth) > 0.9


def test_a_rare_class_stays_rare_with_equally_many_labels():
    blobs, truth = make_blobs([1710, 90], centers=[[0, 0], [4.5, 0]], random_state=0)
    found = InfoRegClassifier().fit_predict(blobs, few_labels(truth, 5))
    assert 0.03 < found.mean() < 0.1
    assert np.mean(found == truth) > 0.95


@pytest.mark.parametrize("sizes", [[360] * 5, [1440, 180, 60, 60, 60]])
def test_classes_in_a_shapeless_cloud_are_not_washed_out(sizes):
    cloud, truth = make_blobs(sizes, n_features=50, cluster_std=12, random_state=1)
    y = few_labels(truth, 5)
    supervised = NearestCentroid().fit(cloud[y >= 0], y[y >= 0]).score(cloud, truth)
    assert np.mean(InfoRegClassifier().fit_predict(cloud, y) == truth) > supervised


def test_a_given_prior_sets_the_shares_where_the_data_has_no_gap():
    square = np.random.default_rng(0).random((200, 2))
    y = np.full(200, -1)
    y[[square[:, 0].argmin(), square[:, 0].argmax()]] = 3, 7
    model = InfoRegClassifier({7: 0.25, 3: 0.75}).fit(square, y)
    assert model.classes_.tolist() == [3, 7]
    assert np.mean(model.transduction_ == 7) == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame, np.ndarray.tolist, np.int16, np.float16, scipy.sparse.csr_matrix],
    ids=["pandas", "list", "integer", "float16", "sparse"],
)
def test_containers_give_the_dense_result(convert):
    grid = np.round(X * 500)
    expected = InfoRegClassifier().fit(grid, Y).predict_proba(grid[:9] + 1)
    found = InfoRegClassifier().fit(convert(grid), Y).predict_proba(convert(grid[:9] + 1))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_wide_sparse_features_are_never_densified():
    rng, topic = np.random.default_rng(0), np.arange(200) % 2
    words = (rng.integers(60, size=(200, 20)) + 45 * topic[:, None]) * 5000
    where = np.repeat(np.arange(200), 20), words.ravel()
    text = scipy.sparse.csr_array((np.ones(4000), where), (200, 1_000_000))
    tracemalloc.start()
    model = InfoRegClassifier(metric="cosine").fit(text, few_labels(topic, 2))
    scores = model.score(text[:50] * 2.0, topic[:50])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6  # The dense matrix takes 1.6 GB.
    assert scores > 0.95


def test_labels_sets_priors_and_votes_in_one_call():
    blobs, truth = make_blobs(200, centers=[[0, 0], [5, 0], [0, 5]], random_state=0)
    (a, *_), (b, b2, *_), (c, *_) = (np.flatnonzero(truth == label) for label in range(3))
    y = [None] * 200
    y[a], y[b], y[b2], y[c] = "a", {"a", "b"}, {"b", "c"}, {"c": 4, "a": 1}
    model = InfoRegClassifier(classes=list("abcd")).fit(blobs, y)
    assert np.mean(model.transduction_ == np.array(list("abc"))[truth]) > 0.95
    assert model.label_distributions_.shape == (200, 4)
    assert model.label_distributions_[b, 2] == 0


def test_a_graph_with_a_hub():
    rng, group = np.random.default_rng(0), np.arange(200) % 2
    adjacency = rng.random((200, 200)) < np.where(group[:, None] == group, 0.05, 0.003)
    adjacency[-1] = True
    found = InfoRegClassifier().fit_predict(None, few_labels(group, 2), jr.graph_cover(adjacency))
    assert np.mean(found == group) > 0.97


def test_refits_and_other_batches_do_not_recompile(fitted, compilations):
    fitted.predict_proba(QUERIES)
    compilations.clear()
    for n_rows, n_queries in ((195, 1), (199, 37)):
        InfoRegClassifier().fit(X[:n_rows], Y[:n_rows]).predict_proba(QUERIES[:n_queries])
    assert not compilations


def test_grid_search_hides_labels_and_keeps_rows():
    y = few_labels(TRUTH, 6)
    for train, test in jr.LabelledKFold(3).split(X, y):
        assert sorted(y[test]) == [0, 0, 1, 1]
        assert len(train) == 196
    pipeline = make_pipeline(StandardScaler(), InfoRegClassifier())
    grid = {"inforegclassifier__class_prior": [[0.99, 0.01], None]}
    search = GridSearchCV(pipeline, grid, cv=jr.LabelledKFold(3), scoring=jr.hidden_label_score)
    assert search.fit(X, y).best_index_ == 1
    assert search.best_score_ == 1


@pytest.mark.parametrize(
    ("options", "features", "y", "message"),
    [
        ({}, np.where(np.arange(200)[:, None] == 5, np.inf, X), Y, r"infinity in 1 row \(5"),
        ({}, X, np.full(200, -1), "no labels"),
        ({}, X, np.where(Y == 1, -1, Y), "only one class"),
        ({}, X, 2 * TRUTH - 1, "-1 means unlabelled"),
        ({}, X, Y[:-1], "Lengths differ"),
        ({}, X, np.eye(2)[TRUTH].T, "transposed"),
        ({}, X, -np.eye(2)[TRUTH], "negative"),
        ({}, None, Y, "X is None"),
        ({"class_prior": [1, 2, 3]}, X, Y, "2 classes"),
        ({"class_prior": [1, -1]}, X, Y, "non-negative"),
        ({"k": 0}, X, Y, "positive integer"),
    ],
)
def test_bad_input_names_its_cause(options, features, y, message):
    with pytest.raises(ValueError, match=message):
        InfoRegClassifier(**options).fit(features, y)


def test_scikit_learn_estimator_checks():
    # One check uses -1 as a class, so the marker is turned off.
    check_estimator(
        InfoRegClassifier(unlabelled=None), on_skip=None, expected_failed_checks=NOT_COPIES
    )
