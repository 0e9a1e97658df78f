"""The objectives of Jin and Ghahramani (2002) for candidate label sets."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jinforeg.loops import where_needed
from jinforeg.numerics import decayed, namespace, normalised, ratio


def free_energy(q: ArrayLike, log_p: ArrayLike, prior: ArrayLike) -> jax.Array:
    """`sum_iy q (log q - log prior - log_p)`: eq. 7 of Jin and Ghahramani.

    `0 log 0` is 0, so the value is infinite only where `q` puts mass on an excluded class.

    Args:
        q: A distribution over the true class of each row `(n, K)`.
        log_p: The model's log probabilities `(n, K)`.
        prior: Each row's non-negative weights over the classes `(n, K)`. A row of zeros is uniform.

    Returns:
        The sum over rows and classes, a scalar.

    >>> log_p = jnp.log(jnp.array([[0.5, 0.25, 0.25]]))
    >>> round(float(free_energy([[1.0, 0.0, 0.0]], log_p, [[1, 1, 0]])), 4)  # log 4
    1.3863
    """
    q = jnp.asarray(q)
    used = q != 0
    log_ratio = jnp.log(jnp.where(used, q, 1)) - jnp.where(used, _log_joint(log_p, prior), 0)
    return jnp.sum(q * log_ratio)


def e_step(log_p: ArrayLike, prior: ArrayLike) -> jax.Array:
    """The `q` that minimises `free_energy`: proportional to `prior * p` (the paper's E-step).

    Args:
        log_p: The model's log probabilities `(n, K)`.
        prior: Each row's non-negative weights over the classes `(n, K)`. A row of zeros is uniform.

    Returns:
        `q`, with rows that sum to one `(n, K)`.

    >>> log_p = jnp.log(jnp.array([[0.6, 0.2, 0.2]]))
    >>> [round(q, 2) for q in e_step(log_p, [[1, 1, 0]])[0].tolist()]
    [0.75, 0.25, 0.0]
    """
    return jax.nn.softmax(_log_joint(log_p, prior), axis=-1)


def candidate_log_likelihood(log_p: ArrayLike, prior: ArrayLike) -> jax.Array:
    """`sum_i log sum_y prior p`: minus the minimum of `free_energy` over `q`.

    For a uniform prior on each set, this is the paper's eq. 1 less `sum_i log |S_i|`.

    Args:
        log_p: The model's log probabilities `(n, K)`.
        prior: Each row's non-negative weights over the classes `(n, K)`. A row of zeros is uniform.

    Returns:
        The sum over rows, a scalar.

    >>> log_p = jnp.log(jnp.array([[0.6, 0.2, 0.2]]))
    >>> round(float(jnp.exp(candidate_log_likelihood(log_p, [[1, 1, 0]]))), 4)
    0.4
    """
    return jnp.sum(jax.nn.logsumexp(_log_joint(log_p, prior), axis=-1))


def posterior(p: Any, evidence: Any) -> Any:
    """`e_step` on probabilities. A row without evidence is zero; one ruled out is its prior."""
    return normalised(evidence * (p + np.finfo(np.float32).tiny ** 0.5))


def annealed_e_step(log_p: Any, log_prior: Any, beta: Any, axis: int = -1) -> tuple[Any, Any]:
    """`q` proportional to `prior * p^beta`, and each row's loss `-log(sum_y prior p^beta) / beta`.

    `beta = 0` is the Naive model and `beta = 1` is EM. The loss has gradient `-q` in `log_p`,
    which must be finite. Classes lie along `axis`.
    """
    xp = namespace(log_p)
    constant = jax.lax.stop_gradient if xp is jnp else np.asarray
    log_joint = log_prior + beta * log_p
    peak = constant(log_joint.max(axis, keepdims=True))
    joint = decayed(log_joint - peak)
    total = joint.sum(axis, keepdims=True)
    q = joint / total
    annealed = ratio((xp.log(total) + peak).squeeze(axis), beta)
    return q, -where_needed(beta == 0, lambda: (constant(q) * log_p).sum(axis), annealed)


def normalised_log(prior: ArrayLike) -> jax.Array:
    """The log of each row's shares, with finite gradients at zero. Zero rows are uniform."""
    prior = jnp.asarray(prior)
    prior = jnp.where((prior == 0).all(axis=-1, keepdims=True), 1.0, prior)
    allowed = prior != 0
    shares = jnp.where(allowed, normalised(prior), 1)
    return jnp.where(allowed, jnp.log(shares), -jnp.inf)


def _log_joint(log_p: ArrayLike, prior: ArrayLike) -> jax.Array:
    log_p, prior = jnp.asarray(log_p), jnp.asarray(prior)
    if log_p.shape != prior.shape:
        hint = ": it looks transposed" if log_p.shape == prior.shape[::-1] else ""
        raise ValueError(f"prior has shape {prior.shape}, but log_p has {log_p.shape}{hint}.")
    return log_p + normalised_log(prior)
