"""Everything that jinforeg asks of jaxopt, which is no longer maintained and so stays in here."""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

# jaxopt's line search accepts any step shorter than sqrt(eps), even one that overshoots, and so
# jitters by that much. It is given probabilities this many times larger.
STRETCH = 32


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
        maxiter=precision.nmant + 12,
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
    start: jax.Array,
    free: jax.Array,
    floor: float,
    n_steps: int,
) -> jax.Array:
    """Descend over the `free` entries, which keep each row's sum and stay above `floor`."""
    jaxopt = _jaxopt()
    room = jnp.where(free, start - floor, 0).sum(axis=1, keepdims=True)

    def project(p: jax.Array, _: Any) -> jax.Array:
        scaled = p / STRETCH / jnp.where(room > 0, room, 1)
        scaled -= jnp.where(free, scaled, scaled.min()).max(axis=1, keepdims=True)
        # An entry more than 1 below the largest is projected to zero.
        unit = jax.vmap(jaxopt.projection.projection_simplex)(jnp.where(free, scaled, -2))
        return STRETCH * jnp.where(free, floor + room * unit, start)

    def stretched(p: jax.Array) -> jax.Array:
        return STRETCH**2 * objective(p / STRETCH)

    solver = jaxopt.ProjectedGradient(
        stretched, project, maxiter=n_steps, maxls=60, tol=0, implicit_diff=False, unroll=False
    )
    return solver.run(STRETCH * start, None).params / STRETCH
