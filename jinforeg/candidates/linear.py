"""The maximum-entropy model: class probabilities that are log-linear in the features."""

from typing import NamedTuple

from jinforeg.numerics import log_softmax, matmul, softmax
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
        return log_softmax(self.logits(X))

    def proba(self, X: MatrixLike) -> Array:
        """`p(y|x)` for the rows of `X`.

        Args:
            X: Features `(n, d)`, dense or SciPy sparse.

        Returns:
            An array `(n, K)`.
        """
        return softmax(self.logits(X))
