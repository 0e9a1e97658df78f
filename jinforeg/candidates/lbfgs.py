"""Preconditioned L-BFGS in one small loop.

`optax.lbfgs` takes no changing preconditioner, and its line search takes most of a first call to
compile. Here each pass of the loop evaluates the objective once, and accepts or shortens the step.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

MEMORY = 10
SUFFICIENT_DECREASE = 1e-4
BACKTRACK = 0.3
# Along negative curvature the model of the Hessian is too cautious, so steps grow instead.
EXPAND = 2.0
# The decrement is only an estimate, so one small value proves little.
QUIET_STEPS = 3


class Evaluation(NamedTuple):
    """The objective at a point. `rounding` bounds the error in `value`."""

    value: jax.Array
    gradient: jax.Array
    curvature: jax.Array
    rounding: jax.Array


class Minimum(NamedTuple):
    point: jax.Array
    value: jax.Array
    n_iter: jax.Array
    converged: jax.Array


class _State(NamedTuple):
    point: jax.Array
    value: jax.Array
    gradient: jax.Array
    direction: jax.Array
    moves: jax.Array
    changes: jax.Array
    n_pairs: jax.Array
    n_quiet: jax.Array
    n_iter: jax.Array


def minimise(
    evaluate: Callable[[jax.Array], Evaluation],
    precondition: Callable[[jax.Array, jax.Array], jax.Array],
    start: jax.Array,
    tol: ArrayLike,
    max_iter: ArrayLike,
) -> Minimum:
    """Descend until the predicted decrease is below `tol * (1 + value)`.

    `precondition(curvature, vector)` applies a positive guess of the inverse Hessian.
    """

    def step(state: _State) -> _State:
        point = state.point + state.direction
        new = evaluate(point)
        first = state.n_iter == 0
        slope = jnp.sum(state.gradient * state.direction)
        new_slope = jnp.sum(new.gradient * state.direction)
        # Near the optimum values drown in rounding, but the trapezoid rule on slopes does not.
        decrease = state.value - new.value
        decrease = jnp.where(abs(decrease) <= new.rounding, -(slope + new_slope) / 2, decrease)
        accept = first | (decrease >= -SUFFICIENT_DECREASE * slope)
        curved = new_slope > slope * (1 - SUFFICIENT_DECREASE)
        keep = accept & curved & ~first

        slot = state.n_pairs % (MEMORY + 1)  # A spare slot takes the pairs that are not kept.
        scale = jax.lax.rsqrt(jnp.where(keep, new_slope - slope, 1))
        moves = state.moves.at[slot].set(jnp.where(keep, scale * state.direction, 0))
        change = new.gradient - state.gradient
        changes = state.changes.at[slot].set(jnp.where(keep, scale * change, 0))
        n_pairs = state.n_pairs + keep
        direction = -_inverse_hessian_product(
            new.gradient, moves, changes, n_pairs, lambda v: precondition(new.curvature, v)
        )
        quiet = -jnp.sum(direction * new.gradient) <= tol * (1 + new.value)
        retry = jnp.where(accept, EXPAND, BACKTRACK) * state.direction
        accepted, direction = (point, *new[:2]), jnp.where(first | keep, direction, retry)
        best = jax.tree.map(lambda new, old: jnp.where(accept, new, old), accepted, state[:3])
        n_quiet = jnp.where(accept, (state.n_quiet + 1) * quiet, state.n_quiet)
        return _State._make((*best, direction, moves, changes, n_pairs, n_quiet, state.n_iter + 1))

    def unfinished(state: _State) -> jax.Array:
        return (state.n_quiet < QUIET_STEPS) & (state.n_iter < max_iter) & ~jnp.isnan(state.value)

    zeros, count = jnp.zeros_like(start), jnp.zeros((), jnp.int32)
    history = jnp.zeros((MEMORY + 1, *start.shape), start.dtype)
    value = jnp.zeros((), start.dtype)
    state = _State(start, value, zeros, zeros, history, history, count, count, count)
    state = jax.lax.while_loop(unfinished, step, state)
    return Minimum(state.point, state.value, state.n_iter, state.n_quiet >= QUIET_STEPS)


def _inverse_hessian_product(
    vector: jax.Array,
    moves: jax.Array,
    changes: jax.Array,
    n_pairs: jax.Array,
    precondition: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """The two-loop recursion, on pairs scaled so that `move . change = 1`."""

    def backward(vector: jax.Array, slot: jax.Array) -> tuple[jax.Array, jax.Array]:
        weight = jnp.sum(moves[slot] * vector)
        return vector - weight * changes[slot], weight

    def forward(vector: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        slot, weight = pair
        return vector + (weight - jnp.sum(changes[slot] * vector)) * moves[slot], None

    newest_first = (n_pairs - 1 - jnp.arange(MEMORY)) % (MEMORY + 1)
    vector, weights = jax.lax.scan(backward, vector, newest_first)
    newest = changes[newest_first[0]]
    stiffness = jnp.where(n_pairs > 0, jnp.sum(newest * precondition(newest)), 1)
    vector = precondition(vector) / stiffness
    return jax.lax.scan(forward, vector, (newest_first, weights), reverse=True)[0]
