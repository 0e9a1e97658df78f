"""Find, in a model's traced program, mistakes that would train without an error."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
from jax.extend.core import Literal

from jinforeg.candidates.em_models import PyTree, State
from jinforeg.candidates.em_steps import Plan

_DRAWS = {"random_bits", "random_gamma", "threefry2x32", "rng_bit_generator"}
_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "stop_gradient"}
_SUMS = {"reduce_sum", "psum"}
_RIGHT_FORM = (
    "For a Flax NNX or Equinox model, call fit_em(None, model, ...). For others, write "
    "apply(params, X, state, key) -> (logits, state) and pass state= and batched=True."
)


def checked_classes(plan: Plan, weights: PyTree, state: State, X: Any, batch_size: int) -> int:
    """The number of classes of a model that can be trained on batches of rows like those of `X`."""
    model, key = plan.model, jax.eval_shape(partial(jax.random.key, 0))
    row = jax.ShapeDtypeStruct(X.shape[1:], X.dtype)
    if plan.augment is not None:
        viewing, row = jax.make_jaxpr(plan.augment, return_shape=True)(key, row)
        if not any(var is viewing.jaxpr.invars[0] for step in viewing.eqns for var in step.invars):
            raise ValueError("augment(key, x) ignores its key, so every view would be the same.")
    batch = (batch_size,) if model.batched else ()
    x = jax.ShapeDtypeStruct((*batch, *row.shape), row.dtype)
    axes = [] if model.axis_name is None else [(model.axis_name, batch_size)]

    def call(key: jax.Array, state: State, weights: PyTree, x: jax.Array) -> jax.Array:
        return model.call_once(weights, state, x, key)[0]

    program, logits = jax.make_jaxpr(call, axis_env=axes, return_shape=True)(key, state, weights, x)
    shape: tuple[int, ...] = getattr(logits, "shape", ())
    if len(shape) != len(batch) + 1 or shape[:-1] != batch or shape[-1] < 2:
        wanted = f"{batch_size} rows to ({batch_size}, K)" if batch else "one row to K"
        found = jax.tree.map(lambda leaf: leaf.shape, logits)
        raise ValueError(f"apply must map {wanted} logits, not to shape {found}.")
    if any(map(_centres_one_row, _nested(program.jaxpr))):
        raise ValueError(
            "The model normalises by the statistics of a batch, but sees one row at a time. "
            + ("Use larger batches." if batch and batch_size == 1 else _RIGHT_FORM)
        )
    # Mapped over rows, a key in the state would give them all one mask.
    n_fresh = 1 + model.batched * len(jax.tree.leaves(state))
    if _has_frozen_draws(program.jaxpr, program.jaxpr.invars[:n_fresh]):
        raise ValueError(
            "The model draws random numbers from a fixed key, so dropout would keep one mask. "
            "Give apply an argument `key`, or make draws that should stay fixed outside it. "
            + _RIGHT_FORM
        )
    return shape[-1]


def _inner(equation: Any) -> Iterator[Any]:
    """The programs that an equation calls, at any depth."""
    for value in jax.tree.leaves(equation.params):
        program = value if hasattr(value, "eqns") else getattr(value, "jaxpr", None)
        if hasattr(program, "eqns"):
            yield from _nested(program)


def _nested(program: Any) -> Iterator[Any]:
    yield program
    for equation in program.eqns:
        yield from _inner(equation)


def _has_frozen_draws(program: Any, fresh: list[Any]) -> bool:
    """Whether something random is computed from none of the variables `fresh`."""
    changing = set(fresh)
    for equation in program.eqns:
        if any(not isinstance(var, Literal) and var in changing for var in equation.invars):
            changing.update(equation.outvars)
            continue
        called = [equation, *(inner for part in _inner(equation) for inner in part.eqns)]
        if any(inner.primitive.name in _DRAWS for inner in called):
            return True
    return False


def _centres_one_row(program: Any) -> bool:
    """Whether the program takes from an array its own mean over a batch of one."""
    made_by = {var: equation for equation in program.eqns for var in equation.outvars}

    def origin(var: Any, through: set[str]) -> tuple[Any, Any]:
        while True:
            equation = None if isinstance(var, Literal) else made_by.get(var)
            if equation is None or equation.primitive.name not in through:
                return var, equation
            var = equation.invars[0]

    for equation in program.eqns:
        if equation.primitive.name != "sub":
            continue
        total = origin(equation.invars[1], _RESHAPES | {"div"})[1]
        if total is None or total.primitive.name not in _SUMS:
            continue
        summed, axes = total.invars[0], total.params["axes"]
        # Equinox takes the mean of each row first, and then that of the batch.
        through = _RESHAPES | _SUMS | {"div", "transpose"}
        sources = (origin(var, through)[0] for var in (summed, equation.invars[0]))
        # Layer normalisation keeps the leading axis, or no axis at all.
        shape = summed.aval.shape
        over_one = len(axes) < len(shape) and (not axes or (0 in axes and shape[0] == 1))
        if over_one and next(sources) is next(sources):
            return True
    return False
