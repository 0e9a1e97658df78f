"""`fit_em` on memory maps and iterables, and its loop on the host."""

import itertools
import tracemalloc

import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning

from jinforeg.candidates import em_loop
from jinforeg.candidates.em import fit_em
from jinforeg.candidates.em_loss import em_loss
from jinforeg.covers.knn import knn_cover

X, TRUTH = make_blobs(60, n_features=3, centers=4, random_state=0)
X, Y = np.float32(X / 5), np.where(np.arange(60) < 40, TRUTH, -1)
SETS = np.eye(4)[TRUTH] + np.eye(4)[(TRUTH + 1 + np.arange(60) % 3) % 4]
SETS[Y < 0] = 0
BATCHES = [(X[rows], SETS[rows]) for rows in np.arange(60).reshape(3, 20)]
ZEROS, SGD = np.zeros((3, 4), np.float32), optax.sgd(0.5)


def linear(weights, x):
    return x[:3] @ weights


def mapped(path, shape):
    return np.lib.format.open_memmap(path / "X.npy", "w+", np.float32, shape)


def test_batches_train_as_in_a_plain_loop_and_as_with_the_exported_loss():
    weights, trace = fit_em(linear, ZEROS, BATCHES, None, SGD, n_steps=20)
    expected, loss = ZEROS, jax.jit(em_loss)
    for step, (x, sets) in zip(range(20), itertools.cycle(BATCHES)):
        found = loss(x @ expected, sets, progress=step / 20)
        assert trace[step] == pytest.approx(float(found), abs=1e-5)
        if sets.any():
            p = softmax(x @ expected, axis=1)
            q = sets * p ** min(step / 2, 1)
            expected = np.float32(expected - 0.5 * x.T @ (p - q / q.sum(1, keepdims=True)) / 20)
    np.testing.assert_allclose(weights, expected, atol=1e-5)


def test_a_run_on_batches_resumes_where_it_stopped():
    whole = fit_em(linear, ZEROS, BATCHES, None, SGD, n_steps=20)
    for batches in BATCHES, itertools.cycle(BATCHES):
        call = linear, ZEROS, batches, None, SGD
        part = fit_em(*call, n_steps=20, callback=lambda fit: np.True_, callback_every=7)
        assert part.step == 7
        np.testing.assert_array_equal(fit_em(*call, n_steps=20, resume=part).params, whole.params)


def test_a_longer_run_does_not_anneal_again():
    part = fit_em(linear, ZEROS, BATCHES, None, SGD, n_steps=3)
    longer = fit_em(linear, ZEROS, BATCHES, None, SGD, n_steps=100, resume=part)
    p = softmax(X[:20] @ part.params, axis=1)
    assert longer.trace[3] == pytest.approx(-np.log((p * SETS[:20] / 2).sum(axis=1)).mean())


def test_an_iterator_that_ends_early_warns():
    with pytest.warns(ConvergenceWarning, match="after 3 of 20"):
        assert fit_em(linear, ZEROS, iter(BATCHES), None, SGD, n_steps=20).step == 3


def test_a_memory_map_gives_the_result_of_an_array(tmp_path):
    rows = mapped(tmp_path, X.shape)
    rows[:] = X
    options = {"n_steps": 70, "l2": 1.0, "penalty": knn_cover(X, 3)}
    found, expected = (fit_em(linear, ZEROS, x, SETS, SGD, **options).params for x in (rows, X))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    rows[17] = np.nan
    with pytest.raises(ValueError, match=r"NaN or infinity in 1 row \(17\)"):
        fit_em(linear, ZEROS, rows, SETS, SGD, **options)


def test_a_memory_map_is_not_copied(tmp_path):
    rows, y = mapped(tmp_path, (10_000, 2000)), np.arange(10_000) % 4
    tracemalloc.start()
    fit_em(linear, ZEROS, rows, y, SGD, n_steps=3, batch_size=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 10


@pytest.mark.parametrize(("step_seconds", "most"), [(1.0, 1), (0.05, 5), (1e-4, 50)])
def test_slow_steps_come_back_to_the_host_sooner(monkeypatch, step_seconds, most):
    counts = []

    def advance(plan, settings, rows, carry, first, count, most):
        counts.append(count)
        return carry, np.zeros(most)

    monkeypatch.setattr(em_loop, "advance", advance)
    monkeypatch.setattr(em_loop, "perf_counter", lambda: step_seconds * sum(counts) * 0.999)
    assert fit_em(linear, ZEROS, X, Y, SGD, n_steps=200).step == sum(counts) == 200
    assert (counts[0], max(counts)) == (1, most)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (X, {}, "iterable of"),
        ([X], {}, "pair"),
        ([], {}, "no batches"),
        (BATCHES[2:], {}, "no labels"),
        ([(X, Y[1:])], {}, "Lengths differ"),
        (BATCHES, {"l2": 1.0}, "adamw"),
        (BATCHES, {"penalty": knn_cover(X, 3)}, "look up"),
        (BATCHES, {"penalty": "views"}, "augment"),
    ],
)
def test_bad_batches_raise(batches, options, message):
    with pytest.raises(ValueError, match=message):
        fit_em(linear, ZEROS, batches, None, SGD, n_steps=3, **options)
