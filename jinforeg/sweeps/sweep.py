"""`sweep`: one solve for each point of a grid over noise, region size and strength."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jinforeg.checks import is_traced
from jinforeg.convex.solve import check_settings, pose
from jinforeg.covers.cover import Cover
from jinforeg.covers.knn import knn_cover
from jinforeg.covers.points import metric_points
from jinforeg.covers.radius import ball_cover
from jinforeg.progress import report_convergence
from jinforeg.sweeps.lanes import Recipe, Task, run_lanes
from jinforeg.types import Constraint, Criterion, MatrixLike

MAX_KEPT_PROBABILITIES = 1 << 30


class Sweep(NamedTuple):
    """The fields of `Solution`, and the scores, each with the grid's axes in front.

    Attributes:
        probs: `(..., n, K)`, or `None` if they were not kept.
        objective: As in `Solution`.
        gap: As in `Solution`.
        converged: As in `Solution`.
        n_iter: As in `Solution`.
        reached: `(..., n)`, or `None` if `probs` is.
        scores: What `score` returned, or `None`.
        axes: The name and the values of each axis of the grid, in order.
    """

    probs: np.ndarray | None
    objective: np.ndarray
    gap: np.ndarray
    converged: np.ndarray
    n_iter: np.ndarray
    reached: np.ndarray | None
    scores: Any
    axes: dict[str, np.ndarray]


class Grid(NamedTuple):
    """A checked grid, and the cover that is large enough for all of it."""

    cover: Cover
    reshape: Callable[[Cover, jax.Array], Cover] | None
    sizes: np.ndarray
    b: np.ndarray
    strength: np.ndarray
    axes: dict[str, np.ndarray]  # those that results have, in order

    def arranged(self, result: np.ndarray) -> np.ndarray:
        """An array with axes `(sizes, b, strength, ...)` in the order and shape of `axes`."""
        shape = *(len(axis) for axis in self.axes.values()), *result.shape[3:]
        return result.swapaxes(0, 1).reshape(shape)


def sweep(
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
    score: Callable[[jax.Array], Any] | None = None,
    keep_probs: bool = True,
    mesh: Mesh | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
) -> Sweep:
    """`solve` at every `b` and every `radius` (or `k`), with one compilation.

    A lane that fails or is disconnected affects no other: see its `converged` and `reached`.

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
        score: Maps each lane's `probs` to any arrays, on the device.
        keep_probs: Whether to return `probs` and `reached`.
        mesh: Devices to share the work. By default JAX's default device does it all.
        tol: The tolerance, relative to the objective.
        max_iter: The most steps to take.

    Returns:
        Solutions with the axes `(len(b), len(radius))` in front.

    >>> X = np.arange(6.0)[:, None]
    >>> sweep(X, [0, -1, -1, -1, -1, 1], b=[0.0, 0.1, 0.2], radius=[1.0, 2.0]).probs.shape
    (3, 2, 6, 2)
    """
    grid = make_grid(X, b, radius, k, strength, criterion, constraint)
    cover = grid.cover
    inputs, form = pose(cover, y, criterion, constraint, 0.0, 1.0, n_classes, tol, max_iter)
    kept = (
        cover.n_rows * inputs.evidence.shape[1] * len(grid.sizes) * len(grid.b) * len(grid.strength)
    )
    if keep_probs and kept > MAX_KEPT_PROBABILITIES:
        raise ValueError(
            f"This sweep would return {kept:,} probabilities; the limit is "
            f"{MAX_KEPT_PROBABILITIES:,}. Pass a score function and keep_probs=False."
        )
    never_hidden = np.ones(len(inputs.point), np.int32)
    task = Task(inputs, never_hidden, cover.rows.point)
    recipe = Recipe(form, grid.reshape, score, keep_probs)
    settings = grid.b, grid.strength, np.zeros(1, np.int32)
    solution, scores = jax.tree.map(
        lambda result: grid.arranged(result[:, :, :, 0]),
        run_lanes(task, recipe, grid.sizes, settings, mesh),
    )
    warn_of_failures(solution.converged)
    return Sweep(*solution, scores, grid.axes)  # type: ignore[call-arg]


def make_grid(
    X: Any, b: Any, radius: Any, k: Any, strength: Any, criterion: Criterion, constraint: Constraint
) -> Grid:
    """Check the grid, and build the cover at its largest size."""
    if is_traced(X, b, radius, k, strength):
        raise ValueError("Sweeps run on the host. Under jit, vmap solve over cover.with_radius.")
    check_settings(criterion, constraint, b, strength)
    axes = {"b": _axis("b", b)}
    sized = {name: _axis(name, v) for name, v in (("radius", radius), ("k", k)) if v is not None}
    if len(sized) > 1 or not (sized or isinstance(X, Cover)):
        raise ValueError("Give either radius or k.")
    axes |= sized
    if np.ndim(strength):
        axes["strength"] = _axis("strength", strength)

    cover = X
    reshape: Any = None
    sizes = next(iter(sized.values()), np.zeros(1))
    if radius is not None:
        reshape = Cover.with_radius
        if not isinstance(X, Cover):
            points = metric_points(X)
            cover = ball_cover(points, sizes.max(), points.of_row)
    elif k is not None:
        if (sizes % 1).any() or sizes.min() < 1:
            raise ValueError(f"k must hold positive integers, not {k}.")
        reshape = Cover.with_k
        cover = X if isinstance(X, Cover) else knn_cover(X, int(sizes.max()))
    if reshape is not None and cover is X:
        reshape(cover, sizes.max())  # Raises if the cover was built too small.
    numbers = (x.astype(cover.mass.dtype) for x in (sizes, axes["b"], _axis("strength", strength)))
    return Grid(cover, reshape, *numbers, axes)  # type: ignore[call-arg, arg-type]


def warn_of_failures(converged: np.ndarray) -> None:
    """One warning for all the lanes that did not converge."""
    message = f"{(~converged).sum()} of {converged.size} lanes did not converge."
    report_convergence(converged, message)


def _axis(name: str, values: Any) -> np.ndarray:
    axis = np.atleast_1d(values)
    if axis.ndim != 1 or not axis.size or not (np.isfinite(axis) & (axis >= 0)).all():
        raise ValueError(f"{name} must be a non-empty list of non-negative numbers, not {values}.")
    return axis
