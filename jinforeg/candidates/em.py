"""Candidate-label EM for any JAX model and any optax optimiser."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from jinforeg.candidates.em_penalties import region_table
from jinforeg.candidates.em_steps import Inputs, Plan, advance, start, train
from jinforeg.candidates.maxent import check_evidence, final_beta
from jinforeg.checks import check_length, is_traced, refuse_rows
from jinforeg.covers.cover import Cover
from jinforeg.devices import pad_rows, padded_size
from jinforeg.numerics import float_type
from jinforeg.progress import progress_bar
from jinforeg.types import MatrixLike, Method

if TYPE_CHECKING:
    import optax

# Steps between looks at the progress and at divergence.
CHUNK_STEPS = 50


class EMFit(NamedTuple):
    """What `fit_em` trained.

    Attributes:
        params: The parameters, in the structure that was given.
        trace: The objective on each step's batch, before that step `(n_steps,)`.
    """

    params: Any
    trace: Any


def fit_em(
    apply: Callable[[Any, jax.Array], jax.Array],
    params: Any,
    X: MatrixLike,
    y: MatrixLike,
    optimizer: "optax.GradientTransformation",
    *,
    n_steps: int = 1000,
    batch_size: int | None = 256,
    method: Method = "em",
    l2: ArrayLike = 0.0,
    penalty: Cover | str | None = None,
    strength: ArrayLike = 1.0,
    seed: ArrayLike = 0,
    mesh: Mesh | None = None,
) -> EMFit:
    """Train `apply(params, x)`, which maps one row to `K` logits, on any evidence `y`.

    Each step is an E-step on a batch, then one optimiser step on eq. 7 of Jin and Ghahramani:

        (free_energy + l2 / 2 * |weights|^2) / (rows with evidence) + strength * penalty

    Weights are the leaves of `params` with two axes or more. `method="em"` starts from Naive and
    anneals. `penalty` lets rows without evidence shape the model (Szummer and Jaakkola, eq. 7): a
    cover of the rows adds `average_information`, and `"fisher"` adds `fisher_information`. It
    reaches its full strength when the annealing ends.

    Batches are drawn with replacement; `batch_size=None` takes all rows. `mesh` spreads the rows
    over its devices. `params`, `X`, `y`, `l2`, `strength` and `seed` may be traced. Calls with the
    same `apply` and `optimizer` objects share one compilation.

    Args:
        apply: Maps the parameters and one row to `K` logits.
        params: The parameters to start from, any pytree.
        X: Rows `(n, ...)` of any shape.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        optimizer: Any optax optimiser.
        n_steps: The optimiser steps to take.
        batch_size: Rows in a batch.
        method: `"em"` works out which candidate is true; `"naive"` trains on all alike.
        l2: The weight of the L2 penalty.
        penalty: A cover of the rows, `"fisher"` or `None`.
        strength: The weight of the penalty.
        seed: Seeds the batches.
        mesh: Devices to share the work. By default JAX's default device does it all.

    Returns:
        The trained parameters.

    >>> import optax
    >>> linear = lambda params, x: x @ params
    >>> X, sets = np.eye(3)[[0, 0, 1, 2]], [[1, 1, 0], [1, 0, 1], [0, 1, 0], [0, 0, 1]]
    >>> fit = fit_em(linear, np.zeros((3, 3)), X, sets, optax.adam(0.1), n_steps=100)
    >>> linear(fit.params, X).argmax(axis=1).tolist()
    [0, 0, 1, 2]
    """
    _check_settings(n_steps, batch_size, penalty, l2=l2, strength=strength)
    X, y = _checked_data(apply, params, X, y)
    n_rows = len(X)
    regions: Any = penalty if isinstance(penalty, Cover) else None
    if regions is not None:
        check_length("X", X.shape[:1], regions.n_rows)
        regions = regions if batch_size is None else region_table(regions)

    # Axes of our own are automatic ones, under which gathers work, whatever `mesh` has.
    mesh = None if mesh is None else Mesh(mesh.devices.ravel(), ("rows",))
    rows = None if mesh is None else NamedSharding(mesh, PartitionSpec("rows"))
    plan = Plan(apply, optimizer, n_steps, batch_size, penalty == "fisher", rows)
    problem = Inputs(X, y, n_rows, regions, strength, l2, final_beta(method), seed)
    if is_traced(params, problem, jax.device_put(0)):  # Inside jit even a constant is traced.
        state = train(plan, problem, params)
        return EMFit(state.params, state.trace)
    if mesh is None:
        return _fit_eagerly(plan, problem, params)
    with jax.set_mesh(mesh):
        return _fit_eagerly(plan, problem, jax.device_get(params))


def _check_settings(n_steps: int, batch_size: int | None, penalty: Any, **weights: Any) -> None:
    if n_steps < 1 or (batch_size is not None and batch_size < 1):
        raise ValueError(f"n_steps and batch_size must be positive, not {n_steps}, {batch_size}.")
    if not (penalty is None or isinstance(penalty, Cover) or str(penalty) == "fisher"):
        raise ValueError(f"penalty must be a cover, 'fisher' or None, not {penalty!r}.")
    for name, weight in weights.items():
        if not is_traced(weight) and (np.ndim(weight) or not 0 <= weight < np.inf):
            raise ValueError(f"{name} must be one finite number, zero or more, not {weight!r}.")


def _checked_data(apply: Callable[..., jax.Array], params: Any, X: Any, y: Any) -> tuple[Any, Any]:
    """Rows of any shape, with integers kept for embeddings, and evidence if `y` is known."""
    if scipy.sparse.issparse(X):
        raise ValueError("fit_em takes dense rows. fit_maxent takes sparse ones.")
    if not is_traced(X):
        X = np.asarray(X)
        X = X if X.dtype.kind in "iu" else X.astype(float_type(), copy=False)
        refuse_rows(~np.isfinite(X).reshape(len(X), -1).all(axis=1), "X contains NaN or infinity")
    logits = jax.eval_shape(apply, params, jax.ShapeDtypeStruct(X.shape[1:], X.dtype))
    if logits.ndim != 1 or logits.size < 2:
        raise ValueError(f"apply must map one row to K logits, not to shape {logits.shape}.")
    return X, check_evidence(y, logits.size, len(X))


def _fit_eagerly(plan: Plan, problem: Inputs, params: Any) -> EMFit:
    n_devices = plan.rows.num_devices if plan.rows else 1
    size = -(-padded_size(problem.n_rows) // n_devices) * n_devices
    X = problem.X[np.minimum(np.arange(size), problem.n_rows - 1)]  # Zero rows could give NaN.
    X, y = jax.device_put((X, pad_rows(problem.y.astype(float_type()), size)), plan.rows)
    problem = problem._replace(X=X, y=y, regions=jax.device_put(problem.regions))
    state = start(plan, problem, params)
    with progress_bar(plan.n_steps, "EM") as bar:
        for first in range(0, plan.n_steps, CHUNK_STEPS):
            last = min(first + CHUNK_STEPS, plan.n_steps)
            state = advance(plan, problem, state, first, last)
            if not is_traced(state) and not np.isfinite(np.asarray(state.trace)[last - 1]):
                raise FloatingPointError(
                    f"Training diverged by step {last}. Lower the learning rate, or standardise X."
                )
            bar.update(last - first)
    fit = EMFit(state.params, state.trace)
    return fit if is_traced(fit) else jax.device_get(fit)
