"""What `fit_em` returns, and how a run goes on from it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jinforeg.candidates.em_models import Model, Plain, PyTree
from jinforeg.candidates.em_steps import Carry
from jinforeg.checks import is_traced
from jinforeg.types import Array, pytree


class Checkpoint(NamedTuple):
    """A run as plain arrays, which can be saved whatever the model is made of."""

    arrays: list[Array]  # the weights, the model's state and the optimiser's
    trace: Array
    horizon: Any  # the steps over which the annealing was laid out


@pytree
class EMFit:
    """What `fit_em` trained. It unpacks as `params, trace`.

    Attributes:
        params: The parameters or the model, in the structure that was given.
        trace: The objective on each step's batch, before that step `(steps,)`.
        state: The `state` that was given, after the last step.
        checkpoint: All that `resume` needs, as arrays that can be pickled.
    """

    params: PyTree
    trace: Array
    state: PyTree = None
    checkpoint: Checkpoint | None = None

    @property
    def step(self) -> int:
        """The steps taken so far."""
        return self.trace.shape[-1]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.params, self.trace))

    def __getitem__(self, index: int) -> Any:
        return (self.params, self.trace)[index]


def as_fit(model: Model, carry: Carry, trace: Array, horizon: Any) -> EMFit:
    """The caller's view of a run. Nothing that is done to its model reaches the run."""
    known = not is_traced(carry)
    carry = jax.device_get(carry) if known else carry
    weights, state = carry.weights, carry.state
    if known and not isinstance(model.container, Plain):  # Their layers expect JAX arrays.
        weights, state = jax.device_put((weights, state))
    checkpoint = Checkpoint(jax.tree.leaves(carry), trace, horizon)
    return EMFit(model.container.join(weights, state.buffers), trace, state.given, checkpoint)
