"""Drive `fit_em`'s steps: in one program under tracing, else in short runs from the host."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from sklearn.exceptions import ConvergenceWarning

from jinforeg.candidates.em_data import traced_rows
from jinforeg.candidates.em_steps import (
    Batch,
    Carry,
    Origin,
    Plan,
    Rows,
    Settings,
    advance,
    start,
    take_step,
)
from jinforeg.checks import is_traced
from jinforeg.evidence import as_evidence, has_evidence, require_labels
from jinforeg.numerics import float_type
from jinforeg.progress import progress_bar

# The host looks at progress, divergence and Ctrl-C after this many steps or seconds at the latest.
CHUNK_STEPS = 50
CHUNK_SECONDS = 0.25


class Watch(NamedTuple):
    """A function of the carry and the trace that says whether to stop, and how often to ask."""

    report: Callable[[Carry, Any], bool]
    every: int


@partial(jax.jit, static_argnames=("plan", "n_classes", "steps"))
def run_traced(
    plan: Plan,
    settings: Settings,
    X: jax.Array,
    y: jax.Array,
    origin: Origin,
    n_classes: int,
    steps: range,
) -> tuple[Carry, jax.Array]:
    """Every step in one program. A lane with bad evidence or weights comes out NaN."""

    def run(settings: Settings, X: jax.Array, y: jax.Array, origin: Origin) -> Any:
        evidence = as_evidence(y, n_classes)
        n_labelled = has_evidence(evidence).sum()
        valid = (n_labelled > 0) & (settings.l2 >= 0) & ~jnp.isnan(evidence).any()
        valid &= settings.strength is None or settings.strength >= 0
        rows = traced_rows(plan, X, jnp.where(valid, evidence, jnp.nan))
        settings, carry = settings._replace(n_labelled=n_labelled), start(plan.optimizer, origin)
        return advance(plan, settings, rows, carry, steps.start, len(steps), len(steps))

    if jax.sharding.get_abstract_mesh().explicit_axes:  # Gathers need automatic axes.
        run = jax.sharding.auto_axes(run, out_sharding=PartitionSpec())
    return run(settings, X, y, origin)


def run_eagerly(
    plan: Plan,
    settings: Settings,
    source: Rows | Iterator[Batch],
    carry: Carry,
    steps: range,
    watch: Watch | None,
) -> tuple[Carry, Any]:
    """The carry and the trace after `steps`, or once `watch` says so or the batches end."""
    step, chunk = steps.start, 1
    parts: list[Any] = []
    saw_labels = isinstance(source, Rows) or step > 0
    with progress_bar(len(steps), "EM") as bar:
        while step < steps.stop:
            due = (step // watch.every + 1) * watch.every if watch else steps.stop
            pause = min(due, steps.stop)
            count, began = min(chunk, pause - step), perf_counter()
            if isinstance(source, Rows):
                carry, values = advance(plan, settings, source, carry, step, count, CHUNK_STEPS)
            else:
                values = []
                for index, batch in enumerate(islice(source, count), step):
                    carry, value = take_step(plan, settings, batch, carry, index)
                    saw_labels = saw_labels or batch.evidence.any()
                    values.append(value)
            parts.append(_finite(values, step)[:count])
            step += len(parts[-1])
            bar.update(len(parts[-1]))
            if len(parts[-1]) < count:
                message = f"The batches ended after {step} of {steps.stop} steps. {_TOO_FEW}"
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
                break
            chunk = _next_chunk(plan, count, perf_counter() - began)
            if watch and step == pause:
                parts = [joined(parts)]
                if watch.report(carry, parts[0]):
                    break
    require_labels(np.asarray(saw_labels))
    return carry, joined(parts)


def joined(traces: list[Any]) -> Any:
    """The traces end to end, on the host unless they are traced."""
    return jnp.concatenate(traces) if is_traced(traces) else np.concatenate(traces)


_TOO_FEW = "Lower n_steps, or pass something that can be iterated again, such as a list."


def _finite(values: Any, first: int) -> Any:
    if is_traced(values):  # The model closes over a tracer.
        return jnp.asarray(values)
    values = np.asarray(jax.device_get(values), float_type())
    if not np.isfinite(values).all():
        step = first + int(np.isfinite(values).argmin()) + 1
        raise FloatingPointError(
            f"Training diverged by step {step}. Lower the learning rate, or standardise X."
        )
    return values


def _next_chunk(plan: Plan, count: int, seconds: float) -> int:
    if plan.rows is not None and not plan.rows.is_fully_addressable:
        return 1  # Every process must make the same calls, whatever its clock says.
    return int(np.clip(count * CHUNK_SECONDS / max(seconds, 1e-6), 1, CHUNK_STEPS))
