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
_widths: list[int] = []  # for each holder of the limit, the threads that BLAS had before any


@contextlib.contextmanager
def one_blas_thread() -> Iterator[int]:
    """Limit BLAS to one thread. Yields the threads that it had.

    A library's limit may hold for one thread or for the process. Both end as they began if each
    holder restores, in its own thread, only what it changed itself.
    """
    with contextlib.ExitStack() as held:
        with _lock:
            counts = {library.filepath: library.num_threads for library in _blas().lib_controllers}
            if wide := [path for path, count in counts.items() if count > 1]:
                held.enter_context(_blas().select(filepath=wide).limit(limits=1))
            _widths.append(width := max([1, *counts.values(), *_widths]))
        held.callback(_widths.remove, width)
        yield width


def in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`function` of each item, on as many threads as BLAS would have used."""
    with one_blas_thread() as n_threads:
        if min(n_threads, len(items)) < 2:
            return [function(item) for item in items]
        stop = threading.Event()
        remember = functools.partial(setattr, _worker, "stop", stop)
        pool = ThreadPoolExecutor(min(n_threads, MAX_THREADS), initializer=remember)
        try:
            futures = [pool.submit(as_here(one_blas_thread()(function)), item) for item in items]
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
