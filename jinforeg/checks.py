"""Checks at the edge: raise where values are known, stay silent under tracing."""

from typing import Any

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning

__all__ = [
    "ConvergenceWarning",
    "UnreachedWarning",
    "forbid_gradient",
    "is_traced",
    "refuse_rows",
]


class UnreachedWarning(UserWarning):
    """Some rows are connected to no evidence."""


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def refuse_rows(bad: Any, problem: str, remedy: str = "") -> None:
    """Raise a `ValueError` that names the first rows where the mask `bad` is true."""
    rows = np.flatnonzero(bad)
    if rows.size:
        first = ", ".join(map(str, rows[:5])) + (", ..." if rows.size > 5 else "")
        noun = "row" if rows.size == 1 else "rows"
        raise ValueError(f"{problem} in {rows.size} {noun} ({first}). {remedy}".strip())


def forbid_gradient(value: Any, reason: str) -> Any:
    """Return `value`, but raise if it is differentiated, so that no gradient is a silent zero."""

    @jax.custom_jvp
    def identity(value: Any) -> Any:
        return value

    @identity.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise NotImplementedError(reason)

    return identity(value) if is_traced(value) else value
