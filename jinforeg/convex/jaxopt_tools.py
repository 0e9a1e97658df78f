"""Everything that jinforeg asks of jaxopt, which is no longer maintained and so stays in here."""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp


@functools.cache
def _jaxopt() -> ModuleType:
    """Imported on first use, since the estimators never need it, and without its notice."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import jaxopt
    return jaxopt


def bisect(function: Callable[[jax.Array], jax.Array], limit: float, dtype: Any) -> jax.Array:
    """The root of a monotone function in `[-limit, limit]`, to the precision of `dtype`."""
    precision = jnp.finfo(dtype)
    solver = _jaxopt().Bisection(
        lambda x: function(x.astype(dtype)).astype(x.dtype),
        lower=-limit,
        upper=limit,
        maxiter=precision.nmant + 14,
        tol=2 * float(precision.eps),
        check_bracket=False,
        unroll=False,
    )
    solver.implicit_diff = False
    return solver.run().params.astype(dtype)


def root_tangent(
    residual: Callable[[jax.Array, Any], jax.Array],
    root: jax.Array,
    parameters: Any,
    tangents: Any,
    solve: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """How the root of `residual` moves with its parameters; `solve` inverts its Jacobian.

    jaxopt's own linear solver is far off in float32 on ill-conditioned covers.
    """
    return _jaxopt().implicit_diff.root_jvp(
        residual, root, (parameters,), (tangents,), solve=lambda _, right: solve(right)
    )


def projected_gradient(
    objective: Callable[[jax.Array], jax.Array],
    project: Callable[[jax.Array], jax.Array],
    velocity: jax.Array,
    momentum: jax.Array,
    n_steps: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Accelerated steps of size one from zero: the point, and its `velocity` and `momentum`.

    The momentum restarts when a step turns uphill (O'Donoghue and Candès). jaxopt's line search is
    left out: it compares values, which in float32 cannot tell good steps from bad near the optimum.
    """
    solver = _jaxopt().ProjectedGradient(
        objective, lambda x, _: project(x), stepsize=1.0, implicit_diff=False, unroll=False
    )
    zero = jnp.zeros_like(velocity)

    def step(_: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        old, ahead, t = carry
        x, state = solver.update(old, solver.init_state(zero)._replace(velocity=ahead, t=t))
        uphill = ((ahead - x) * (x - old)).sum() > 0
        return x, jnp.where(uphill, x, state.velocity), jnp.where(uphill, 1, state.t)

    x, ahead, momentum = jax.lax.fori_loop(jnp.int32(0), n_steps, step, (zero, velocity, momentum))
    return x, ahead - x, momentum
