"""Choose from a sweep without a validation set: hide labels fold by fold, and keep the rows."""

from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jinforeg.evidence import has_evidence
from jinforeg.solvers.solve import checked_evidence, labelled_rows, numeric_settings
from jinforeg.tuning.diagnostics import label_folds
from jinforeg.tuning.lanes import Recipe, Task, run_lanes
from jinforeg.tuning.sweep import make_grid, warn_of_failures

# A held-out label given probability zero costs this much, not infinity.
SMALLEST_CHANCE = 1e-6


class Selection(NamedTuple):
    """Held-out scores on a grid, NaN where a fold failed, and the best setting."""

    accuracy: np.ndarray
    accuracy_error: np.ndarray  # standard error over the held-out rows
    log_likelihood: np.ndarray
    log_likelihood_error: np.ndarray
    best: dict[str, Any]
    axes: dict[str, np.ndarray]


def cross_validate_sweep(
    X: Any,
    y: Any,
    *,
    b: Any = 0.0,
    radius: Any = None,
    k: Any = None,
    strength: Any = 1.0,
    criterion: str = "average",
    constraint: str = "fixed",
    n_classes: int | None = None,
    n_folds: int = 5,
    mesh: Mesh | None = None,
) -> Selection:
    """Score each setting of a `sweep` by how it predicts labels that were hidden from it.

    A prediction is right if it lies among the row's most favoured classes. The best setting has
    the highest accuracy, and among equals the highest log-likelihood. Folds are stratified, keep
    duplicates together and do not depend on the order of the rows. A class's only label is never
    hidden.

    >>> X = np.array([0.0, 1, 2, 3, 10, 11, 12, 13])[:, None]
    >>> cross_validate_sweep(X, [0, -1, -1, 0, 1, -1, -1, 1], radius=[0.5, 1.0]).best["radius"]
    1.0
    """
    grid = make_grid(X, b, radius, k, strength, criterion, constraint)
    cover = grid.cover
    evidence, point = labelled_rows(cover, checked_evidence(y, n_classes, cover.n_rows, constraint))
    rows = np.flatnonzero(has_evidence(evidence))
    rows = rows[np.argsort(point[rows], kind="stable")]
    fold = np.full(len(point), -1, np.int32)
    fold[rows] = label_folds(point[rows], evidence[rows], max(n_folds, 1))
    rows = rows[fold[rows] >= 0]
    if fold.max() < 1:
        raise ValueError("Cross-validation needs two folds or more, and two labels of a class.")

    limits = numeric_settings(cover, criterion, None, None)
    task = Task(cover.without_rows(), evidence, point, fold, point, *limits)
    recipe = Recipe(criterion, constraint, grid.reshape, None, True)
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
