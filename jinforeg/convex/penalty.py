"""A caller's own convex term, with the derivatives that the solvers need, by autodiff."""

import jax
import jax.numpy as jnp
import numpy as np

from jinforeg.convex.closures import Closure
from jinforeg.numerics import take
from jinforeg.types import pytree

# Random signs that estimate the Hessian's diagonal. One is exact for a term that is separable.
N_PROBES = 4


@pytree
class Penalty:
    """`weight * function(p[point])`: a function of the rows, as one of the cover's points."""

    function: Closure
    point: jax.Array
    weight: jax.Array

    @jax.jit
    def value(self, p: jax.Array) -> jax.Array:
        return self.weight * self.function(take(p, self.point))

    @jax.jit
    def gradient(self, p: jax.Array) -> jax.Array:
        return jax.grad(self.value)(p)

    @jax.jit
    def curvature(self, p: jax.Array, change: jax.Array) -> jax.Array:
        """The Hessian times `change`."""
        return jax.jvp(self.gradient, (p,), (change,))[1]

    @jax.jit
    def stiffness(self, p: jax.Array) -> jax.Array:
        """Each entry's curvature for relative changes, by Hutchinson's estimator.

        A term of low rank, such as one on the class shares, counts for little here. Conjugate
        gradients take it out in a few steps anyway.
        """
        signs = random_signs((N_PROBES, *p.shape), p.dtype)
        return jnp.abs(jax.vmap(lambda sign: self.curvature(p, p * sign))(signs)).mean(axis=0)

    @jax.jit
    def size(self, p: jax.Array) -> jax.Array:
        """What sets the rounding error of a term that may be negative, or zero at its optimum."""
        second_order = jnp.finfo(p.dtype).eps * len(p) ** 0.5 * self.stiffness(p)
        return 2 * jnp.abs(self.value(p)) + (p * (jnp.abs(self.gradient(p)) + second_order)).sum()

    def influence(self, p: jax.Array) -> jax.Array:
        """A column that is zero at the points which the term ignores near `p`."""
        return (jnp.abs(self.gradient(p)) + self.stiffness(p)).sum(axis=1, keepdims=True)


def random_signs(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Fixed signs from an integer hash, which compiles far sooner than `jax.random`."""
    bits = jnp.arange(np.prod(shape), dtype=jnp.uint32).reshape(shape)
    for multiplier in (0x7FEB352D, 0x846CA68B):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    return 1 - 2 * (bits >> 31).astype(dtype)
