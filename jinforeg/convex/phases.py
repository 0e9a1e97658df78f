"""Solve a problem through a short sequence of easier ones, each from the last one's optimum.

Stiff regions. Where density varies widely, some regions weigh so much that their points agree to
the last digit, and the rounding of their terms hides the forces that move them together. So the
weights start under a cap. After each phase, a capped region whose points still differ gets the
weight that will bring them together, or its true weight if that is less.

The budget. The solvers spend the budget of `"expected"` exactly, as every optimum without a penalty
does. With one, the budget is dropped if its multiplier ends negative, and restored if overspent.
"""

import dataclasses
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jinforeg.convex import first_order, minimax, newton
from jinforeg.convex.newton import Limits, Optimum
from jinforeg.convex.problem import LEAST_START, NEGLIGIBLE, Problem

# The first cap is the least weight times the precision to this power: 1e4 times in float32.
FIRST_CAP_POWER = -0.6
# The spread of the probabilities, in rounding errors, that a capped region may keep.
RIGID = 16.0
# A class much rarer than this counts ever less in that spread.
VANISHING = 1e-6
# A start this near the budget's limit is taken to lie on it.
ON_LIMIT = 1e-3

METHODS: dict[tuple[str, str], ModuleType] = {
    ("average", "newton"): newton,
    ("average", "jaxopt"): first_order,
    ("minimax", "newton"): minimax,
}


class Relaxation(NamedTuple):
    """How one phase's problem differs from the true one."""

    cap: jax.Array  # per region
    binding: jax.Array  # whether the budget is kept
    restored: jax.Array  # whether it has been dropped and found necessary

    def of(self, problem: Problem) -> Problem:
        labels = problem.labels
        if problem.penalty is not None:
            budget = jax.tree.map(lambda x: x * self.binding, labels.budget)
            problem = dataclasses.replace(
                problem, labels=dataclasses.replace(labels, budget=budget)
            )
        full = problem.coefficient
        return problem.reweighted(jnp.where(full > self.cap, self.cap, full))


class Progress(NamedTuple):
    """All that a solve needs to go on.

    Between phases and calls it is saved as one flat array, which is far cheaper to compile for and
    to pass than its parts. Zeros stand for a solve that has not begun.
    """

    begun: jax.Array
    relaxation: Relaxation
    state: Any  # the method's own
    earlier_steps: jax.Array  # those of the phases before

    @classmethod
    def first(cls, method: ModuleType, p: jax.Array, cap: jax.Array, binding: Any) -> "Progress":
        relaxation = Relaxation(cap, jnp.array(binding), jnp.array(False))
        return cls(jnp.array(True), relaxation, method.first_state(p, cap), jnp.int32(0))

    @property
    def n_iter(self) -> jax.Array:
        return self.earlier_steps + jnp.maximum(self.state.n_iter, 0)


def run_phases(
    method: ModuleType, problem: Problem, start: jax.Array, saved: jax.Array | None, limits: Limits
) -> tuple[Optimum, Progress, jax.Array, jax.Array]:
    """Go on from `saved`, or else from `start`, until a limit is met.

    Returns the last point, the progress and its saved form, and whether only the work ran out.
    """
    first, unpacked = ravel_pytree(
        Progress.first(method, start, *_first_relaxation(problem, start))
    )
    saved = first if saved is None else jnp.where(unpacked(saved).begun, saved, first)

    def phase(carry: tuple) -> tuple:
        old, work = unpacked(carry[0]), carry[2]
        left = Limits(limits.tol, limits.max_iter - old.earlier_steps, work)
        state, found, work = method.minimise(old.relaxation.of(problem), old.state, left)
        relaxation, changed = _revised(problem, old.relaxation, found)
        new, again = old._replace(state=state), state.converged & changed
        restarted = method.restarted(state, _lifted(problem, found.p))
        following = Progress(new.begun, relaxation, restarted, new.n_iter)
        saved = jnp.where(again, ravel_pytree(following)[0], ravel_pytree(new)[0])
        return saved, found, work, again & (work > 0) & (new.n_iter < limits.max_iter)

    zero = jnp.zeros((), start.dtype)
    carry = saved, Optimum(start, zero, zero, problem.coefficient, zero), limits.work, True
    saved, found, work, _ = lax.while_loop(lambda carry: carry[3], phase, carry)
    progress = unpacked(saved)
    paused = (work <= 0) & (progress.n_iter < limits.max_iter) & ~progress.state.converged
    return found, progress, saved, paused


def _first_relaxation(problem: Problem, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first cap, and whether the budget is kept at first."""
    first = float(jnp.finfo(start.dtype).eps) ** FIRST_CAP_POWER * problem.least_weight
    cap = jnp.full_like(problem.coefficient, first)
    labels, binding = problem.labels, jnp.array(True)
    if problem.penalty is not None and labels.budget is not None:
        binding = labels.budget.excess(start) >= -ON_LIMIT
    return cap, binding


def _lifted(problem: Problem, p: jax.Array) -> jax.Array:
    """A class that vanished in one phase may be wanted in the next.

    The same lift everywhere keeps stiff regions level.
    """
    return p + LEAST_START * (problem.labels.free & (p < NEGLIGIBLE)).any()


def _revised(problem: Problem, old: Relaxation, found: Optimum) -> tuple[Relaxation, jax.Array]:
    """The next phase's relaxation, and whether it differs."""
    # The force through a region is its weight times this spread, and hardly depends on the weight.
    cover = problem.cover
    squares = cover.members.sum_terms(
        _squared_gap, cover.weight, found.p, cover.region_means(found.p)
    )
    spread = jnp.sqrt(squares) / (RIGID * jnp.finfo(found.p.dtype).eps)
    capped = problem.coefficient > old.cap
    loose = (capped & (spread > 1)).any()
    cap = jnp.where(capped & loose, old.cap * jnp.maximum(2 * spread, 1), old.cap)
    if problem.penalty is None or (budget := problem.labels.budget) is None:
        return old._replace(cap=cap), loose
    drop = old.binding & ~old.restored & (found.multiplier < 0) & ~loose
    restore = ~old.binding & (budget.excess(found.p) > 0) & ~loose
    binding, restored = (old.binding & ~drop) | restore, (old.restored | restore) & ~loose
    return Relaxation(cap, binding, restored), loose | drop | restore


def _squared_gap(p: jax.Array, q: jax.Array) -> jax.Array:
    """About twice the divergence, except that a class which is vanishing hardly counts."""
    return ((p - q) ** 2 / (q + VANISHING)).sum(axis=-1)
