"""The types that the public functions share."""

import dataclasses
from typing import Literal, TypeAlias, TypeVar, dataclass_transform

import jax
import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

# An array on the host or on a device.
Array: TypeAlias = np.ndarray | jax.Array
# What a caller may give for a table: an array, nested lists, a data frame or a sparse matrix.
MatrixLike: TypeAlias = ArrayLike | scipy.sparse.sparray | scipy.sparse.spmatrix
Metric = Literal["euclidean", "cosine"]
Criterion = Literal["average", "minimax"]
Constraint = Literal["fixed", "expected", "likelihood"]
Method = Literal["em", "naive"]
T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen data class that JAX can trace."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))
