"""Plain functions, Equinox models and Flax NNX models as one pure function of a batch.

Neither library is imported unless the caller's model comes from it.
"""

import inspect
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import jax

PyTree: TypeAlias = Any


class Plain(NamedTuple):
    """Any pytree, whose leaves are all trained."""

    def join(self, weights: PyTree, buffers: None) -> PyTree:
        return weights

    def split(self, params: PyTree) -> tuple[PyTree, None]:
        return params, None


class Equinox(NamedTuple):
    """A pytree with Equinox modules in it. Its floating-point arrays are trained."""

    others: tuple[Hashable, ...]  # the leaves that are not arrays
    structure: Any

    def join(self, weights: PyTree, buffers: PyTree) -> PyTree:
        import equinox

        return equinox.combine(weights, buffers, jax.tree.unflatten(self.structure, self.others))

    def split(self, params: PyTree) -> tuple[PyTree, PyTree]:
        import equinox

        arrays = equinox.filter(params, equinox.is_array)
        return equinox.partition(arrays, equinox.is_inexact_array)


class Nnx(NamedTuple):
    """A Flax NNX module. Its `Param`s are trained, and its other variables carried along."""

    graph: Any

    def join(self, weights: PyTree, buffers: PyTree) -> PyTree:
        from flax import nnx

        # Mapping makes new variables, so that the module's updates do not reach the arguments.
        return nnx.merge(self.graph, *jax.tree.map(lambda leaf: leaf, (weights, buffers)))

    def split(self, params: PyTree) -> tuple[PyTree, PyTree]:
        from flax import nnx

        _, weights, *buffers = nnx.split(params, nnx.Param, ...)
        return weights, buffers[0]


class State(NamedTuple):
    """What a call of the model may change, and the optimiser does not."""

    buffers: PyTree  # kept inside the model
    given: PyTree  # kept beside it: the caller's `state`


class Model(NamedTuple):
    """How to call the caller's model. It holds no arrays, so equal ones share a program."""

    apply: Callable[..., Any]
    container: Plain | Equinox | Nnx
    batched: bool
    key_name: str | None  # the argument of `apply` that takes fresh randomness
    axis_name: Hashable | None  # names the rows for a model with state

    @property
    def mixes_rows(self) -> bool:
        """Whether one row's logits may depend on the other rows of its batch."""
        return self.batched or self.axis_name is not None

    def __call__(
        self, weights: PyTree, state: State, X: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, State]:
        """The logits of a batch, and the state after it."""
        if self.batched:
            return self.call_once(weights, state, X, key)
        rows = jax.vmap(self.call_once, (None, None, 0, 0), (0, None), axis_name=self.axis_name)
        return rows(weights, state, X, jax.random.split(key, len(X)))

    def call_once(
        self, weights: PyTree, state: State, x: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, State]:
        """One call of `apply`, on a row or on a batch, whichever it takes."""
        params = self.container.join(weights, state.buffers)
        options: dict[str, Any] = {} if state.given is None else {"state": state.given}
        if self.key_name is not None:
            rngs = self.key_name == "rngs"
            options[self.key_name] = sys.modules["flax.nnx"].Rngs(key) if rngs else key
        result = self.apply(params, x, **options)
        if state.given is None:
            result = result, None
        elif not isinstance(result, tuple) or len(result) != 2:
            raise ValueError("Given a state, apply must return the logits and the new state.")
        return result[0], State(self.container.split(params)[1], result[1])


def read_model(
    apply: Callable[..., Any] | None, params: PyTree, state: PyTree, batched: bool
) -> tuple[Model, PyTree, State]:
    """The caller's model as a `Model`, the weights to train and the state to carry."""
    container = _container(params)
    if apply is None:
        if not callable(params):
            raise ValueError("With apply=None, params must be a Flax NNX or an Equinox model.")
        if state is None and isinstance(container, Equinox) and _nodes(params, _is_state_index):
            raise ValueError("The model has state. Pass state=, from equinox.nn.make_with_state.")
        apply, batched = type(params).__call__, batched or isinstance(container, Nnx)
    names = ("key", "rngs") if isinstance(container, Nnx) else ("key",)
    key_name = next((name for name in names if _is_open(apply, name)), None)
    axis_name = None if batched or state is None else _axis_name(params)
    weights, buffers = container.split(params)
    return Model(apply, container, batched, key_name, axis_name), weights, State(buffers, state)


def _container(params: PyTree) -> Plain | Equinox | Nnx:
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if nnx and _nodes(params, lambda node: isinstance(node, nnx.Module)):
        return Nnx(nnx.graphdef(params))
    if equinox and _nodes(params, lambda node: isinstance(node, equinox.Module)):
        others, structure = jax.tree.flatten(equinox.filter(params, equinox.is_array, inverse=True))
        return Equinox(tuple(others), structure)
    return Plain()


def _nodes(tree: PyTree, wanted: Callable[[Any], bool]) -> list[Any]:
    return list(filter(wanted, jax.tree.leaves(tree, is_leaf=wanted)))


def _is_state_index(node: Any) -> bool:
    return isinstance(node, sys.modules["equinox"].nn.StateIndex)


def _is_open(apply: Callable[..., Any], name: str) -> bool:
    """Whether `apply` has an argument `name` to which the caller has bound no value."""
    try:
        argument = inspect.signature(apply).parameters[name]
    except (KeyError, ValueError):  # Some compiled functions have no signature.
        return False
    return argument.default is None or argument.default is argument.empty


def _axis_name(params: PyTree) -> Hashable:
    """The axis over which the model's layers take their statistics."""
    layers = _nodes(params, lambda node: getattr(node, "axis_name", None) is not None)
    return layers[0].axis_name if layers else "batch"
