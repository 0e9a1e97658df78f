"""Eager solves run in chunks of bounded work, since Ctrl-C cannot stop a compiled call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jinforeg.checks import is_traced
from jinforeg.convex.core import Form, Inputs, Solution, resume, saved_size
from jinforeg.devices import on_cpu

# Array entries that the iterations of one call pass over. It takes about half a second.
CALL_WORK = {"cpu": 1 << 29, "accelerator": 1 << 34}
# What an iteration costs however small its arrays are, in the same unit.
ITERATION_OVERHEAD = {"cpu": 1 << 13, "accelerator": 1 << 22}
# Each call poses the problem again, which would be most of the work with fewer iterations.
LEAST_ITERATIONS = 32

# A small solve on a CPU spends most of its time compiling, at a fixed cost for each kernel. Sums
# in one piece make fewer kernels, but would lose digits on a large cover.
SMALL_POINTS = 1024
SMALL_OPTIONS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}


def under_jit() -> bool:
    """Whether calls are being staged, as they are under `jit` even if all arguments are known."""
    return is_traced(jax.device_put(0))


def entries(inputs: Inputs) -> int:
    """About how many array entries one iteration of a solve passes over."""
    own = sum(leaf.size for leaf in jax.tree.leaves(inputs.penalty))
    return inputs.cover.weight.size * inputs.evidence.shape[1] + own


def iterations_per_call(n_entries: int, cpu: bool, n_solves: int = 1) -> np.int32:
    """The work allowed to each of the `n_solves` in one call."""
    device = "cpu" if cpu else "accelerator"
    cost = n_solves * n_entries + ITERATION_OVERHEAD[device] * (n_solves if cpu else 1)
    return np.int32(max(CALL_WORK[device] // cost, LEAST_ITERATIONS))


def compiled(function: Callable, static: tuple[str, ...], inputs: Inputs, cpu: bool) -> Any:
    """`function` under `jit`, with the options that suit its size. Not for use under tracing."""
    return _compiled(function, static, cpu and len(inputs.cover.mass) <= SMALL_POINTS)


@functools.cache
def _compiled(function: Callable, static: tuple[str, ...], small: bool) -> Any:
    options: Any = SMALL_OPTIONS if small else None
    return jax.jit(function, static_argnames=static, compiler_options=options)


def in_chunks(inputs: Inputs, form: Form, saved: Any = None) -> tuple[Solution, Any]:
    """Solve, or go on from `saved`, until `tol` or `max_iter` is met. Returns `saved` anew."""
    cpu, mass, n_classes = on_cpu(), inputs.cover.mass, inputs.evidence.shape[1]
    if saved is None:
        saved = np.zeros(saved_size(inputs, form), mass.dtype)
    if inputs.start is None:  # So that solves with and without a start share a program.
        inputs = inputs._replace(start=np.zeros((len(mass), n_classes), mass.dtype))
    run, work = compiled(resume, ("form",), inputs, cpu), iterations_per_call(entries(inputs), cpu)
    while True:
        solution, saved, paused = run(inputs, saved, work, form)
        if not paused:
            return solution, saved
