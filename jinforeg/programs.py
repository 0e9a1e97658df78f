"""Compiled programs of the estimators: a bounded number are kept, and long ones can be stopped."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jinforeg import devices
from jinforeg.numerics import float_type
from jinforeg.progress import result_of
from jinforeg.threads import as_here

# Each holds tens of megabytes and about a thousand memory maps.
MAX_PROGRAMS = 24

_tickets, _cancelled = itertools.count(), set[int]()


def compiled(function: Callable, *arguments: Any, **static: Any) -> Callable:
    """`function` compiled for the shapes of `arguments`. The least recently used are freed."""
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple((np.shape(leaf), str(getattr(leaf, "dtype", ""))) for leaf in leaves)
    return _program(function, tuple(static.items()), structure, shapes, float_type())


@functools.lru_cache(MAX_PROGRAMS)
def _program(function: Callable, static: tuple, *shapes: Any) -> Callable:
    # A GPU adds scattered terms in any order unless told not to; equal fits should be equal.
    options = {"xla_gpu_deterministic_ops": True} if devices.platform() == "gpu" else None

    # JAX keeps a program as long as its function lives, so each gets a function of its own.
    def own(*arguments: Any) -> Any:
        return function(*arguments, **dict(static))

    own.__name__ = function.__name__
    return jax.jit(own, compiler_options=options)


def on_default_device(function: Callable, *arguments: Any, **static: Any) -> Any:
    """Call `function` in NumPy on a CPU or for sparse features, and else as one program."""
    if devices.on_cpu() or any(map(scipy.sparse.issparse, jax.tree.leaves(arguments))):
        on_host = jax.tree.map(
            lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, arguments
        )
        return function(*on_host, **static)
    arguments = jax.device_put(arguments)
    return compiled(function, *arguments, **static)(*arguments)


@contextlib.contextmanager
def in_background(call: Callable[[], Any]) -> Iterator[Future]:
    """Run `call` in a thread at the caller's precision, and wait for it at the end of the block."""
    with ThreadPoolExecutor(1) as pool:
        yield (future := pool.submit(as_here(call)))
        result_of(future)


def stoppable(call: Callable[[Any], Any]) -> Any:
    """`call(ticket)`, whose compiled loops ask `still_wanted(ticket)`, so that Ctrl-C ends them."""
    ticket = next(_tickets)
    # Python handles signals only in the main thread, and not while it is inside a program.
    with in_background(lambda: call(np.int32(ticket))) as future:
        try:
            return result_of(future)
        except KeyboardInterrupt:
            _cancelled.add(ticket)
            raise


def still_wanted(ticket: Any, step: jax.Array) -> Any:
    """False once the call that holds `ticket` is interrupted. Without a ticket, it asks nothing."""
    if ticket is None:
        return True
    answer = jax.ShapeDtypeStruct((), bool)
    return jax.pure_callback(lambda t, _: np.bool_(int(t) not in _cancelled), answer, ticket, step)
