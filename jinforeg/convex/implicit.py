"""Derivatives of the average criterion's optimum, from its optimality conditions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinforeg.checks import forbid_gradient
from jinforeg.convex.hessian import Hessian
from jinforeg.convex.jaxopt_tools import root_tangent
from jinforeg.convex.newton import Optimum, minimise_average, patches_of
from jinforeg.convex.problem import Problem

CG_MAX_ITER = 10_000


@jax.custom_jvp
def average_optimum(problem: Problem, tol: jax.Array, max_iter: jax.Array) -> Optimum:
    """`minimise_average`, differentiable once in either mode at the cost of one linear solve."""
    return minimise_average(problem, tol, max_iter)


@average_optimum.defjvp
def _average_optimum_jvp(primals: Any, tangents: Any) -> tuple[Optimum, Optimum]:
    problem, tol, max_iter = forbid_gradient(primals, "solve has first derivatives only.")
    optimum = minimise_average(problem, tol, max_iter)
    p = optimum.p
    hessian = Hessian(problem, p, optimum.objective, problem.gradient(p), patches_of(problem))

    leaves, structure = jax.tree.flatten(problem)
    real = [i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    parameters, moves = (
        {i: tree[i] for i in real} for tree in (leaves, jax.tree.leaves(tangents[0]))
    )

    def with_parameters(parameters: dict[int, jax.Array]) -> Problem:
        return jax.tree.unflatten(structure, [parameters.get(i, x) for i, x in enumerate(leaves)])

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
        change, solved = hessian.solve(right / p, tolerance, CG_MAX_ITER)
        # A lane that failed spoils its gradient, unless nothing depends on it.
        return jnp.where((solved & optimum.converged) | ~right.any(), change, jnp.nan)

    def solve(right: jax.Array) -> jax.Array:
        return lax.custom_linear_solve(
            lambda change: p * hessian.times(change), p * right, invert, symmetric=True
        )

    change = root_tangent(residual, jnp.zeros_like(p), parameters, moves, solve)
    dp = jax.jvp(carried, (parameters,), (moves,))[1] + p * change
    _, rise = jax.jvp(
        lambda p, parameters: with_parameters(parameters).value(p)[0], (p, parameters), (dp, moves)
    )
    # The gap of an exact solution is zero at every parameter.
    discrete = np.zeros((), jax.dtypes.float0)
    return optimum, Optimum(dp, rise, jnp.zeros_like(optimum.gap), discrete, discrete)  # type: ignore[arg-type]
