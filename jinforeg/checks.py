"""Checks at the edge: raise where values are known, stay silent under tracing."""

import numbers
from typing import Any, get_args

import jax
import numpy as np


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


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a `value` that is not in the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {get_args(choices)}, not {value!r}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse a `value` that is not an integer of at least `least`."""
    if not isinstance(value, numbers.Integral) or value < least:
        wanted = "a positive integer" if least == 1 else f"an integer of {least} or more"
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")


def check_length(name: str, shape: tuple[int, ...], n_rows: int) -> None:
    """Refuse an argument whose `shape` is not one entry for each of `n_rows` rows."""
    if shape != (n_rows,):
        raise ValueError(f"Lengths differ: {name} has shape {shape} for {n_rows} rows.")


def forbid_gradient(value: Any, reason: str) -> Any:
    """Return `value`, but raise if it is differentiated, so that no gradient is a silent zero."""

    @jax.custom_jvp
    def identity(value: Any) -> Any:
        return value

    @identity.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise NotImplementedError(reason)

    return identity(value) if is_traced(value) else value
