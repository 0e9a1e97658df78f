"""The pure core of `solve`: pose the problem on the cover's points, and run a solver on it."""

import dataclasses
import functools
from types import ModuleType
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinforeg.checks import forbid_gradient
from jinforeg.convex.constraints import label_terms
from jinforeg.convex.implicit import differentiable
from jinforeg.convex.massless import place_massless
from jinforeg.convex.newton import Limits
from jinforeg.convex.penalty import Penalty
from jinforeg.convex.phases import METHODS, Progress, run_phases
from jinforeg.convex.problem import LEAST_START, Problem
from jinforeg.covers.cover import Cover
from jinforeg.numerics import floored, take
from jinforeg.types import Constraint, Criterion

Solver = Literal["newton", "jaxopt"]

UNLIMITED_WORK = 1 << 30


class Solution(NamedTuple):
    """What a solve found, and how far to trust it.

    Attributes:
        probs: The distribution of each row `(n, K)`.
        objective: Its value, with the likelihood and the penalty, without the minimax tie-break.
        gap: A bound on `objective` minus the optimum.
        converged: Whether the stopping rule was met.
        n_iter: The steps taken.
        reached: Whether each row is connected to some evidence `(n,)`. Others are uniform, unless
            a penalty moves them.
    """

    probs: jax.Array
    objective: jax.Array
    gap: jax.Array
    converged: jax.Array
    n_iter: jax.Array
    reached: jax.Array


class Form(NamedTuple):
    """The choices that fix the compiled program."""

    criterion: Criterion
    constraint: Constraint
    solver: Solver
    massless: bool  # whether some rows may have no mass

    @property
    def method(self) -> ModuleType:
        return METHODS[self.criterion, self.solver]


class Inputs(NamedTuple):
    """The arrays of one solve."""

    cover: Cover  # without its rows
    evidence: Any
    point: Any  # of each row of `evidence`
    b: Any
    strength: Any
    tol: Any
    max_iter: Any
    penalty: Penalty | None = None
    start: Any = None  # per point; a row of zeros takes the default


@functools.partial(jax.jit, static_argnames="form")
def solve_points(inputs: Inputs, form: Form) -> Solution:
    """The solution on the cover's points, in one call that can be differentiated."""
    return resume(inputs, None, jnp.int32(UNLIMITED_WORK), form)[0]


def saved_size(inputs: Inputs, form: Form) -> int:
    """The length of the array that `resume` takes."""
    cover, n_classes = inputs.cover, inputs.evidence.shape[1]
    return _saved_size(len(cover.mass), n_classes, len(cover.variance), form.method)


@jax.jit
def on_rows(solution: Solution, point: jax.Array) -> Solution:
    """A solution on points, read at the given ones."""
    return solution._replace(
        probs=take(solution.probs, point), reached=take(solution.reached, point)
    )


@functools.lru_cache
def _saved_size(n_points: int, n_classes: int, n_regions: int, method: ModuleType) -> int:
    shapes = (jax.ShapeDtypeStruct(s, np.float32) for s in ((n_points, n_classes), (n_regions,)))
    blank = jax.eval_shape(functools.partial(Progress.first, method), *shapes, True)
    return sum(leaf.size for leaf in jax.tree.leaves(blank))


def resume(
    inputs: Inputs, saved: jax.Array | None, work: jax.Array, form: Form
) -> tuple[Solution, jax.Array, jax.Array]:
    """Go on from `saved`, which is at first zeros of `saved_size`, for a bounded amount of `work`.

    Returns the solution so far, what to go on from, and whether more work would change it.
    """
    start, tol = lax.stop_gradient((inputs.start, inputs.tol))
    inputs = inputs._replace(start=None, tol=None)
    if form.criterion == "minimax":
        reason = 'Minimax solutions have no gradient. Use criterion="average".'
        inputs = forbid_gradient(inputs, reason)
    problem, unit, valid = _posed(inputs, form)
    labels, fixed = problem.labels, lax.stop_gradient(problem)
    if start is not None:
        valid &= (start >= 0).all() & jnp.isfinite(start).all()

    limits = Limits(tol, jnp.where(valid, inputs.max_iter, 0), work)
    start = _start(fixed, start)
    found, progress, saved, paused = run_phases(form.method, fixed, start, saved, limits)
    p, objective, converged = found.p, found.objective, progress.state.converged
    # Until the end, the caps on the weights hide a part of the objective.
    full = fixed.coefficient * found.information
    capped = jnp.minimum(fixed.coefficient, progress.relaxation.cap) * found.information
    hidden = (full - capped).sum() if form.criterion == "average" else full.max() - capped.max()
    hidden = jnp.where(converged, 0, hidden)
    if form.criterion == "average":
        multiple = inputs.strength / unit if labels.likelihood is not None else 1 / unit
        relaxed = progress.relaxation.of(problem)
        p, objective = differentiable(
            relaxed, p, objective, converged, multiple if form.massless else None
        )

    probs, reached = jnp.where(labels.free, p, labels.start), labels.reached
    if form.massless:
        # Under differentiation `p` has them in place already, which the derivative of this needs.
        probs = jnp.where(problem.cover.mass[:, None] > 0, probs, p)
        probs, placed = place_massless(problem, probs)
        reached |= placed
    probs, objective, gap = (
        jnp.where(valid, value, jnp.nan)
        for value in (probs, unit * (objective + hidden), unit * (found.gap + hidden))
    )
    converged &= jnp.isfinite(objective)
    return Solution(probs, objective, gap, converged, progress.n_iter, reached), saved, paused


def _posed(inputs: Inputs, form: Form) -> tuple[Problem, jax.Array, jax.Array]:
    """The problem in units where coefficients are near one, that unit, and whether it is valid."""
    cover, penalty = inputs.cover, inputs.penalty
    penalised = None if penalty is None else penalty.point
    labels = label_terms(cover, inputs.evidence, inputs.point, form.constraint, inputs.b, penalised)
    average = form.criterion == "average"
    coefficient = cover.average_coefficient if average else cover.max_coefficient
    valid = labels.feasible & jnp.isfinite(coefficient).all()
    if labels.likelihood is not None:
        coefficient *= inputs.strength
        valid &= inputs.strength > 0
    if penalty is None:  # Then nothing moves the regions that no label reaches.
        coefficient = jnp.where(cover.region_means(labels.reached) > 0, coefficient, 0)

    unit = jnp.exp(jnp.log(lax.stop_gradient(coefficient)).mean(where=coefficient > 0))
    unit = jnp.where(unit > 0, unit, 1)

    def rescaled(term: Any) -> Any:
        return None if term is None else dataclasses.replace(term, weight=term.weight / unit)

    labels, penalty = (
        dataclasses.replace(labels, likelihood=rescaled(labels.likelihood)),
        rescaled(penalty),
    )
    return Problem.weighted(cover, labels, coefficient / unit, penalty), unit, valid


def _start(problem: Problem, given: jax.Array | None) -> jax.Array:
    """The default start, or the given one with its labelled rows set right.

    Zeros are lifted, and so is a class that has all but vanished from a component.
    """
    default = floored(problem.labels.start)
    if given is None:
        return default
    component = problem.cover.component
    peak = take(jax.ops.segment_max(given * problem.labels.free, component, len(given)), component)
    zero = given < jnp.finfo(given.dtype).eps ** 2
    lifted = jnp.where(zero, LEAST_START, given + jnp.maximum(LEAST_START - peak, 0))
    return jnp.where(
        given.any(axis=1, keepdims=True), problem.from_logits(jnp.log(lifted)), default
    )
