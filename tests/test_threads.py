"""Fits share BLAS with their caller, and leave it as they found it."""

import itertools
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from jinforeg import PartialLabelClassifier, threads


def in_a_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


@pytest.fixture
def blas():
    """Every BLAS at two threads, which are set from a thread that ends.

    threadpoolctl lets only one living thread set a limit that holds for the whole process.
    """
    import faiss  # noqa: F401  Its BLAS has a limit for each thread, as MKL has.

    threads._blas.cache_clear()
    controller = ThreadpoolController().select(user_api="blas")
    limit = in_a_thread(lambda: controller.limit(limits=2))
    yield controller
    in_a_thread(limit.restore_original_limits)


def counts(blas):
    return [library["num_threads"] for library in blas.info()]


def test_fits_in_threads_leave_blas_as_it_was(blas):
    rows = np.random.default_rng(0).random((3000, 3))
    y, before = (rows[:, 0] > 0.5) * 1, counts(blas)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(PartialLabelClassifier(model="linear").fit, rows[:500], y[:500])
        # The longer fit starts while the first holds its limit.
        while counts(blas) == before and not first.done():
            wait([first], timeout=0.001)
        PartialLabelClassifier().fit(rows, y)
        first.result()
        assert counts(blas) == before


@pytest.mark.parametrize("leaving", list(itertools.permutations(range(3))))
def test_holders_may_leave_in_any_order(blas, leaving):
    pools = [ThreadPoolExecutor(1) for _ in leaving]
    holders = [threads.one_blas_thread() for _ in leaving]
    own = blas.select(threading_layer="openmp")
    for pool in pools:
        pool.submit(own.limit, limits=2).result()
    for pool, holder in zip(pools, holders, strict=True):
        assert pool.submit(holder.__enter__).result() == 2
        assert set(pool.submit(counts, blas).result()) == {1}
    for i in leaving:
        pools[i].submit(holders[i].__exit__, None, None, None).result()
    assert {n for pool in pools for n in pool.submit(counts, blas).result()} == {2}
    for pool in pools:
        pool.shutdown()


def test_a_finished_fit_lets_other_threads_set_limits(blas):
    threads.in_threads(abs, [1, 2])

    def limited():
        with blas.limit(limits=1):
            return counts(blas)

    assert set(in_a_thread(limited)) == {1}
