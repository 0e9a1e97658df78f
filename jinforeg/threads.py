"""Share host work among threads, each with a BLAS of one thread.

BLAS's own threads wait for each other in every small product, which takes ten times as long once
anything else, such as a compilation, wants a core.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from jinforeg.numerics import float_type
from jinforeg.progress import result_of

# More would only queue for Python's lock.
MAX_THREADS = 8

_lock, _worker = threading.Lock(), threading.local()
_holders: list[tuple[Any, int]] = []  # the one limit and the threads before it, for each holder


@contextlib.contextmanager
def one_blas_thread() -> Iterator[int]:
    """Limit BLAS until the last holder in any thread leaves. Yields the threads that it had."""
    with _lock:
        if _holders:
            held = _holders[0]
        else:
            n_threads = max((library["num_threads"] for library in _blas().info()), default=1)
            held = _blas().limit(limits=1), n_threads
        _holders.append(held)
    try:
        yield held[1]
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                held[0].restore_original_limits()


def in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`function` of each item, on as many threads as BLAS would have used."""
    with one_blas_thread() as n_threads:
        if min(n_threads, len(items)) < 2:
            return [function(item) for item in items]
        stop = threading.Event()
        remember = functools.partial(setattr, _worker, "stop", stop)
        pool = ThreadPoolExecutor(min(n_threads, MAX_THREADS), initializer=remember)
        try:
            futures = [pool.submit(as_here(function), item) for item in items]
            return [result_of(future) for future in futures]
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def as_here(function: Callable) -> Callable:
    """`function` for another thread, with this one's precision and handling of overflow."""
    context, x64 = copy_context(), float_type() == np.float64

    def run(*arguments: Any) -> Any:
        with jax.enable_x64(x64):
            return context.run(function, *arguments)

    return run


def stop_if_interrupted() -> None:
    """End a worker whose caller has left. Ctrl-C itself reaches only the main thread."""
    if hasattr(_worker, "stop") and _worker.stop.is_set():
        raise CancelledError


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
