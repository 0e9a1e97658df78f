"""Preconditioned L-BFGS in one small loop.

`optax.lbfgs` takes no changing preconditioner, and its line search takes most of a first call to
compile. Here each pass of the loop evaluates the objective once, and accepts or shortens the step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jinforeg.loops import chosen, repeat, updated, while_loop
from jinforeg.numerics import namespace

MEMORY = 10
SUFFICIENT_DECREASE = 1e-4
BACKTRACK = 0.3
# Along negative curvature the model of the Hessian is too cautious, so steps grow instead.
EXPAND = 2.0
# The decrement is only an estimate, so one small value proves little.
QUIET_STEPS = 3


class Evaluation(NamedTuple):
    """The objective at a point. `rounding` bounds the error in `value`."""

    value: Any
    gradient: Any
    curvature: Any
    rounding: Any


class Minimum(NamedTuple):
    point: Any
    value: Any
    n_iter: Any
    converged: Any


class _State(NamedTuple):
    point: Any
    value: Any
    gradient: Any
    direction: Any
    moves: Any
    changes: Any
    n_pairs: Any
    n_quiet: Any
    n_iter: Any


def minimise(
    evaluate: Callable[[Any], Evaluation],
    precondition: Callable[[Any, Any], Any],
    start: Any,
    tol: Any,
    max_iter: Any,
) -> Minimum:
    """Descend until the predicted decrease is below `tol * (1 + value)`.

    `precondition(curvature, vector)` applies a positive guess of the inverse Hessian.
    """

    xp = namespace(start)

    def step(state: _State) -> _State:
        point = state.point + state.direction
        new = evaluate(point)
        first = state.n_iter == 0
        slope, new_slope = (_dot(g, state.direction) for g in (state.gradient, new.gradient))
        # Near the optimum values drown in rounding, but the trapezoid rule on slopes does not.
        decrease = state.value - new.value
        decrease = chosen(abs(decrease) <= new.rounding, -(slope + new_slope) / 2, decrease)
        accept = first | (decrease >= -SUFFICIENT_DECREASE * slope)
        curved = new_slope > slope * (1 - SUFFICIENT_DECREASE)
        keep = accept & curved & ~first

        slot = state.n_pairs % (MEMORY + 1)  # A spare slot takes the pairs that are not kept.
        scale = chosen(keep, new_slope - slope, 1.0) ** -0.5
        pair = scale * state.direction, scale * (new.gradient - state.gradient)
        move, change = chosen(keep, pair, (zeros, zeros))
        moves, changes = updated(state.moves, slot, move), updated(state.changes, slot, change)
        n_pairs = state.n_pairs + keep
        direction = -_inverse_hessian_product(
            new.gradient, moves, changes, n_pairs, lambda v: precondition(new.curvature, v)
        )
        quiet = -_dot(direction, new.gradient) <= tol * (1 + new.value)
        retry = chosen(accept, EXPAND, BACKTRACK) * state.direction
        best = chosen(accept, (point, *new[:2]), state[:3])
        direction = chosen(first | keep, direction, retry)
        n_quiet = chosen(accept, (state.n_quiet + 1) * quiet, state.n_quiet)
        return _State._make((*best, direction, moves, changes, n_pairs, n_quiet, state.n_iter + 1))

    def unfinished(state: _State) -> Any:
        return (state.n_quiet < QUIET_STEPS) & (state.n_iter < max_iter) & ~xp.isnan(state.value)

    zeros, count = xp.zeros_like(start), xp.int32(0)
    moves, changes = xp.zeros((2, MEMORY + 1, *start.shape), start.dtype)
    state = _State(start, zeros.sum(), zeros, zeros, moves, changes, count, count, count)
    state = while_loop(unfinished, step, state)
    return Minimum(state.point, state.value, state.n_iter, state.n_quiet >= QUIET_STEPS)


def _inverse_hessian_product(
    vector: Any, moves: Any, changes: Any, n_pairs: Any, precondition: Callable[[Any], Any]
) -> Any:
    """The two-loop recursion, on pairs scaled so that `move . change = 1`."""
    xp = namespace(vector)
    n_used = MEMORY if xp is not np else min(n_pairs, MEMORY)
    newest_first = (n_pairs - 1 - xp.arange(MEMORY)) % (MEMORY + 1)

    def backward(age: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        (vector, weights), slot = state, newest_first[age]
        weight = _dot(moves[slot], vector)
        return vector - weight * changes[slot], updated(weights, age, weight)

    def forward(turn: Any, vector: Any) -> Any:
        age = n_used - 1 - turn
        slot = newest_first[age]
        return vector + (weights[age] - _dot(changes[slot], vector)) * moves[slot]

    vector, weights = repeat(n_used, backward, (vector, xp.zeros(MEMORY, vector.dtype)))
    newest = changes[newest_first[0]]
    stiffness = chosen(n_pairs > 0, _dot(newest, precondition(newest)), 1.0)
    return repeat(n_used, forward, precondition(vector) / stiffness)


def _dot(a: Any, b: Any) -> Any:
    return np.vdot(a, b) if namespace(a) is np else (a * b).sum()
