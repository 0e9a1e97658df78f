"""Candidate-label EM for any JAX model and any optax optimiser."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from jinforeg.candidates.em_checks import checked_classes
from jinforeg.candidates.em_data import checked_rows, given_batches, mapped_batches, uploaded
from jinforeg.candidates.em_loop import Watch, joined, run_eagerly, run_traced
from jinforeg.candidates.em_models import PyTree, read_model
from jinforeg.candidates.em_regions import RegionTable, region_table
from jinforeg.candidates.em_result import Checkpoint, EMFit, as_fit
from jinforeg.candidates.em_steps import Augment, Batch, Carry, Origin, Plan, Rows, Settings, start
from jinforeg.candidates.maxent import check_evidence, final_beta
from jinforeg.checks import check_count, check_length, is_traced
from jinforeg.covers.cover import Cover
from jinforeg.evidence import has_evidence
from jinforeg.types import MatrixLike, Method

if TYPE_CHECKING:
    import optax


def fit_em(
    apply: Callable[..., jax.Array | tuple[jax.Array, PyTree]] | None,
    params: PyTree,
    X: MatrixLike | Iterable[tuple[ArrayLike, MatrixLike]],
    y: MatrixLike | None,
    optimizer: "optax.GradientTransformation",
    *,
    state: PyTree = None,
    batched: bool = False,
    n_steps: int = 1000,
    batch_size: int | None = 256,
    method: Method = "em",
    l2: ArrayLike = 0.0,
    penalty: Cover | Literal["fisher", "views"] | None = None,
    strength: ArrayLike | None = None,
    augment: Augment | None = None,
    callback: Callable[[EMFit], bool | None] | None = None,
    callback_every: int = 100,
    resume: EMFit | Checkpoint | None = None,
    seed: ArrayLike = 0,
    mesh: Mesh | None = None,
) -> EMFit:
    """Train a Flax NNX model, an Equinox model or any `apply(params, x)` on any evidence `y`.

    Each step is an E-step on a batch, then one optimiser step on eq. 7 of Jin and Ghahramani:

        (free_energy + l2 / 2 * |weights|^2) / (rows with evidence) + strength * penalty

    Weights are the trained arrays with two axes or more. `method="em"` starts from Naive and
    anneals. `penalty` lets rows without evidence shape the model (Szummer and Jaakkola, eq. 7),
    and rises to its full strength after the annealing.

    On arrays and without a callback, `params`, `state`, `X`, `y`, `l2`, `strength` and `seed` may
    be traced. Calls with the same `apply`, `augment` and `optimizer` objects share a compilation.

    Args:
        apply: `None` calls the model `params` as its library does. Else `apply(params, x)` maps one
            row to `K` logits. If it has an argument `key`, it gets a fresh key in every call.
        params: The model, or any pytree of parameters, to start from. It is not changed.
        X: Rows `(n, ...)` of any shape; a `numpy.memmap` is read batch by batch. Or, with
            `y=None`, an iterable of `(X, y)` batches, which is repeated if it can be.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        optimizer: Any optax optimiser.
        state: State kept beside the model, such as batch statistics. `apply` then takes an
            argument `state`, and returns the logits and the new state.
        batched: `apply` takes a batch `(rows, ...)` and returns `(rows, K)` logits.
        n_steps: The optimiser steps to take, counting those before `resume`.
        batch_size: Rows in a batch, drawn with replacement from an array. `None` takes all.
        method: `"em"` works out which candidate is true; `"naive"` trains on all alike.
        l2: The weight of the L2 penalty.
        penalty: A cover of the rows adds `average_information`, `"fisher"` adds
            `fisher_information`, and `"views"` adds `view_information` of two views of each row.
        strength: The weight of the penalty. By default the penalty counts as a share of all the
            information that the model has, which has no unit and does not favour a flat model.
        augment: `augment(key, x)` makes a random view of one row. The model trains on views.
        callback: Gets the fit so far, and stops the run by returning `True`.
        callback_every: The steps between calls of `callback`, which also gets the last step.
        resume: A fit, or its `checkpoint`, to go on from. Repeat the other arguments.
        seed: Seeds the batches, the views and the keys.
        mesh: Devices to share the rows. By default JAX's default device does it all.

    Returns:
        The trained parameters or model, the state, and the objective at each step.

    >>> import optax
    >>> linear = lambda params, x: x @ params
    >>> X, sets = np.eye(3)[[0, 0, 1, 2]], [[1, 1, 0], [1, 0, 1], [0, 1, 0], [0, 0, 1]]
    >>> fit = fit_em(linear, np.zeros((3, 3)), X, sets, optax.adam(0.1), n_steps=100)
    >>> linear(fit.params, X).argmax(axis=1).tolist()
    [0, 0, 1, 2]
    """
    _check_numbers(n_steps, batch_size, callback_every, l2=l2, strength=strength)
    model, weights, carried = read_model(apply, params, state, batched)
    mesh = None if mesh is None else _automatic(mesh)
    sharding = None if mesh is None else NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    plan = Plan(model, optimizer, batch_size, _kind(penalty, augment), augment, sharding)
    past = resume.checkpoint if isinstance(resume, EMFit) else resume
    origin = Origin(weights, carried, None if past is None else past.arrays)
    steps = range(0 if past is None else len(past.trace), n_steps)
    if not steps:
        raise ValueError(f"n_steps counts the {steps.start} steps before resume, so must be more.")
    horizon = n_steps if past is None else past.horizon
    settings = Settings(strength, l2, final_beta(method), seed, horizon)
    # Inside jit even a constant is traced.
    traced = is_traced(origin, settings, None if y is None else (X, y), penalty, jax.device_put(0))
    if traced and (y is None or callback is not None):
        raise ValueError("A callback or an iterable of batches needs fit_em outside jit and vmap.")

    def result(carry: Carry, trace: Any) -> EMFit:
        return as_fit(model, carry, trace if past is None else joined([past.trace, trace]), horizon)

    def report(carry: Carry, trace: Any) -> bool:
        answer = callback(result(carry, trace)) if callback else None
        # A callback that returns its score must not end the run.
        return bool(answer) if getattr(answer, "dtype", None) == np.bool else answer is True

    n_classes = partial(checked_classes, plan, weights, carried)
    if y is None:
        _check_without_rows(penalty, l2)
        batches = given_batches(X, steps.start, n_classes)
    else:
        lazy = isinstance(X, np.memmap) and batch_size is not None and not traced
        rows: Any = X if lazy else checked_rows(X)
        K = n_classes(checked_rows(rows[:1]) if lazy else rows, batch_size or len(rows))
        evidence = check_evidence(y, K, len(rows))
        settings = settings._replace(regions=_regions(penalty, len(rows), batch_size))
        if traced:
            return result(*run_traced(plan, settings, rows, evidence, origin, K, steps))
        settings = settings._replace(n_labelled=int(has_evidence(evidence).sum()))

    with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
        settings = settings._replace(regions=jax.device_put(settings.regions))
        source: Rows | Iterator[Batch]
        if y is None:
            source = batches
        elif lazy:
            source = mapped_batches(plan, settings, rows, evidence, steps.start)
        else:
            source = uploaded(plan, rows, evidence)
        carry = start(optimizer, origin if mesh is None else jax.device_get(origin))
        watch = None if callback is None else Watch(report, callback_every)
        carry, trace = run_eagerly(plan, settings, source, carry, steps, watch)
    return result(carry, trace)


def _check_numbers(n_steps: int, batch_size: int | None, every: int, **weights: Any) -> None:
    check_count("n_steps", n_steps)
    check_count("batch_size", 1 if batch_size is None else batch_size)
    check_count("callback_every", every)
    for name, weight in weights.items():
        if is_traced(weight) or (name == "strength" and weight is None):
            continue
        if np.ndim(weight) or not 0 <= weight < np.inf:
            raise ValueError(f"{name} must be one finite number, zero or more, not {weight!r}.")


def _kind(penalty: Any, augment: Augment | None) -> Any:
    if isinstance(penalty, Cover):
        return "cover"
    if penalty is not None and str(penalty) not in ("fisher", "views"):
        raise ValueError(f"penalty must be a cover, 'fisher', 'views' or None, not {penalty!r}.")
    if penalty == "views" and augment is None:
        raise ValueError("penalty='views' needs augment(key, x), which makes the views.")
    return penalty


def _check_without_rows(penalty: Any, l2: Any) -> None:
    if isinstance(penalty, Cover):
        raise ValueError("A cover needs X as an array or a memory map, to look up its rows.")
    if l2 != 0:
        raise ValueError(
            "l2 is divided by the rows with evidence, which an iterable does not tell. "
            "Decay the weights in the optimiser, as optax.adamw does."
        )


def _regions(penalty: Any, n_rows: int, batch_size: int | None) -> Cover | RegionTable | None:
    if not isinstance(penalty, Cover):
        return None
    check_length("X", (n_rows,), penalty.n_rows)
    return penalty if batch_size is None else region_table(penalty)


def _automatic(mesh: Mesh) -> Mesh:
    """`mesh` with automatic axes, under which gathers work."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
