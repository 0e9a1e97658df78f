"""The limit of small regions: eq. 6, 7 and 9 on a line, and eq. 6 in the plane.

Fisher information is `4 |grad sqrt(p)|^2`, so the problem is to map the domain into the unit
sphere with least energy. On a line, `sqrt(p)` follows a great circle from label to label at a
speed proportional to `1 / P(x)`, which solves eq. 9 exactly.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy.spatial import KDTree

from jinforeg.checks import refuse_rows
from jinforeg.convex.constraints import noisy_target
from jinforeg.convex.solve import check_settings, checked_evidence, solve
from jinforeg.covers.assemble import check_size
from jinforeg.covers.cover import Cover
from jinforeg.covers.density import as_points, evaluate_density, grid_points
from jinforeg.covers.matrices import region_cover
from jinforeg.evidence import has_evidence
from jinforeg.features.rows import listed_matrix
from jinforeg.numerics import float_type, normalised
from jinforeg.types import Array, Constraint, MatrixLike, pytree

# The line is integrated over at least this many intervals, with four Gauss nodes in each.
MIN_INTERVALS = 4096
# Links between neighbouring labels where their values are unknown; the error is second order.
LINKS_PER_GAP = 64
# A zero density is the limit of small ones. These fractions of the peak stand in for it.
LINE_DENSITY_FLOOR = 1e-200
LINK_FLOOR = 1e-12


@pytree
class ContinuumSolution:
    """The conditional on the grid. It converts and indexes like `probs`.

    Attributes:
        probs: The conditional, with one leading axis for each of the grid, then `K`.
        objective: Its average Fisher information, with the likelihood term if there is one.
        converged: Whether the stopping rule was met.
    """

    probs: jax.Array
    objective: jax.Array
    converged: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.probs.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.probs, dtype, copy=copy)

    def __getitem__(self, index: Any) -> jax.Array:
        return self.probs[index]


def solve_continuum(
    pdf: Callable[[np.ndarray], Any],
    grid: Sequence | Array,
    x_labeled: ArrayLike,
    y_labeled: MatrixLike,
    *,
    b: ArrayLike = 0.0,
    constraint: Constraint = "fixed",
    strength: ArrayLike = 1.0,
    radius: float | None = None,
    n_classes: int | None = None,
) -> ContinuumSolution:
    """The conditional with the least average Fisher information under a density.

    Args:
        pdf: Maps `m` points, `(m,)` or `(m, 2)`, to `m` densities, which need not be normalised.
        grid: An increasing vector, or a pair of them for the plane.
        x_labeled: The labelled points `(m,)` or `(m, 2)`.
        y_labeled: Their class indices `(m,)` or evidence `(m, K)`.
        b: The label noise, in `[0, 0.5)`.
        constraint: `"fixed"` is eq. 6 and `"likelihood"` eq. 7. The plane takes only `"fixed"`.
        strength: The lambda of eq. 7. It may be traced, as may `b`.
        radius: In the plane a point holds nothing in place, so each label fixes this disc.
        n_classes: `K`, if the last class has no label.

    Returns:
        The conditional on the grid.

    >>> solution = solve_continuum(np.ones_like, [0.0, 0.5, 1.0], [0.0, 1.0], [0, 1], b=0.1)
    >>> [round(float(p), 3) for p in solution.probs[:, 1]]
    [0.1, 0.5, 0.9]
    """
    check_settings("average", constraint, b, strength)
    axes = [np.asarray(axis, float) for axis in (grid if np.ndim(grid[0]) else [grid])]
    if len(axes) > 2 or any(a.ndim != 1 or len(a) < 2 or not (np.diff(a) > 0).all() for a in axes):
        raise ValueError("grid must be an increasing vector, or a pair of them.")
    x = as_points(x_labeled, len(axes))
    evidence = checked_evidence(y_labeled, n_classes, len(x), constraint)
    inside = (x >= [axis[0] for axis in axes]) & (x <= [axis[-1] for axis in axes])
    refuse_rows(~inside.all(axis=1), "x_labeled lies outside the grid")
    x, evidence = x[has_evidence(evidence)], evidence[has_evidence(evidence)]
    if len(axes) == 1:
        if radius is not None:
            raise ValueError("Labels on a line are points; radius is for the plane.")
        return _on_line(pdf, axes[0], x[:, 0], evidence, constraint, b, strength)
    if constraint != "fixed" or radius is None:
        raise ValueError('In the plane, give the labels a radius and use constraint="fixed".')
    return _in_plane(pdf, axes, x, evidence, radius, b)


def _on_line(
    pdf: Callable,
    grid: np.ndarray,
    x: np.ndarray,
    evidence: np.ndarray,
    constraint: Constraint,
    b: Any,
    strength: Any,
) -> ContinuumSolution:
    knots, knot_of_label = np.unique(x, return_inverse=True)
    resistance, place = _travel(pdf, grid, knots)
    converged = jnp.array(True)
    if constraint == "fixed" and ((evidence > 0).sum(axis=1) == 1).all():
        counts = np.zeros((len(knots), evidence.shape[1]))
        np.add.at(counts, knot_of_label, evidence)
        targets = noisy_target(jnp.eye(evidence.shape[1]), jnp.asarray(b, float))
        p = jnp.matmul(normalised(counts), targets, precision="highest")
        converged &= (b >= 0) & (b < 0.5)
    else:
        steps = np.arange(LINKS_PER_GAP * len(resistance))
        conductance = np.repeat(LINKS_PER_GAP / resistance, LINKS_PER_GAP)
        chain = _link_cover(steps, steps + 1, conductance, len(steps) + 1)
        # One row per label, so that labels at the same place all count.
        point = chain.rows.point[knot_of_label * LINKS_PER_GAP]
        chain = dataclasses.replace(chain, rows=dataclasses.replace(chain.rows, point=point))
        solution = solve(chain, evidence, constraint=constraint, b=b, strength=strength)
        p = solution.probs[np.unique(knot_of_label, return_index=True)[1]]
        converged = solution.converged

    probs, objective = _great_circles(p, *np.divmod(place, 1), 1 / resistance)
    if constraint == "likelihood":
        objective = strength * objective - jnp.log((evidence * p[knot_of_label]).sum(axis=1)).mean()
    return ContinuumSolution(probs, objective, converged)


def _travel(pdf: Callable, grid: np.ndarray, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The integral of `1/P` over each gap, and how many gaps lie behind each grid point."""
    cuts = np.unique(np.concatenate([grid, knots, np.linspace(grid[0], grid[-1], MIN_INTERVALS)]))
    nodes, weights = np.polynomial.legendre.leggauss(4)
    half = np.diff(cuts)[:, None] / 2
    points = cuts[:-1, None] + half * (nodes + 1)
    density = evaluate_density(pdf, points.reshape(-1, 1)).reshape(points.shape)
    density = np.maximum(density / density.max(), LINE_DENSITY_FLOOR)
    time = (half * weights / density).sum(axis=1) * (half * weights * density).sum()

    gap = np.searchsorted(knots, cuts[:-1], side="right")  # 0 and len(knots) lie outside
    total = np.bincount(gap, time, len(knots) + 1)
    share = np.where((gap > 0) & (gap < len(knots)), time / total[gap], 0)
    place = np.concatenate([[0], np.cumsum(share)])
    return total[1:-1], place[np.searchsorted(cuts, grid)]


