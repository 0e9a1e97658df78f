"""Information penalties on a parametric model, exact or estimated from a minibatch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jax.typing import ArrayLike

from jinforeg.covers.cover import Cover
from jinforeg.numerics import floored, normalised, ratio
from jinforeg.objectives.information import average_information, divergence

# The default weight of each penalty. At twice these, a cover merges classes of text at high
# learning rates, and Fisher information makes a network with dropout underfit.
RELATIVE_STRENGTH = {"cover": 0.15, "fisher": 0.25, "views": 0.5}
# Nats added to the model's whole information, which is zero for a flat model.
LEAST_INFORMATION = 1e-3


class Information(NamedTuple):
    """A penalty, and what its default strength needs."""

    value: jax.Array
    variance: ArrayLike  # of a typical region: `value * variance` is in nats, whatever X's unit
    overall: jax.Array  # I(x; y) over all the rows that were seen


def relative_penalty(kind: str, information: Information, per_label: jax.Array) -> jax.Array:
    """The default penalty: information within regions against all of it, as in a normalised cut.

    The information alone is least for a model that gives every row one answer. The share is not.
    It is below one, so it never outweighs the `per_label` nats that a row's evidence offers.
    """
    within = information.value * information.variance
    share = within / (within + information.overall + LEAST_INFORMATION)
    return RELATIVE_STRENGTH[kind] * per_label * share


def evidence_information(evidence: jax.Array) -> jax.Array:
    """The sum over rows of `KL(evidence || uniform)`: for a candidate set, `log(K / size)`."""
    return xlogy(evidence, evidence.shape[1] * evidence).sum()


def view_information(p: ArrayLike) -> jax.Array:
    """The mean of `I_Q` (eq. 1 of Szummer and Jaakkola) over regions that are the views of one row.

    For two views it is the Jensen-Shannon divergence of consistency training.

    Args:
        p: The probabilities of each view of each row `(n, views, K)`.

    Returns:
        The mean in nats, a scalar.

    >>> round(float(view_information([[[1.0, 0.0], [0.0, 1.0]]]) / jnp.log(2)), 4)
    1.0
    """
    p = jnp.asarray(p)
    if p.ndim != 3:
        raise ValueError(f"p must have shape (n, views, K), not {p.shape}.")
    return _within(p.astype(jnp.result_type(p, float)), jnp.ones(p.shape[:2])).mean()


def listed_information(p: jax.Array, weight: jax.Array, total: ArrayLike = 1.0) -> Information:
    """`total` times the mean `I_Q` of regions `(regions, members, K)`, each member weighted."""
    used = (weight.sum(axis=1) > 0).astype(p.dtype)
    mean = ratio(jnp.sum(used * _within(p, weight)), used.sum())
    return Information(total * mean, ratio(1, total), _overall(p, weight))


def cover_information(p: jax.Array, cover: Cover) -> Information:
    """Eq. 5 on all rows."""
    variance = ratio(1, cover.average_coefficient.sum())
    return Information(average_information(p, cover), variance, _overall(p, jnp.ones(len(p))))


def fisher_penalty(value: jax.Array, p: jax.Array, X: jax.Array, weight: jax.Array) -> Information:
    """The Fisher information `value` of the rows `X`, whose unit is one feature's variance."""
    X, share = X.reshape(len(X), -1), normalised(weight)[:, None]
    squares = (X - jnp.sum(share * X, axis=0, keepdims=True)) ** 2
    return Information(value, jnp.sum(share * squares) / X.shape[1], _overall(p, weight))


def sampled_fisher(
    logits_of: Callable[[jax.Array], tuple[jax.Array, Any]],
    X: jax.Array,
    weight: jax.Array,
    key: jax.Array,
) -> tuple[jax.Array, jax.Array, Any]:
    """Hutchinson's unbiased estimate of eq. 6, the probabilities, and the state from `logits_of`.

    By `sum_y p |grad log p|^2 = |grad 2 sqrt(p)|^2` it takes one backward pass instead of `K`.
    """

    def root(X: jax.Array) -> tuple[jax.Array, Any]:
        logits, state = logits_of(X)
        return jnp.exp(jax.nn.log_softmax(logits) / 2), state

    roots, backward, state = jax.vjp(root, X, has_aux=True)
    (slopes,) = backward(2 * jax.random.rademacher(key, roots.shape, roots.dtype))
    value = jnp.average(jnp.sum(slopes.reshape(len(X), -1) ** 2, axis=1), weights=weight)
    return value, roots**2, state


def _within(p: jax.Array, weight: jax.Array) -> jax.Array:
    p, share = floored(p), normalised(floored(weight))[:, :, None]
    q = jnp.broadcast_to(jnp.sum(share * p, axis=1, keepdims=True), p.shape)
    return jnp.sum(share * divergence(p, q), axis=(1, 2))


def _overall(p: jax.Array, weight: jax.Array) -> jax.Array:
    return _within(p.reshape(1, weight.size, -1), weight.reshape(1, -1))[0]
