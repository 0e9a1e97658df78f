"""The Naive, EM and EM+Prior models of Jin and Ghahramani on a maximum-entropy classifier."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jinforeg.candidates.design import Design, Rotation, make_targets
from jinforeg.candidates.linear import LinearModel
from jinforeg.candidates.maxent_steps import Descent, alternate, anneal
from jinforeg.checks import check_choice, check_count, forbid_gradient, is_traced
from jinforeg.devices import pad_rows, padded_size
from jinforeg.evidence import as_evidence, require_labels
from jinforeg.features.checking import training_features
from jinforeg.features.rows import Features
from jinforeg.numerics import float_type
from jinforeg.progress import elapsed_time, report_convergence
from jinforeg.types import MatrixLike, Method

# Most fits take 100 to 300 evaluations; nearly unregularised separable ones take thousands.
MAX_ITER = 20_000
Algorithm = Literal["direct", "alternate"]


class MaxEntFit(NamedTuple):
    """A fitted maximum-entropy model.

    Attributes:
        model: The weights and the bias.
        free_energy: Its objective, with the L2 penalty.
        trace: For true EM, the objective after each iteration; under tracing its length is
            `max_iter` and the last value repeats. The direct fit keeps only the last value.
        n_iter: Evaluations of the objective, or iterations of true EM.
        converged: Whether the stopping rule was met.
    """

    model: LinearModel
    free_energy: Any
    trace: Any
    n_iter: Any
    converged: Any


def fit_maxent(
    X: MatrixLike,
    y: MatrixLike,
    *,
    l2: float | jax.Array = 1.0,
    method: Method = "em",
    algorithm: Algorithm = "direct",
    n_classes: int | None = None,
    tol: float = 1e-9,
    max_iter: int = MAX_ITER,
) -> MaxEntFit:
    """Minimise `free_energy(q, log p(y|X), y) + l2 / 2 * |weights|^2` (Jin and Ghahramani, eq. 7).

    On single labels this is scikit-learn's `LogisticRegression` with `C = 1 / l2`, or with
    `C = 2 / l2` for two classes, where that keeps one weight vector instead of two. `X`, `y` and
    `l2` may be traced by `jit` or `vmap`; a bad lane has `converged` false.

    Args:
        X: Features `(n, d)`, dense or SciPy sparse.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        l2: The positive weight of the penalty.
        method: `"naive"` keeps `q` at the evidence. `"em"` minimises over `q` too: the paper's EM
            model on candidate sets, and its EM+Prior model on unequal evidence.
        algorithm: `"alternate"` is true EM; `"direct"` eliminates `q` and reaches EM's fixed points
            far sooner.
        n_classes: `K`, if `y` is a traced label vector or its last class has no label.
        tol: The tolerance, relative to the objective.
        max_iter: The most steps to take.

    Returns:
        The model, and how it was reached.

    >>> X = [[0.0], [1.0], [4.0], [5.0], [8.0], [9.0]]
    >>> sets = [[1, 0, 0], [1, 1, 0], [0, 1, 1], [1, 1, 0], [0, 1, 1], [0, 0, 1]]
    >>> fit_maxent(X, sets).model.proba(np.array([[0.0], [4.5], [9.0]])).argmax(axis=1).tolist()
    [0, 1, 2]
    """
    beta = final_beta(method)
    check_choice("algorithm", algorithm, Algorithm)
    check_count("max_iter", max_iter)
    check_l2(l2)
    X = X if is_traced(X) else training_features(X)
    y = check_evidence(y, n_classes, np.shape(X)[0])
    solver: Any = anneal if algorithm == "direct" else alternate
    if is_traced(X, y, l2):
        X = X if is_traced(X) else _on_device(X, np.shape(X)[0])
        return _fit_traced(X, y, l2, beta, tol, solver, n_classes, max_iter)

    size = padded_size(len(y))
    (design, rotation), targets = _on_device(X, size), make_targets(pad_rows(y, size))
    with elapsed_time("fit_maxent"):
        descent = _solved(solver, design, targets, float(l2), beta, tol, max_iter)
        if is_traced(descent):  # Constants inside a user's jit.
            return _as_fit(descent, rotation)
        descent = jax.device_get(descent)
    report_convergence(descent.converged, UNCONVERGED)
    return _as_fit(descent._replace(trace=descent.trace[: descent.n_iter]), rotation)


def final_beta(method: Method) -> float:
    """The exponent on `p` in the E-step of `method`."""
    check_choice("method", method, Method)
    return float(method == "em")


def check_l2(l2: Any) -> None:
    """Refuse a weight without which separable data has no optimum."""
    if not is_traced(l2) and (np.ndim(l2) or not 0 < l2 < np.inf):
        raise ValueError(f"l2 must be one positive, finite number, not {l2!r}.")


def check_evidence(y: Any, n_classes: int | None, n_rows: int) -> Any:
    """The evidence matrix of `y`. A traced `y` only has its shape checked."""
    if is_traced(y):
        jax.eval_shape(partial(as_evidence, n_classes=n_classes, n_rows=n_rows), y)
        return y
    return require_labels(as_evidence(y, n_classes, n_rows=n_rows))


UNCONVERGED = "The fit did not converge in its iterations. A larger l2 is easier."
_NO_GRADIENT = "fit_maxent has no gradient. Differentiate candidate_log_likelihood at its result."


@partial(jax.jit, static_argnames=("solver", "n_classes", "max_iter"))
def _fit_traced(
    X: jax.Array | tuple[Design, Rotation],
    y: jax.Array,
    l2: jax.Array,
    beta: float,
    tol: float,
    solver: Callable[..., Descent],
    n_classes: int | None,
    max_iter: int,
) -> MaxEntFit:
    """One program for everything, so that a user's bare `vmap` compiles once."""
    X, y, l2 = forbid_gradient((X, y, l2), _NO_GRADIENT)
    if not isinstance(X, tuple):
        rotation = Rotation.of(X := X.astype(float_type()))
        X = rotation.design(X), rotation
    (design, rotation), targets = X, make_targets(as_evidence(y, n_classes))
    l2 = jnp.where((l2 > 0) & targets.weight.any(), l2, jnp.nan)
    return _as_fit(solver(design, targets, l2, beta, tol, max_iter), rotation)


@partial(jax.jit, static_argnums=(0, 6))
def _solved(solver: Callable[..., Descent], *arguments: Any) -> Descent:
    return solver(*arguments)


def _on_device(X: Features, n_rows: int) -> tuple[Design, Rotation]:
    rotation = Rotation.of(X)
    return rotation.design(X).on_device(n_rows), rotation


def _as_fit(descent: Descent, rotation: Rotation) -> MaxEntFit:
    model = rotation.model(descent.coefficients)
    return MaxEntFit(model, descent.trace[-1], descent.trace, descent.n_iter, descent.converged)