@jax.jit
def _great_circles(
    p: jax.Array, gap: jax.Array, fraction: jax.Array, conductance: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Interpolate `sqrt(p)` between the knots; also return the Fisher information of the result."""
    start = _safe_sqrt(p)
    end = jnp.concatenate([start[1:], start[-1:]])
    angle = 2 * jnp.arcsin(_safe_sqrt(((end - start) ** 2).sum(axis=1)) / 2)
    gap = gap.astype(jnp.int32)

    def weight(part: jax.Array) -> jax.Array:  # sin(part * angle), up to a common factor
        return (part * jnp.sinc(part * angle[gap] / jnp.pi))[:, None]

    probs = (weight(1 - fraction) * start[gap] + weight(fraction) * end[gap]) ** 2
    return normalised(probs), 4 * (conductance * angle[:-1] ** 2).sum()


def _safe_sqrt(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _in_plane(
    pdf: Callable, axes: list[np.ndarray], x: np.ndarray, evidence: Any, radius: float, b: Any
) -> ContinuumSolution:
    shape = len(axes[0]), len(axes[1])
    check_size(4 * shape[0] * shape[1], "Use a coarser grid.")
    nodes = grid_points(axes)
    on_nodes = np.zeros((len(nodes), evidence.shape[1]))
    discs = KDTree(nodes).query_ball_point(x, radius * (1 + 1e-9))
    refuse_rows([not disc for disc in discs], "No grid point lies within radius of the label")
    for disc, label in zip(discs, evidence, strict=True):
        on_nodes[disc] = label
    clash = [(on_nodes[disc] != label).any() for disc, label in zip(discs, evidence, strict=True)]
    refuse_rows(clash, "Discs of contradictory labels overlap", "Lower the radius.")

    # Finite volumes: a link conducts as the density at its middle times its cell's side.
    sides = [np.diff(np.concatenate([a[:1], (a[1:] + a[:-1]) / 2, a[-1:]])) for a in axes]
    index = np.arange(len(nodes)).reshape(shape)
    first = np.concatenate([index[:-1].ravel(), index[:, :-1].ravel()])
    second = np.concatenate([index[1:].ravel(), index[:, 1:].ravel()])
    across = [np.outer(1 / np.diff(axes[0]), sides[1]), np.outer(sides[0], 1 / np.diff(axes[1]))]
    total = evaluate_density(pdf, nodes) @ np.outer(*sides).ravel()
    density = evaluate_density(pdf, (nodes[first] + nodes[second]) / 2) / total
    conductance = density * np.concatenate([part.ravel() for part in across])
    solution = solve(_link_cover(first, second, conductance, len(nodes)), on_nodes, b=b)
    probs = solution.probs.reshape(*shape, -1)
    return ContinuumSolution(probs, solution.objective, solution.converged)


def _link_cover(
    first: np.ndarray, second: np.ndarray, conductance: np.ndarray, n_nodes: int
) -> Cover:
    """Regions of two nodes whose average information tends to `4 conductance |d sqrt(p)|^2`."""
    if not len(first):
        first, second, conductance = np.zeros(1, int), np.zeros(1, int), np.ones(1)
    ends = np.stack([first, second], axis=1)
    links = listed_matrix(ends, np.ones(ends.size), n_nodes)
    adjusted_mass = (1 / np.bincount(ends.ravel()))[ends].sum(axis=1) / n_nodes
    floor = max(LINK_FLOOR * conductance.max(), float(np.finfo(float_type()).tiny) ** 0.5)
    with jax.ensure_compile_time_eval():
        return region_cover(links, variance=adjusted_mass / (8 * np.maximum(conductance, floor)))
