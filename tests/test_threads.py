import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from jinforeg.covers.neighbours import NeighbourSearch
from jinforeg.threads import in_threads, one_blas_thread, stop_if_interrupted


def blas_threads():
    return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]


@pytest.fixture(autouse=True)
def two_threads():
    with threadpool_limits(2, user_api="blas"):
        if 2 not in blas_threads():
            pytest.skip("This BLAS has no threads to share.")
        yield


def test_overlapping_limits_leave_blas_as_it_was():
    before, first, second = blas_threads(), one_blas_thread(), one_blas_thread()
    assert first.__enter__() == second.__enter__() == 2
    first.__exit__(None, None, None)
    assert 1 in blas_threads()
    second.__exit__(None, None, None)
    assert blas_threads() == before


def test_an_interruption_stops_the_other_workers():
    started, finished = threading.Event(), []

    def work(item):
        if item == 0:
            started.wait(10)
            raise KeyboardInterrupt
        started.set()
        for _ in range(1000):
            stop_if_interrupted()
            threading.Event().wait(0.01)
        finished.append(item)

    with pytest.raises(KeyboardInterrupt):
        in_threads(work, range(3))
    assert not finished


def test_threads_change_no_neighbour():
    X = np.random.default_rng(0).normal(size=(3000, 10))
    found = NeighbourSearch(X).among_points(5)
    with threadpool_limits(1, user_api="blas"):
        np.testing.assert_array_equal(NeighbourSearch(X).among_points(5), found)
