"""`solve`: the optimum of Szummer and Jaakkola's convex problem on a cover."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jinforeg.checks import UnreachedWarning, check_choice, forbid_gradient, is_traced, refuse_rows
from jinforeg.convex.chunks import in_chunks, under_jit
from jinforeg.convex.closures import as_closure
from jinforeg.convex.constraints import unequal_weights
from jinforeg.convex.core import Form, Inputs, Solution, Solver, on_rows, solve_points
from jinforeg.convex.penalty import Penalty
from jinforeg.convex.phases import METHODS
from jinforeg.covers.cover import Cover
from jinforeg.devices import pad_rows, padded_size
from jinforeg.evidence import as_evidence, has_evidence, require_labels
from jinforeg.numerics import normalised
from jinforeg.progress import elapsed_time, report_convergence
from jinforeg.types import Constraint, Criterion, MatrixLike

DEFAULT_MAX_ITER = {"average": 200, "minimax": 1000, "jaxopt": 50_000}
# A third of what the tie-break costs.
MINIMAX_TOL = 1e-4
# It leaves `probs` within 3e-4. A gradient method pays for each further digit.
JAXOPT_TOL = 1e-5


def solve(
    cover: Cover,
    y: MatrixLike,
    *,
    criterion: Criterion = "average",
    constraint: Constraint = "fixed",
    b: ArrayLike = 0.0,
    strength: ArrayLike = 1.0,
    n_classes: int | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    penalty: Callable[[jax.Array], ArrayLike] | None = None,
    solver: Solver = "newton",
    start: ArrayLike | None = None,
) -> Solution:
    """Minimise the information on a cover, subject to the labels (Szummer and Jaakkola).

    Called eagerly, bad arguments raise and a failure to converge warns. Under `jit` or `vmap`,
    either makes `converged` false. Average solutions are differentiable.

    Args:
        cover: The regions over `n` rows, such as `knn_cover(X)`.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        criterion: `"average"` (eq. 5) or `"minimax"` (eq. 3).
        constraint: `"fixed"` gives each labelled row mass `1 - b` on its label or inside its set.
            `"expected"` keeps the mean of that mass at `1 - b` or more. `"likelihood"` minimises
            the mean negative log-likelihood plus `strength` times the criterion (eq. 7); it takes
            any prior, and ignores `b`.
        b: The label noise, in `[0, 0.5)`.
        strength: The weight of the criterion beside the likelihood. Only `"likelihood"` uses it.
        n_classes: `K`, if `y` is a traced label vector or its last class has no label.
        tol: Relative to the objective. The default leaves `probs` within 2e-3 of the optimum.
        max_iter: The most steps: by default 200, or 1,000 for minimax and 50,000 for jaxopt.
        penalty: A smooth convex function of the probabilities `(n, K)`, which is added to the
            objective. The solution has gradients in the arrays that it closes over.
        solver: `"newton"`, or `"jaxopt"` for projected gradient on the average criterion.
        start: Probabilities to start from `(n, K)`. They need not meet the constraint.

    Returns:
        The optimum, with its certificate.

    >>> from jinforeg import knn_cover
    >>> solution = solve(knn_cover([[0.0], [1.0], [2.1], [3.3]], k=1), [0, -1, -1, 1], b=0.05)
    >>> solution.probs.argmax(axis=1).tolist(), bool(solution.converged)
    ([0, 0, 1, 1], True)
    """
    settings = criterion, constraint, b, strength, n_classes, tol, max_iter, penalty, solver
    inputs, form = pose(cover, y, *settings)
    if start is not None:
        inputs = inputs._replace(start=start_on_points(cover, start, inputs.evidence.shape[1]))
    if is_traced(inputs, cover.rows) or under_jit():
        return on_rows(solve_points(inputs, form), cover.rows.point)
    with elapsed_time("solve"):
        solution = on_rows(in_chunks(inputs, form)[0], cover.rows.point)
    _report(solution, constraint, penalty is not None)
    return solution


def pose(
    cover: Cover,
    y: MatrixLike,
    criterion: Criterion,
    constraint: Constraint,
    b: Any,
    strength: Any,
    n_classes: int | None,
    tol: float | None,
    max_iter: int | None,
    penalty: Callable | None = None,
    solver: Solver = "newton",
) -> tuple[Inputs, Form]:
    """Check the arguments of `solve`, and sort them into arrays and static choices."""
    check_settings(criterion, constraint, b, strength)
    check_choice("solver", solver, Solver)
    if (criterion, solver) not in METHODS:
        raise ValueError(
            'A maximum has kinks, where gradient steps stall. For minimax, use solver="newton".'
        )
    if not isinstance(cover, Cover):
        raise TypeError(f"solve takes a Cover, such as knn_cover(X), not {type(cover).__name__}.")
    evidence, dtype = checked_evidence(y, n_classes, cover.n_rows, constraint), cover.mass.dtype
    b, strength = (_scalar(value, dtype) for value in (b, strength))
    if constraint != "likelihood" and is_traced(b):
        b = _differentiable_above_zero(b)
    kind = "jaxopt" if solver == "jaxopt" else criterion
    if tol is None:
        tol = {"minimax": MINIMAX_TOL, "jaxopt": JAXOPT_TOL}.get(kind, 8 * np.finfo(dtype).eps)
    max_iter = DEFAULT_MAX_ITER[kind] if max_iter is None else max_iter
    limits = _scalar(tol, dtype), _scalar(max_iter, np.int32)
    inputs = Inputs(cover.without_rows(), *_labelled_rows(cover, evidence), b, strength, *limits)
    if penalty is not None:
        function = as_closure("penalty", penalty, evidence.shape, dtype)
        weight: Any = np.ones((), dtype)
        inputs = inputs._replace(penalty=Penalty(function, cover.rows.point, weight))
    mass, point = cover.mass, cover.rows.point
    massless = is_traced(mass, point) or not np.asarray(mass)[np.asarray(point)].all()
    return inputs, Form(criterion, constraint, solver, massless)


def start_on_points(cover: Cover, start: Any, n_classes: int) -> Any:
    """The mean of `start` over the rows of each point."""
    start = jnp.asarray(start) if is_traced(start) else np.asarray(start, float)
    if start.shape != (cover.n_rows, n_classes):
        raise ValueError(f"start must have shape {cover.n_rows, n_classes}, not {start.shape}.")
    if not is_traced(start):
        usable = (np.isfinite(start) & (start >= 0)).all(axis=1) & start.any(axis=1)
        refuse_rows(~usable, "start is not a distribution")
    return _on_points(start.astype(cover.mass.dtype), cover.rows.point, cover.mass)


@jax.jit
def _on_points(per_row: jax.Array, point: jax.Array, mass: jax.Array) -> jax.Array:
    return normalised(jax.ops.segment_sum(per_row, point, len(mass)))


def check_settings(criterion: Criterion, constraint: Constraint, b: Any, strength: Any) -> None:
    """Refuse unknown names, and known values out of range."""
    check_choice("criterion", criterion, Criterion)
    check_choice("constraint", constraint, Constraint)
    check_noise(b)
    if not is_traced(strength) and not np.all(np.isfinite(strength) & np.greater(strength, 0)):
        raise ValueError(f"strength must be positive and finite, not {strength}.")


def check_noise(b: Any) -> None:
    """Refuse a known label noise out of range."""
    if not is_traced(b) and not np.all(np.greater_equal(b, 0) & np.less(b, 0.5)):
        raise ValueError(f"The label noise b must lie in [0, 0.5), not {b}.")


def checked_evidence(y: Any, n_classes: int | None, n_rows: int, constraint: Constraint) -> Any:
    """The evidence matrix, if this constraint can use it."""
    evidence = require_labels(as_evidence(y, n_classes, n_rows=n_rows))
    if constraint == "likelihood":
        return evidence
    remedy = 'Use constraint="likelihood".'
    if not is_traced(evidence):
        problem = f"The {constraint} constraint takes labels and sets, but weights are unequal"
        refuse_rows(unequal_weights(evidence), problem, remedy)
    return forbid_gradient(evidence, f"Labels and sets have no gradient. {remedy}")


def _labelled_rows(cover: Cover, evidence: Any) -> tuple[Any, Any]:
    """The evidence and its points; known evidence is cut down to the rows that have any."""
    if is_traced(evidence):
        return evidence.astype(cover.mass.dtype), cover.rows.point
    rows = np.flatnonzero(has_evidence(evidence))
    size = padded_size(len(rows), steps_per_doubling=1)
    point = cover.rows.point if is_traced(cover.rows) else np.asarray(cover.rows.point)
    return pad_rows(evidence[rows].astype(cover.mass.dtype), size), point[pad_rows(rows, size)]


def _scalar(value: Any, dtype: Any) -> Any:
    if np.ndim(value):
        raise ValueError(f"Expected one number, not shape {np.shape(value)}. Use vmap or sweep.")
    return value.astype(dtype) if is_traced(value) else np.asarray(value, dtype)


@jax.custom_jvp
def _differentiable_above_zero(b: jax.Array) -> jax.Array:
    return b


@_differentiable_above_zero.defjvp
def _refuse_zero(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (b,), (db,) = primals, tangents
    if not is_traced(b) and b == 0:
        raise ValueError("The derivative in b is infinite at b = 0. Use a positive b.")
    return b, db * jnp.where(b > 0, 1, jnp.nan).astype(b.dtype)


def _report(solution: Solution, constraint: Constraint, penalised: bool) -> None:
    objective, gap, converged, n_iter, reached = jax.device_get(solution[1:])
    if constraint == "expected" and n_iter == 0 and np.isnan(objective):
        raise ValueError(
            "The labels contradict each other: rows at the same point disagree more often than "
            'b allows. Raise b, or use constraint="fixed" or "likelihood".'
        )
    message = f"solve did not converge in {n_iter} iterations; the gap is {gap:.2g}."
    report_convergence(converged, message)
    if not reached.all():
        fate = "follow only the penalty" if penalised else "stay uniform"
        message = f"{(~reached).sum()} of {len(reached)} rows reach no label and {fate}."
        warnings.warn(message, UnreachedWarning, stacklevel=3)
