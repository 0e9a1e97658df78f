"""The accelerator's path, run on the CPU."""

import functools
import gc
import signal
import threading
import weakref

import jax
import numpy as np
import pytest
from sklearn.datasets import make_blobs

import jinforeg as jr
from experiments.candidate_sets import random_distractors
from jinforeg import devices, programs
from jinforeg.mixture import cover_member
from tests.problems import few_labels

X, TRUTH = make_blobs(150, n_features=3, centers=3, cluster_std=1.5, random_state=2)
X = np.float32(X)
SETS = random_distractors(TRUTH, 1, np.random.default_rng(0))


@pytest.fixture
def fetched(monkeypatch):
    """The sizes of the arrays that come back. A CPU's own memory is outside the transfer guard."""
    sizes, device_get = [], jax.device_get

    def counted(tree):
        sizes.append(sum(x.size for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)))
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", counted)
    return sizes


@pytest.mark.parametrize(
    ("make", "y"), [(jr.InfoRegClassifier, few_labels(TRUTH, 6)), (jr.PartialLabelClassifier, SETS)]
)
def test_nothing_moves_between_the_upload_and_the_result(monkeypatch, fetched, make, y):
    expected = make().fit(X, y).predict_proba(X + 0.05)
    monkeypatch.setattr(devices, "on_cpu", lambda mesh=None: False)
    fetched.clear()
    with jax.transfer_guard("disallow"):
        model = make().fit(X, y)
        *checks, result = filter(None, fetched)
        probs = model.predict_proba(X + 0.05)
    assert checks in ([], [1]) and result > len(X)  # One flag says whether the input was usable.
    assert np.mean(probs.argmax(axis=1) == expected.argmax(axis=1)) > 0.98
    assert abs(probs - expected).mean() < 0.02


def test_small_fits_of_varied_shape_share_programs(compilations):
    rng = np.random.default_rng(0)
    for n_rows, n_features, n_classes in (300, 2, 3), (555, 30, 4), (1000, 7, 3):
        truth = np.arange(n_rows) % n_classes
        X = rng.normal(size=(n_rows, n_features)) + truth[:, None]
        jr.InfoRegClassifier().fit(X, few_labels(truth, 2))
    assert len(compilations) <= 1


def test_only_the_last_programs_are_kept(monkeypatch):
    # A cache of its own, so that the other tests keep their programs.
    fresh = functools.lru_cache(**programs._program.cache_parameters())
    monkeypatch.setattr(programs, "_program", fresh(programs._program.__wrapped__))

    def size(array):
        return array.size

    first = weakref.ref(programs.compiled(size, np.zeros(1)).__wrapped__)
    assert programs.compiled(size, np.ones(1))(np.ones(1)) == 1
    kept = programs._program.cache_info().maxsize
    for length in range(kept):
        programs.compiled(size, np.zeros(length + 2))
    gc.collect()
    assert first() is None


def test_an_interrupt_ends_the_compiled_loops(monkeypatch, request):
    # A shell ignores the signal in its background jobs.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    asked, interrupted = [], threading.Event()

    class Cancelled(set):
        def __contains__(self, ticket):
            asked.append(ticket)
            if len(asked) == 1:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                interrupted.wait(10)
            return super().__contains__(ticket)

        def add(self, ticket):
            super().add(ticket)
            interrupted.set()

    monkeypatch.setattr(programs, "_cancelled", Cancelled())
    monkeypatch.setattr(cover_member, "LONG_RUN", 0)
    cover, y = jr.knn_cover(X), few_labels(TRUTH, 6)
    with pytest.raises(KeyboardInterrupt):
        jr.InfoRegClassifier().fit(None, y, cover)
    n_interrupted = len(asked)
    assert np.mean(jr.InfoRegClassifier().fit_predict(None, y, cover) == TRUTH) > 0.85
    assert n_interrupted < 10 < 80 < len(asked)
