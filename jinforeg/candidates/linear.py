"""The maximum-entropy model: class probabilities that are log-linear in the features."""

from typing import NamedTuple

import jax
import scipy.special

from jinforeg.checks import is_traced
from jinforeg.numerics import matmul
from jinforeg.types import Array, MatrixLike


class LinearModel(NamedTuple):
    """`p(y|x) = softmax(x @ weights + bias)`. Runs in NumPy unless something is traced.

    Attributes:
        weights: `(d, K)`.
        bias: `(K,)`.

    >>> import numpy as np
    >>> LinearModel(np.zeros((3, 2)), np.zeros(2)).proba(np.ones((1, 3))).tolist()
    [[0.5, 0.5]]
    """

    weights: Array
    bias: Array

    def logits(self, X: MatrixLike) -> Array:
        """Unnormalised log probabilities for the rows of `X`.

        Args:
            X: Features `(n, d)`, dense or SciPy sparse.

        Returns:
            An array `(n, K)`.
        """
        return matmul(X, self.weights) + self.bias[None, :]

    def log_proba(self, X: MatrixLike) -> Array:
        """`log p(y|x)` for the rows of `X`.

        Args:
            X: Features `(n, d)`, dense or SciPy sparse.

        Returns:
            An array `(n, K)`.
        """
        logits = self.logits(X)
        return (jax.nn if is_traced(logits) else scipy.special).log_softmax(logits, axis=-1)

    def proba(self, X: MatrixLike) -> Array:
        """`p(y|x)` for the rows of `X`.

        Args:
            X: Features `(n, d)`, dense or SciPy sparse.

        Returns:
            An array `(n, K)`.
        """
        logits = self.logits(X)
        return (jax.nn if is_traced(logits) else scipy.special).softmax(logits, axis=-1)
