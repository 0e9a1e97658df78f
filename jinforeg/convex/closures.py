"""A caller's function as a pytree, so that it can be an argument of a compiled program.

What the function closes over becomes the leaves, which may be traced and differentiated. What it
computes becomes the static part, so functions that compute the same share a program.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jinforeg.types import pytree


@dataclasses.dataclass(frozen=True)
class _Program:
    jaxpr: Any = dataclasses.field(compare=False)
    fingerprint: Hashable = dataclasses.field(repr=False)


@pytree
class Closure:
    """A scalar function of one array."""

    constants: list[jax.Array]
    program: _Program = dataclasses.field(metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(self.program.jaxpr, [], *self.constants, x)[0].astype(x.dtype)


def as_closure(name: str, function: Callable, shape: tuple[int, ...], dtype: Any) -> Closure:
    """Trace `function`, the argument called `name`, on an array of this shape."""
    if not callable(function):
        raise TypeError(f"{name} must be a function of the probabilities, not {function!r}.")
    # A new lambda escapes JAX's cache, which would keep values that the caller has since changed.
    traced, result = jax.make_jaxpr(lambda x: function(x), return_shape=True)(
        jax.ShapeDtypeStruct(shape, dtype)
    )
    if getattr(result, "shape", None) != () or jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise ValueError(f"{name} must return one real number, not {result}.")
    constants = [c if isinstance(c, jax.Array) else np.asarray(c) for c in traced.consts]
    jaxpr, numbers = _without_numbers(traced.jaxpr)
    return Closure(constants + numbers, _Program(jaxpr, _equations(jaxpr)))


def _without_numbers(jaxpr: Any) -> tuple[Any, list[Any]]:
    """`jaxpr` with its floats as further inputs, so that a new weight needs no new program."""
    numbers: dict[Any, np.ndarray] = {}

    def lifted(atom: Any) -> Any:
        kind = atom.aval
        if not isinstance(atom, Literal) or not jnp.issubdtype(kind.dtype, jnp.floating):
            return atom
        numbers[variable := Var(kind)] = np.asarray(atom.val, kind.dtype)
        return variable

    equations = [e.replace(invars=list(map(lifted, e.invars))) for e in jaxpr.eqns]
    inputs = [*jaxpr.constvars, *numbers, *jaxpr.invars]
    return jaxpr.replace(constvars=[], invars=inputs, eqns=equations), list(numbers.values())


def _equations(jaxpr: Any) -> Hashable:
    """Equal for jaxprs that differ only in the identity of their variables."""
    number: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return _contents(atom.val)
        return number.setdefault(atom, len(number)), atom.aval

    def settings(equation: Any) -> Hashable:
        # A custom derivative is a new object in each trace. The function that it belongs to stays.
        custom = equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))
        kept = (item for item in equation.params.items() if not custom or hasattr(item[1], "eqns"))
        return tuple((key, _setting(value)) for key, value in kept)

    inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    body = tuple(
        (e.primitive, settings(e), *map(name, (*e.invars, *e.outvars))) for e in jaxpr.eqns
    )
    return inputs, body, tuple(map(name, jaxpr.outvars))


def _setting(value: Any) -> Hashable:
    if hasattr(value, "eqns"):
        constants = map(_contents, getattr(value, "consts", ()))
        return _equations(getattr(value, "jaxpr", value)), *constants
    if isinstance(value, tuple | list):
        return tuple(map(_setting, value))
    return value if isinstance(value, Hashable) else object()


def _contents(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()
