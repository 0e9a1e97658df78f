"""`solve` one step at a time, in the form of jaxopt's solvers."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jinforeg.checks import forbid_gradient, is_traced
from jinforeg.convex.chunks import in_chunks, under_jit
from jinforeg.convex.core import UNLIMITED_WORK, Form, Inputs, Solver, on_rows, resume, saved_size
from jinforeg.convex.descent import ROUND_STEPS
from jinforeg.convex.solve import pose, start_on_points
from jinforeg.covers.cover import Cover
from jinforeg.types import Constraint, Criterion, MatrixLike, pytree

_resume = jax.jit(resume, static_argnames="form")


class StepState(NamedTuple):
    """Where a `Stepper` stands.

    Attributes:
        probs: The distribution of each row `(n, K)`, after the constraint was applied.
        objective: As in `Solution`.
        gap: As in `Solution`.
        converged: As in `Solution`. Further updates then change nothing.
        n_iter: The steps taken since the last start.
        saved: The solver's own state.
    """

    probs: jax.Array
    objective: jax.Array
    gap: jax.Array
    converged: jax.Array
    n_iter: jax.Array
    saved: jax.Array


@pytree
class Stepper:
    """A posed problem and its solver, from `stepper`. It is a pytree, so `jit` can take it."""

    cover: Cover
    inputs: Inputs
    form: Form = dataclasses.field(metadata={"static": True})

    def init_state(self, probs: ArrayLike | None = None) -> StepState:
        """The state before the first step.

        Args:
            probs: Where to start `(n, K)`. By default, where `solve` does.

        Returns:
            The state, whose `probs` meet the constraint.
        """
        saved = jnp.zeros(saved_size(self.inputs, self.form), self.cover.mass.dtype)
        return self._advanced(probs, saved, jnp.int32(0))

    def update(self, probs: ArrayLike, state: StepState) -> tuple[jax.Array, StepState]:
        """One Newton step, or one round of 50 jaxopt steps.

        Args:
            probs: `state.probs` to go on, or others `(n, K)` to start afresh from those.
            state: From `init_state` or the last update.

        Returns:
            The new probabilities and the new state.
        """
        saved, n_iter = _kept(jnp.asarray(probs), state)
        n_steps = ROUND_STEPS if self.form.solver == "jaxopt" else 1
        state = self._advanced(probs, saved, n_iter + n_steps)
        return state.probs, state

    def _advanced(self, probs: ArrayLike | None, saved: jax.Array, until: jax.Array) -> StepState:
        inputs = self.inputs._replace(max_iter=until)
        if probs is not None:
            start = start_on_points(self.cover, probs, inputs.evidence.shape[1])
            inputs = inputs._replace(start=start)
        if is_traced(inputs, saved) or under_jit():
            inputs, saved = forbid_gradient((inputs, saved), "Steps have no gradient. Use solve.")
            solution, saved, _ = _resume(inputs, saved, jnp.int32(UNLIMITED_WORK), self.form)
        else:
            solution, saved = in_chunks(inputs, self.form, saved)
        found = on_rows(solution, self.cover.rows.point)
        return StepState(
            found.probs, found.objective, found.gap, found.converged, found.n_iter, saved
        )


@jax.jit
def _kept(probs: jax.Array, state: StepState) -> tuple[jax.Array, jax.Array]:
    """The saved state and the step count, or zeros if the caller has moved `probs`."""
    if probs.shape != state.probs.shape:
        raise ValueError(f"probs must have shape {state.probs.shape}, not {probs.shape}.")
    same = (probs == state.probs).all()
    return jnp.where(same, state.saved, 0), jnp.where(same, state.n_iter, 0)


def stepper(
    cover: Cover,
    y: MatrixLike,
    *,
    criterion: Criterion = "average",
    constraint: Constraint = "fixed",
    b: ArrayLike = 0.0,
    strength: ArrayLike = 1.0,
    n_classes: int | None = None,
    tol: float | None = None,
    penalty: Callable[[jax.Array], ArrayLike] | None = None,
    solver: Solver = "newton",
) -> Stepper:
    """The solver of `solve`, to be stepped by hand with `init_state` and `update`.

    Args:
        cover: The regions over `n` rows, such as `knn_cover(X)`.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        criterion: As in `solve`.
        constraint: As in `solve`.
        b: As in `solve`.
        strength: As in `solve`.
        n_classes: As in `solve`.
        tol: As in `solve`.
        penalty: As in `solve`.
        solver: As in `solve`.

    Returns:
        The solver, whose steps are those that `solve` takes.

    >>> from jinforeg import knn_cover
    >>> steps = stepper(knn_cover([[0.0], [1.0], [2.1], [3.3]], k=1), [0, -1, -1, 1], b=0.05)
    >>> state = steps.init_state()
    >>> probs = state.probs
    >>> while not state.converged:
    ...     probs, state = steps.update(probs, state)
    >>> probs.argmax(axis=1).tolist()
    [0, 0, 1, 1]
    """
    settings = criterion, constraint, b, strength, n_classes, tol, None, penalty, solver
    return Stepper(cover, *pose(cover, y, *settings))
