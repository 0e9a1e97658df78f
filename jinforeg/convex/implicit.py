"""Derivatives of the average criterion's optimum, from its optimality conditions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jinforeg.checks import forbid_gradient
from jinforeg.convex.hessian import Hessian, Search
from jinforeg.convex.jaxopt_tools import root_tangent
from jinforeg.convex.massless import latent_coefficient, place_massless
from jinforeg.convex.newton import patches_of
from jinforeg.convex.problem import Problem
from jinforeg.numerics import floored

CG_MAX_ITER = 10_000


@jax.custom_jvp
def differentiable(
    problem: Problem,
    p: jax.Array,
    objective: jax.Array,
    converged: jax.Array,
    multiple: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """A solver's `p` and `objective`, with derivatives in `problem` that cost one linear solve.

    If some points may have no mass, `multiple` is the problem's coefficients over `M*/V`.
    """
    return p, objective


def _tangents(primals: Any, tangents: Any) -> Any:
    problem, found, objective, converged, multiple = forbid_gradient(
        primals, "solve has first derivatives only."
    )
    p, size = found, objective + problem.penalty_size(found)
    hessian = Hessian(problem, p, size, problem.gradient(p), patches_of(problem), problem.is_stiff)
    latent: Any = 0
    if multiple is not None:
        # Regions with one point of mass carry no information, but would with more.
        latent = jnp.where(
            problem.cover.informative, 0, multiple * latent_coefficient(problem.cover)
        )
        p = floored(place_massless(problem, p)[0])

    leaves, structure = jax.tree.flatten(problem)
    moves = {
        i: move
        for i, move in enumerate(jax.tree.leaves(tangents[0]))
        if not isinstance(move, SymbolicZero) and move.dtype != jax.dtypes.float0
    }
    parameters = {i: leaves[i] for i in moves}

    def with_parameters(parameters: dict[int, jax.Array]) -> Problem:
        other = jax.tree.unflatten(structure, [parameters.get(i, x) for i, x in enumerate(leaves)])
        return dataclasses.replace(other, coefficient=other.coefficient + latent)

    def carried(parameters: dict[int, jax.Array]) -> jax.Array:
        """`p`, moved just enough to meet the constraints at other parameters."""
        other = with_parameters(parameters)
        moved = other.from_logits(jnp.log(p))
        if (budget := other.labels.budget) is not None:
            moved += p * hessian.spend * (budget.limit - (budget.cost * moved).sum())
        return p + (moved - lax.stop_gradient(moved))

    def residual(change: jax.Array, parameters: dict[int, jax.Array]) -> jax.Array:
        return with_parameters(parameters).gradient(carried(parameters) * (1 + change))

    def invert(_: Any, right: jax.Array) -> jax.Array:
        tolerance = float(jnp.finfo(p.dtype).eps) ** 0.7
        change, search = hessian.solve(right / found, tolerance, CG_MAX_ITER, Search.blank(p, True))
        # A lane that failed spoils its gradient, unless nothing depends on it.
        return jnp.where((~search.going & converged) | ~right.any(), change, jnp.nan)

    def solve(right: jax.Array) -> jax.Array:
        return lax.custom_linear_solve(
            lambda change: found * hessian.times(change), found * right, invert, symmetric=True
        )

    change = root_tangent(residual, jnp.zeros_like(p), parameters, moves, solve)
    dp = jax.jvp(carried, (parameters,), (moves,))[1] + p * change
    _, rise = jax.jvp(
        lambda p, parameters: with_parameters(parameters).value(p)[0], (p, parameters), (dp, moves)
    )
    return (p, objective), (dp, rise)


differentiable.defjvp(_tangents, symbolic_zeros=True)
