"""`solve`: the optimum of Szummer and Jaakkola's convex problem on a cover."""

import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jinforeg.checks import UnreachedWarning, check_choice, forbid_gradient, is_traced, refuse_rows
from jinforeg.convex.constraints import label_terms, unequal_weights
from jinforeg.convex.implicit import average_optimum
from jinforeg.convex.minimax import minimise_maximum
from jinforeg.convex.problem import Problem
from jinforeg.covers.cover import Cover
from jinforeg.devices import pad_rows, padded_size
from jinforeg.evidence import as_evidence, has_evidence, require_labels
from jinforeg.numerics import take
from jinforeg.progress import elapsed_time, report_convergence
from jinforeg.types import Constraint, Criterion, MatrixLike

DEFAULT_MAX_ITER = {"average": 200, "minimax": 1000}
# A third of what the tie-break costs.
MINIMAX_TOL = 1e-4


class Solution(NamedTuple):
    """What a solve found, and how far to trust it.

    Attributes:
        probs: The distribution of each row `(n, K)`.
        objective: Its value, with the likelihood term and without the minimax tie-break.
        gap: A bound on `objective` minus the optimum.
        converged: Whether the stopping rule was met.
        n_iter: The steps taken.
        reached: Whether each row is connected to some evidence `(n,)`. Others are uniform.
    """

    probs: jax.Array
    objective: jax.Array
    gap: jax.Array
    converged: jax.Array
    n_iter: jax.Array
    reached: jax.Array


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
        max_iter: The most Newton steps: by default 200, or 1,000 for minimax.

    Returns:
        The optimum, with its certificate.

    >>> from jinforeg import knn_cover
    >>> solution = solve(knn_cover([[0.0], [1.0], [2.1], [3.3]], k=1), [0, -1, -1, 1], b=0.05)
    >>> solution.probs.argmax(axis=1).tolist(), bool(solution.converged)
    ([0, 0, 1, 1], True)
    """
    check_settings(criterion, constraint, b, strength)
    if not isinstance(cover, Cover):
        raise TypeError(f"solve takes a Cover, such as knn_cover(X), not {type(cover).__name__}.")
    evidence = checked_evidence(y, n_classes, cover.n_rows, constraint)
    arguments = *labelled_rows(cover, evidence), *numeric_settings(cover, criterion, tol, max_iter)
    b, strength = (_scalar(value, cover.mass.dtype) for value in (b, strength))
    if constraint != "likelihood":
        b = _differentiable_above_zero(b) if is_traced(b) else b

    def run() -> Solution:
        on_points = solve_points(
            cover.without_rows(), b, strength, *arguments, criterion, constraint
        )
        return on_rows(on_points, cover.rows.point)

    if is_traced(cover, arguments, b, strength):
        return run()
    with elapsed_time("solve"):
        solution = jax.block_until_ready(run())
    if not is_traced(solution):
        _report(solution, cover, constraint)
    return solution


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


def labelled_rows(cover: Cover, evidence: Any) -> tuple[Any, Any]:
    """The evidence and its points; known evidence is cut down to the rows that have any."""
    if is_traced(evidence):
        return evidence.astype(cover.mass.dtype), cover.rows.point
    rows = np.flatnonzero(has_evidence(evidence))
    size = padded_size(len(rows), steps_per_doubling=1)
    point = cover.rows.point if is_traced(cover.rows) else np.asarray(cover.rows.point)
    return pad_rows(evidence[rows].astype(cover.mass.dtype), size), point[pad_rows(rows, size)]


def numeric_settings(
    cover: Cover, criterion: Criterion, tol: float | None, max_iter: int | None
) -> tuple[Any, Any]:
    """`tol` and `max_iter` with their defaults filled in."""
    dtype = cover.mass.dtype
    if tol is None:
        tol = MINIMAX_TOL if criterion == "minimax" else 8 * float(np.finfo(dtype).eps)
    max_iter = DEFAULT_MAX_ITER[criterion] if max_iter is None else max_iter
    return _scalar(tol, dtype), _scalar(max_iter, np.int32)


@functools.partial(jax.jit, static_argnames=("criterion", "constraint"))
def solve_points(
    cover: Cover,
    b: jax.Array,
    strength: jax.Array,
    evidence: jax.Array,
    point: jax.Array,
    tol: jax.Array,
    max_iter: jax.Array,
    criterion: Criterion,
    constraint: Constraint,
) -> Solution:
    """The pure core of `solve`, with `probs` and `reached` on the cover's points."""
    if criterion == "minimax":
        reason = 'Minimax solutions have no gradient. Use criterion="average".'
        cover, b, strength, evidence = forbid_gradient((cover, b, strength, evidence), reason)
    labels = label_terms(cover, evidence, point, constraint, b)
    coefficient = cover.average_coefficient if criterion == "average" else cover.max_coefficient
    valid = labels.feasible & jnp.isfinite(coefficient).all()
    if labels.likelihood is not None:
        coefficient *= strength
        valid &= strength > 0

    # Solve in units where coefficients are near one, and leave out regions that no label reaches.
    coefficient = jnp.where(cover.region_means(labels.reached) > 0, coefficient, 0)
    unit = jax.lax.stop_gradient(jnp.exp(jnp.log(coefficient).mean(where=coefficient > 0)))
    unit = jnp.where(unit > 0, unit, 1)
    coefficient /= unit
    if labels.likelihood is not None:
        scaled = dataclasses.replace(labels.likelihood, weight=labels.likelihood.weight / unit)
        labels = dataclasses.replace(labels, likelihood=scaled)
    max_iter = jnp.where(valid, max_iter, 0)
    if criterion == "average":
        optimum = average_optimum(Problem.weighted(cover, labels, coefficient), tol, max_iter)
    else:
        optimum = minimise_maximum(cover, labels, coefficient, tol, max_iter)

    probs = jnp.where(labels.free, optimum.p, labels.start)
    probs, objective, gap = (
        jnp.where(valid, value, jnp.nan)
        for value in (probs, unit * optimum.objective, unit * optimum.gap)
    )
    converged = optimum.converged & jnp.isfinite(objective)
    return Solution(probs, objective, gap, converged, optimum.n_iter, labels.reached)


@jax.jit
def on_rows(solution: Solution, point: jax.Array) -> Solution:
    """A solution on points, read at the given ones."""
    return solution._replace(
        probs=take(solution.probs, point), reached=take(solution.reached, point)
    )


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


def _report(solution: Solution, cover: Cover, constraint: Constraint) -> None:
    objective, gap, converged, n_iter, reached = jax.device_get(solution[1:])
    if constraint == "expected" and n_iter == 0 and np.isnan(objective):
        raise ValueError(
            "The labels contradict each other: rows at the same point disagree more often than "
            'b allows. Raise b, or use constraint="fixed" or "likelihood".'
        )
    message = f"solve did not converge in {n_iter} iterations; the gap is {gap:.2g}."
    report_convergence(converged, message)
    if not reached.all():
        message = f"{(~reached).sum()} of {cover.n_rows} rows reach no label and stay uniform."
        warnings.warn(message, UnreachedWarning, stacklevel=3)
