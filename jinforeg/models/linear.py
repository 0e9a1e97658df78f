"""The maximum-entropy model: class probabilities that are log-linear in the features."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import scipy.special

from jinforeg.checks import is_traced


class LinearModel(NamedTuple):
    """`p(y|x) = softmax(x @ weights + bias)`. Runs in NumPy unless something is traced.

    >>> import numpy as np
    >>> LinearModel(np.zeros((3, 2)), np.zeros(2)).proba(np.ones((1, 3))).tolist()
    [[0.5, 0.5]]
    """

    weights: Any  # (features, K)
    bias: Any  # (K,)

    def logits(self, X: Any) -> Any:
        """Unnormalised log probabilities for the rows of `X`."""
        return matmul(X, self.weights) + self.bias[None, :]

    def log_proba(self, X: Any) -> Any:
        """`log p(y|x)` for the rows of `X`."""
        logits = self.logits(X)
        return (jax.nn if is_traced(logits) else scipy.special).log_softmax(logits, axis=-1)

    def proba(self, X: Any) -> Any:
        """`p(y|x)` for the rows of `X`."""
        logits = self.logits(X)
        return (jax.nn if is_traced(logits) else scipy.special).softmax(logits, axis=-1)


def matmul(left: Any, right: Any) -> Any:
    """`left @ right`: at full precision under tracing, else in NumPy, which compiles nothing."""
    if is_traced(left, right):
        return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)
    left, right = jax.device_get((left, right))
    return left @ right
