"""The general route: any objective of the rows' distributions, by projected gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jinforeg.checks import forbid_gradient, is_traced, refuse_rows
from jinforeg.convex.chunks import iterations_per_call, under_jit
from jinforeg.convex.closures import Closure, as_closure
from jinforeg.convex.constraints import noisy_target, unequal_weights
from jinforeg.convex.descent import ROUND_STEPS, STEP_WORK, Descent, Simplices, descend
from jinforeg.convex.newton import select
from jinforeg.convex.problem import tangent_gap
from jinforeg.convex.solve import check_noise
from jinforeg.devices import on_cpu
from jinforeg.evidence import as_evidence, has_evidence
from jinforeg.numerics import float_type
from jinforeg.progress import elapsed_time, report_convergence
from jinforeg.types import MatrixLike

# The objective has stopped falling once it has not done so for this many steps.
STALLED_STEPS = 500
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
    dtype = float_type()
    function = as_closure("objective", objective, evidence.shape, dtype)
    arguments: Any = function, evidence.astype(dtype), jnp.asarray(b, dtype), tol, max_iter
    arguments = forbid_gradient(arguments, "minimize_on_simplices has no gradient. Use solve.")
    state = _first_state(*arguments[:3])
    if is_traced(arguments) or under_jit():
        return _run(*arguments, state, max_iter)[0].found
    n_entries = sum(np.size(leaf) for leaf in jax.tree.leaves(function)) * evidence.shape[1]
    n_steps = int(iterations_per_call(n_entries + evidence.size, on_cpu())) // STEP_WORK
    going = True
    with elapsed_time("projected gradient"):
        while going:
            state, going = _run(*arguments, state, n_steps)
    found = state.found
    report_convergence(found.converged, f"No convergence in {found.n_iter} iterations.")
    return found


class _State(NamedTuple):
    found: CustomSolution
    descent: Descent
    first_gap: jax.Array  # the size of an objective whose optimum is zero
    lowest: jax.Array
    lowest_at: jax.Array


def _simplices(evidence: jax.Array, b: jax.Array) -> tuple[Simplices, jax.Array]:
    """The feasible set, and its middle."""
    labelled, inside = has_evidence(evidence)[:, None], evidence > 0
    start = jnp.where(labelled, noisy_target(evidence, b), 1 / evidence.shape[1])
    free = ~labelled | (inside & (inside.sum(axis=1, keepdims=True) > 1))
    return Simplices(free, start.sum(axis=1, keepdims=True, where=free)), start


@jax.jit
def _first_state(objective: Closure, evidence: jax.Array, b: jax.Array) -> _State:
    simplices, start = _simplices(evidence, b)
    value, gradient = jax.value_and_grad(objective)(start)
    gap, zero = tangent_gap(start, gradient, simplices.free), jnp.int32(0)
    found = CustomSolution(start, value, gap, jnp.array(False), zero)
    return _State(found, Descent.at(start)._replace(value=value), gap, value, zero)


@jax.jit
def _run(
    objective: Closure,
    evidence: jax.Array,
    b: jax.Array,
    tol: jax.Array,
    max_iter: jax.Array,
    state: _State,
    n_steps: jax.Array,
) -> tuple[_State, jax.Array]:
    """Go on for about `n_steps`, and say whether more are needed."""
    simplices, until = _simplices(evidence, b)[0], state.found.n_iter + n_steps
    valid = (b >= 0) & (b < 0.5) & ~unequal_weights(evidence).any()

    def unfinished(state: _State) -> jax.Array:
        found = state.found
        return valid & ~found.converged & (found.n_iter < max_iter) & jnp.isfinite(found.objective)

    def advance(old: _State) -> _State:
        steps = jnp.minimum(max_iter - old.found.n_iter, ROUND_STEPS).astype(jnp.int32)
        size = jnp.maximum(jnp.abs(old.found.objective), tol * old.first_gap)
        new, n_iter = (
            descend(objective, simplices, old.descent, 1.0, size, steps),
            old.found.n_iter + steps,
        )
        gap = tangent_gap(new.p, jax.grad(objective)(new.p), simplices.free)
        fell = new.value < old.lowest - 8 * jnp.finfo(gap.dtype).eps * size
        lowest, lowest_at = select(fell, (new.value, n_iter), (old.lowest, old.lowest_at))
        stalled = n_iter - lowest_at >= STALLED_STEPS
        converged = gap <= jnp.where(stalled, jnp.maximum(STALLED_GAP, tol), tol) * size
        found = CustomSolution(new.p, new.value, gap, converged, n_iter)
        return _State(found, new, old.first_gap, lowest, lowest_at)

    state = lax.while_loop(lambda s: unfinished(s) & (s.found.n_iter < until), advance, state)
    return state, unfinished(state)
