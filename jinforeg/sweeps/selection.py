"""Choose from a sweep without a validation set: hide labels fold by fold, and keep the rows."""

from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jinforeg.convex.solve import pose
from jinforeg.covers.cover import Cover
from jinforeg.evidence import has_evidence
from jinforeg.mixture.folds import label_folds
from jinforeg.sweeps.lanes import Recipe, Task, run_lanes
from jinforeg.sweeps.sweep import make_grid, warn_of_failures
from jinforeg.types import Constraint, Criterion, MatrixLike

# A held-out label given probability zero costs this much, not infinity.
SMALLEST_CHANCE = 1e-6


class Selection(NamedTuple):
    """Held-out scores on a grid, NaN where a fold failed, and the best setting.

    Attributes:
        accuracy: The share of hidden labels that were predicted, with the axes of the grid.
        accuracy_error: Its standard error over the held-out rows.
        log_likelihood: Their mean log probability.
        log_likelihood_error: Its standard error.
        best: The value of each axis at the best setting.
        axes: The name and the values of each axis, in order.
    """

    accuracy: np.ndarray
    accuracy_error: np.ndarray
    log_likelihood: np.ndarray
    log_likelihood_error: np.ndarray
    best: dict[str, Any]
    axes: dict[str, np.ndarray]


def cross_validate_sweep(
    X: MatrixLike | Cover,
    y: MatrixLike,
    *,
    b: ArrayLike = 0.0,
    radius: ArrayLike | None = None,
    k: ArrayLike | None = None,
    strength: ArrayLike = 1.0,
    criterion: Criterion = "average",
    constraint: Constraint = "fixed",
    n_classes: int | None = None,
    n_folds: int = 5,
    mesh: Mesh | None = None,
) -> Selection:
    """Score each setting of a `sweep` by how it predicts labels that were hidden from it.

    A prediction is right if it lies among the row's most favoured classes. The best setting has
    the highest accuracy, and among equals the highest log-likelihood. Folds are stratified, keep
    duplicates together and do not depend on the order of the rows. A class's only label is never
    hidden.

    Args:
        X: Features `(n, d)`, or a cover built at the largest size.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        b: Label noises, each in `[0, 0.5)`.
        radius: Radii. With a cover, both this and `k` may be left out, and so is their axis.
        k: Neighbour counts, instead of `radius`.
        strength: One weight of the criterion, or a sequence, which adds an axis.
        criterion: `"average"` (eq. 5) or `"minimax"` (eq. 3).
        constraint: `"fixed"`, `"expected"` or `"likelihood"`, as in `solve`.
        n_classes: `K`, if `y` is a traced label vector or its last class has no label.
        n_folds: The folds of hidden labels.
        mesh: Devices to share the work. By default JAX's default device does it all.

    Returns:
        The scores and the best setting.

    >>> X = np.array([0.0, 1, 2, 3, 10, 11, 12, 13])[:, None]
    >>> cross_validate_sweep(X, [0, -1, -1, 0, 1, -1, -1, 1], radius=[0.5, 1.0]).best["radius"]
    1.0
    """
    grid = make_grid(X, b, radius, k, strength, criterion, constraint)
    inputs, form = pose(grid.cover, y, criterion, constraint, 0.0, 1.0, n_classes, None, None)
    evidence, point = inputs.evidence, inputs.point
    rows = np.flatnonzero(has_evidence(evidence))
    rows = rows[np.argsort(point[rows], kind="stable")]
    fold = np.full(len(point), -1, np.int32)
    fold[rows] = label_folds(point[rows], evidence[rows], max(n_folds, 1))
    rows = rows[fold[rows] >= 0]
    if fold.max() < 1:
        raise ValueError("Cross-validation needs two folds or more, and two labels of a class.")

    task, recipe = Task(inputs, fold, point), Recipe(form, grid.reshape, None, True)
    settings = grid.b, grid.strength, np.arange(fold.max() + 1, dtype=np.int32)
    solutions, _ = run_lanes(task, recipe, grid.sizes, settings, mesh)
    warn_of_failures(np.asarray(solutions.converged))
    failed = ~grid.arranged(np.asarray(solutions.converged)).all(axis=-1)
    if failed.all():
        raise ValueError("No setting converged on every fold.")

    probs = grid.arranged(np.asarray(solutions.probs)[:, :, :, fold[rows], rows]).astype(float)
    favoured = evidence[rows] / evidence[rows].max(axis=1, keepdims=True)
    top = probs >= probs.max(axis=-1, keepdims=True)
    # A tie, as on an unreached row, scores as a guess among the tied classes.
    right = (top & (favoured == 1)).sum(axis=-1) / np.maximum(top.sum(axis=-1), 1)
    log_chance = np.log(np.maximum((probs * favoured).sum(axis=-1), SMALLEST_CHANCE))
    accuracy, accuracy_error, likelihood, likelihood_error = (
        np.where(failed, np.nan, summary)
        for scores in (right, log_chance)
        for summary in (scores.mean(axis=-1), scores.std(axis=-1, ddof=1) / len(rows) ** 0.5)
    )
    winner = np.lexsort((-likelihood.ravel(), -accuracy.round(9).ravel()))[0]
    where = np.unravel_index(winner, accuracy.shape)
    best = {name: axis[i].item() for (name, axis), i in zip(grid.axes.items(), where, strict=True)}
    return Selection(accuracy, accuracy_error, likelihood, likelihood_error, best, grid.axes)
