import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, make_blobs
from sklearn.preprocessing import normalize

import jinforeg as jr
from jinforeg import devices
from jinforeg.few_labels.classify import _classify
from tests.problems import few_labels, moons

X, Y, TRUTH = moons(200)
DIGITS, DIGIT = load_digits(return_X_y=True)


@pytest.fixture(scope="module")
def digits():
    return jr.knn_cover(DIGITS)


def dense_links(X, k=10):
    """Each point's own links, from the formula in the manual."""
    distance = cdist(X, X)
    reach = np.sort(distance, axis=1)[:, k]
    listed = (distance <= reach[:, None]) & (distance > 0)
    length = np.minimum(distance**2 / np.outer(reach, reach), 2)
    return listed * np.exp(-5 * length) * np.where(listed.T, 1, 0.25)


def test_propagate_solves_its_linear_system():
    own = dense_links(X)
    links = (own + own.T) / (own + own.T).sum(axis=1).mean()
    degree, evidence = links.sum(axis=1), jr.as_evidence(Y)
    u = np.linalg.solve(np.diag(degree + (Y >= 0)) - links, evidence)
    u -= np.average(u, axis=0, weights=degree)
    found = jr.propagate(jr.knn_cover(X), Y)
    assert found.converged
    np.testing.assert_allclose(found.scores, u / np.sqrt((u**2).mean(axis=0)), atol=0.05)


def test_free_sweeps_of_sharpen_follow_a_plain_loop():
    cover, own = jr.knn_cover(X), dense_links(X)
    scores = np.random.default_rng(0).normal(size=(200, 2))
    evidence = np.where(Y[:, None] < 0, 1, jr.as_evidence(Y))
    found = jr.sharpen(cover, scores, Y, [0.5, 0.5], n_sweeps=6, n_held=0, temperature=0.8)
    means, balanced = own / own.sum(axis=1, keepdims=True), np.exp(1.5 * scores)
    multiplier = np.ones(2)
    for _ in range(10):
        multiplier /= normalize(evidence * balanced * multiplier, "l1").mean(axis=0)
    links = own + own.T
    degree = links.sum(axis=1, keepdims=True)
    u = np.linalg.matrix_power(links / degree, 3) @ np.clip(scores, -3, 3)
    u -= np.average(u, axis=0, weights=degree[:, 0])
    leak = 1 - np.vdot(u, links @ u) / np.vdot(u, degree * u)
    anchor = (balanced * multiplier) ** min(leak / 0.12, 1) ** 2
    assert 0.02 < leak < 0.12
    p = normalize(evidence * balanced * multiplier, "l1")
    for _ in range(6):
        p = normalize(evidence * anchor * (means @ p) ** (1 / 0.8), "l1")
    np.testing.assert_allclose(found, p, atol=1e-4)


def test_classify_is_its_two_steps_and_the_estimator_and_runs_under_vmap():
    cover, prior = jr.knn_cover(X), np.array([0.4, 0.6])
    steps = jr.sharpen(cover, jr.propagate(cover, Y).scores, Y, prior)
    lanes = jax.jit(jax.vmap(lambda prior: jr.classify(cover, Y, prior)))(np.stack([prior, -prior]))
    assert lanes.converged.tolist() == [True, False]
    np.testing.assert_allclose(lanes.probs[0], steps, atol=1e-4)
    found = jr.InfoRegClassifier(prior).fit_predict(None, Y, cover)
    np.testing.assert_array_equal(found, steps.argmax(axis=1))


def test_candidate_sets_alone_classify_the_digits(digits):
    rng = np.random.default_rng(0)
    sets = np.zeros((len(DIGIT), 10))
    for row in rng.choice(len(DIGIT), 200, replace=False):
        sets[row, (DIGIT[row] + [0, *rng.choice(np.arange(1, 10), 2, replace=False)]) % 10] = 1
    assert np.mean(jr.InfoRegClassifier().fit_predict(None, sets, digits) == DIGIT) > 0.95


def test_probabilities_and_the_accuracy_estimate_match_a_known_posterior():
    blobs, truth = make_blobs(1800, centers=[[-1, 0], [1, 0]], random_state=0)
    y = few_labels(truth, 100)
    model = jr.InfoRegClassifier().fit(blobs, y)
    accuracy = np.mean((model.transduction_ == truth)[y < 0])
    estimate = model.estimate_accuracy()
    assert estimate.low < accuracy < estimate.high < estimate.low + 0.15
    fresh = make_blobs(2000, centers=[[-1, 0], [1, 0]], random_state=1)[0]
    for rows, probs in (
        (blobs[y < 0], model.label_distributions_[y < 0]),
        (fresh, model.predict_proba(fresh)),
    ):
        chance = 1 / (1 + np.exp(-2 * rows[:, 0] * (2 * probs.argmax(axis=1) - 1)))
        assert probs.max(axis=1).mean() == pytest.approx(chance.mean(), abs=0.04)


@pytest.mark.parametrize("prior", [None, np.arange(20, 30)])
def test_an_accelerators_spare_classes_change_nothing(digits, monkeypatch, prior):
    evidence = jr.as_evidence(few_labels(DIGIT, 2))
    expected = jr.classify(digits, evidence, prior)
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    assert devices.with_spare_classes(evidence).shape == (len(DIGIT), 12)
    # A new function, since the compiled one has the CPU's shapes.
    shares = None if prior is None else prior / prior.sum()
    found = jax.jit(lambda *given: _classify.__wrapped__(*given))(digits, evidence, shares)
    np.testing.assert_allclose(found.probs, expected.probs, atol=1e-3)
    np.testing.assert_allclose(found.class_prior, expected.class_prior, atol=1e-5)


def test_flipped_labels_are_the_most_suspect(digits):
    y = few_labels(DIGIT, 20)
    flipped = np.flatnonzero(y >= 0)[::10]
    y[flipped] = (y[flipped] + 3) % 10
    suspects = jr.InfoRegClassifier().fit(None, y, digits).suspect_labels()
    caught = np.isin(suspects.rows[:20], flipped)
    assert caught.sum() >= 18
    assert np.mean(suspects.suggested[:20][caught] == DIGIT[suspects.rows[:20][caught]]) > 0.9


def test_chosen_rows_are_new_and_beat_random_ones(digits):
    def accuracy_with(y, rows):
        y = np.where(np.isin(np.arange(len(y)), rows), DIGIT, y)
        return np.mean(jr.InfoRegClassifier().fit_predict(None, y, digits) == DIGIT)

    gains = []
    for seed in range(4):
        y = few_labels(DIGIT, 1, seed)
        chosen = jr.InfoRegClassifier().fit(None, y, digits).rows_to_label(20)
        assert len(set(chosen) - set(np.flatnonzero(y >= 0))) == 20
        random = np.random.default_rng(seed).choice(np.flatnonzero(y < 0), 20, replace=False)
        gains.append(accuracy_with(y, chosen) - accuracy_with(y, random))
    assert np.mean(gains) > 0


def test_diagnostics_say_when_no_label_can_be_hidden():
    model = jr.InfoRegClassifier().fit(X, few_labels(TRUTH, 1))
    with pytest.raises(ValueError, match="No label can be held out"):
        model.estimate_accuracy()
