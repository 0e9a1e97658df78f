"""The Naive, EM and EM+Prior models of Jin and Ghahramani on a maximum-entropy classifier."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jinforeg.checks import ConvergenceWarning, forbid_gradient, is_traced
from jinforeg.evidence import as_evidence, has_evidence
from jinforeg.models.linear import LinearModel
from jinforeg.padding import padded_size
from jinforeg.solvers.design import Design, Rotation, make_design, make_targets, training_features
from jinforeg.solvers.maxent_steps import Descent, alternate, anneal

# Most fits take 100 to 300 evaluations; nearly unregularised separable ones take thousands.
MAX_ITER = 20_000


class MaxEntFit(NamedTuple):
    """A fitted maximum-entropy model.

    `free_energy` includes the L2 penalty. For true EM, `trace` holds it after each iteration;
    under tracing its length is `max_iter` and the last value repeats. The direct fit keeps only
    the last value.
    """

    model: LinearModel
    free_energy: Any
    trace: Any
    n_iter: Any
    converged: Any


def fit_maxent(
    X: Any,
    y: Any,
    *,
    l2: Any = 1.0,
    method: str = "em",
    algorithm: str = "direct",
    n_classes: int | None = None,
    tol: float = 1e-9,
    max_iter: int = MAX_ITER,
) -> MaxEntFit:
    """Minimise `free_energy(q, log p(y|X), y) + l2 / 2 * |weights|^2` (Jin and Ghahramani, eq. 7).

    `method="naive"` keeps `q` at the evidence. `"em"` minimises over `q` too: that is the paper's
    EM model on candidate sets, and its EM+Prior model on unequal evidence. `algorithm="alternate"`
    is true EM; `"direct"` eliminates `q` and reaches EM's fixed points far sooner. On single labels
    all are scikit-learn's `LogisticRegression(C=1 / l2)`.

    `X`, `y` and `l2` may be traced by `jit` or `vmap`; a bad lane has `converged` false.

    >>> X = [[0.0], [1.0], [4.0], [5.0], [8.0], [9.0]]
    >>> sets = [[1, 0, 0], [1, 1, 0], [0, 1, 1], [1, 1, 0], [0, 1, 1], [0, 0, 1]]
    >>> fit_maxent(X, sets).model.proba(np.array([[0.0], [4.5], [9.0]])).argmax(axis=1).tolist()
    [0, 1, 2]
    """
    beta = final_beta(method)
    if algorithm not in _ALGORITHMS:
        raise ValueError(f"algorithm must be 'direct' or 'alternate', not {algorithm!r}.")
    if max_iter < 1:
        raise ValueError(f"max_iter must be at least 1, not {max_iter}.")
    check_l2(l2)
    X = X if is_traced(X) else training_features(X)
    y = check_evidence(y, n_classes, X.shape[0])
    solver = _ALGORITHMS[algorithm]
    if is_traced(X, y, l2):
        X = X if is_traced(X) else make_design(X, pad=False)
        return _fit_traced(X, y, l2, beta, tol, solver, n_classes, max_iter)

    design, rotation = make_design(X)
    descent = solver(design, make_targets(y, padded_size(len(y))), float(l2), beta, tol, max_iter)
    if is_traced(descent):  # Constants inside a user's jit.
        return _as_fit(descent, rotation)
    descent = jax.device_get(descent)
    warn_if_unconverged(descent)
    return _as_fit(descent._replace(trace=descent.trace[: descent.n_iter]), rotation)


def final_beta(method: str) -> float:
    """The exponent on `p` in the E-step of `method`."""
    if method not in ("em", "naive"):
        raise ValueError(f"method must be 'em' or 'naive', not {method!r}.")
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
    y = as_evidence(y, n_classes, n_rows=n_rows)
    if not has_evidence(y).any():
        raise ValueError("y has no labels: every row is unlabelled, or allows all classes equally.")
    return y


def warn_if_unconverged(descent: Descent) -> None:
    """Tell an eager caller that the iterations ran out."""
    if not descent.converged:
        message = f"The fit did not converge in {descent.n_iter} iterations. A larger l2 is easier."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


_ALGORITHMS: dict[str, Any] = {"direct": anneal, "alternate": alternate}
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
    design, rotation = X if isinstance(X, tuple) else make_design(X)
    targets = make_targets(as_evidence(y, n_classes), len(y))
    l2 = jnp.where((l2 > 0) & targets.weight.any(), l2, jnp.nan)
    return _as_fit(solver(design, targets, l2, beta, tol, max_iter), rotation)


def _as_fit(descent: Descent, rotation: Rotation) -> MaxEntFit:
    model = rotation.model(descent.coefficients)
    return MaxEntFit(model, descent.trace[-1], descent.trace, descent.n_iter, descent.converged)
