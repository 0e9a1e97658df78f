"""The general route: any objective of the rows' distributions, by projected gradient."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jinforeg.checks import forbid_gradient, is_traced, refuse_rows
from jinforeg.convex.constraints import noisy_target, unequal_weights
from jinforeg.convex.jaxopt_tools import projected_gradient
from jinforeg.convex.problem import tangent_gap
from jinforeg.convex.solve import check_noise
from jinforeg.evidence import as_evidence, has_evidence
from jinforeg.progress import elapsed_time, report_convergence
from jinforeg.types import MatrixLike

# Information has infinite curvature at zero, where a gradient method would stall.
SMALLEST_PROBABILITY = 1e-6
# Momentum restarts after this many steps, and convergence is tested.
ROUND_STEPS = 500
# A larger relative gap at a standstill means a kink in the objective, not an optimum.
STALLED_GAP = 0.1


class CustomSolution(NamedTuple):
    """The result of `minimize_on_simplices`.

    Attributes:
        probs: The distribution of each row `(n, K)`.
        objective: Its value.
        gap: A bound on `objective` minus the optimum, if the objective is convex.
        converged: Whether the stopping rule was met.
        n_iter: The steps taken.
    """

    probs: jax.Array
    objective: jax.Array
    gap: jax.Array
    converged: jax.Array
    n_iter: jax.Array


def minimize_on_simplices(
    objective: Callable[[jax.Array], jax.Array],
    y: MatrixLike,
    *,
    b: ArrayLike = 0.0,
    n_classes: int | None = None,
    tol: float = 1e-4,
    max_iter: int = 20_000,
) -> CustomSolution:
    """Minimise `objective(p)` over one distribution per row, with `jaxopt.ProjectedGradient`.

    Labelled rows of `y` are held as by `solve`'s `"fixed"` constraint; with no labels, every row
    is free. It has converged once `gap` is below `tol` times the objective's size, or once the
    objective stops falling with a gap below a tenth: rounding keeps the gap far above the error.

    Args:
        objective: Maps probabilities `(n, K)` to a scalar, differentiably.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        b: The label noise, in `[0, 0.5)`.
        n_classes: `K`, if `y` is a traced label vector or its last class has no label.
        tol: The gap at which to stop, relative to the objective.
        max_iter: The most steps to take.

    Returns:
        The minimiser that it found.

    >>> from jinforeg import average_information, region_cover
    >>> cover = region_cover([[1, 1, 0], [0, 1, 1]])
    >>> found = minimize_on_simplices(lambda p: average_information(p, cover), [0, -1, 1], b=0.1)
    >>> round(float(found.probs[1, 0]), 2)
    0.5
    """
    check_noise(b)
    evidence = as_evidence(y, n_classes)
    if not is_traced(evidence):
        refuse_rows(
            unequal_weights(evidence), "Weights are unequal", "Put priors in the objective."
        )

    @jax.jit
    def run(evidence: jax.Array, b: jax.Array) -> CustomSolution:
        labelled, inside = has_evidence(evidence)[:, None], evidence > 0
        start = jnp.where(labelled, noisy_target(evidence, b), 1 / evidence.shape[1])
        free = ~labelled | (inside & (inside.sum(axis=1, keepdims=True) > 1))

        def measured(p: jax.Array) -> tuple[jax.Array, jax.Array]:
            value, gradient = jax.value_and_grad(objective)(p)
            return value, tangent_gap(p, gradient, free)

        first_value, first_gap = measured(start)
        unit = jnp.where(first_gap > 0, first_gap, 1)

        def scaled(p: jax.Array) -> jax.Array:
            # Momentum can step outside the simplex; the gradient there is that of its edge.
            inner = jnp.where(free, jnp.maximum(p, SMALLEST_PROBABILITY), p)
            return objective(p + jax.lax.stop_gradient(inner - p)) / unit

        def advance(state: tuple[CustomSolution, jax.Array]) -> tuple[CustomSolution, jax.Array]:
            last = state[0]
            steps = min(ROUND_STEPS, max_iter)
            p = projected_gradient(scaled, last.probs, free, SMALLEST_PROBABILITY, steps)
            value, gap = measured(p)
            size = jnp.maximum(jnp.abs(value), tol * first_gap)
            stalled = last.objective - value <= 8 * jnp.finfo(p.dtype).eps * size
            converged = gap <= jnp.where(stalled, max(STALLED_GAP, tol), tol) * size
            found = CustomSolution(p, value, gap, converged, last.n_iter + steps)
            return found, ~converged & (found.n_iter < max_iter) & jnp.isfinite(value)

        untried = CustomSolution(start, first_value, first_gap, jnp.array(False), jnp.int32(0))
        found = jax.lax.while_loop(lambda state: state[1], advance, (untried, jnp.array(True)))[0]
        found = forbid_gradient(found, "minimize_on_simplices has no gradient. Use solve.")
        valid = (b >= 0) & (b < 0.5) & ~unequal_weights(evidence).any()
        return found._replace(converged=found.converged & valid)

    with elapsed_time("projected gradient"):
        found = jax.block_until_ready(run(evidence, jnp.asarray(b, float)))
    report_convergence(found.converged, f"No convergence in {max_iter} iterations.")
    return found
