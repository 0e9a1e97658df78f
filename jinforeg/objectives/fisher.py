"""The limit of small regions: average Fisher information (eq. 2 and 6)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jinforeg.checks import check_length, is_traced
from jinforeg.numerics import float_type, floored


def fisher_information(
    conditional: Callable[[jax.Array], jax.Array],
    X: ArrayLike,
    weights: ArrayLike | None = None,
) -> jax.Array:
    """The weighted mean over rows of `sum_y p(y|x) |grad_x log p(y|x)|^2` (eq. 6).

    Args:
        conditional: Maps one row of `X` to `K` probabilities.
        X: Rows `(n, ...)` of any shape.
        weights: The weight of each row `(n,)`. By default all are equal.

    Returns:
        The mean, a scalar.

    >>> logistic = lambda x: jax.nn.softmax(jnp.array([0.0, 2 * x[0]]))
    >>> float(fisher_information(logistic, jnp.zeros((1, 1))))
    1.0
    """
    X = as_floats(X)
    weights = jnp.ones(len(X), X.dtype) if weights is None else as_floats(weights)
    check_length("weights", weights.shape, len(X))
    output = jax.eval_shape(conditional, X[0])
    if output.ndim != 1:
        raise ValueError(f"conditional must map one row to K probabilities, not {output.shape}.")
    jacobian = jax.jacfwd if X[0].size <= output.size else jax.jacrev

    def at(x: jax.Array) -> jax.Array:
        slopes, p = jacobian(lambda x: (conditional(x),) * 2, has_aux=True)(x)
        return ((slopes.reshape(len(p), -1) ** 2).sum(axis=1) / floored(p)).sum()

    return jnp.average(jax.vmap(at)(X), weights=weights)


def as_floats(values: ArrayLike) -> jax.Array:
    """`values` as JAX floats. Integers on the host are converted there, where they cannot wrap."""
    if not (is_traced(values) or isinstance(values, jax.Array)):
        values = np.asarray(values)
        values = values.astype(float_type()) if values.dtype.kind in "iu" else values
    values = jnp.asarray(values)
    return values.astype(jnp.result_type(values, float))
