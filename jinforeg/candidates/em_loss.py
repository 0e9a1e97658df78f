"""The loss of one batch of candidate labels, and the schedule that anneals it."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jinforeg.candidates.maxent import final_beta
from jinforeg.evidence import as_evidence, has_evidence
from jinforeg.numerics import ratio
from jinforeg.objectives.free_energy import annealed_e_step, normalised_log
from jinforeg.types import MatrixLike, Method

# Training moves from Naive to EM over this first share of the steps. Given longer, a network learns
# a few sets by heart, and the ties between their candidates then break at random.
ANNEALING = 0.1


def em_loss(
    logits: ArrayLike, y: MatrixLike, *, progress: ArrayLike = 1.0, method: Method = "em"
) -> jax.Array:
    """The loss that `fit_em` takes a step on, for a training loop of your own.

    It is the mean over rows with evidence of `-log(sum_y prior p^beta) / beta`. At `beta = 1` that
    is eq. 7 of Jin and Ghahramani after the E-step, and its gradient is that of the M-step. At
    `beta = 0` it is Naive. On single labels it is the cross-entropy.

    Args:
        logits: The model's logits `(n, K)`.
        y: Class indices `(n,)` with -1 for unlabelled, or an evidence matrix `(n, K)`.
        progress: The share of training that is done. `beta` rises from 0 to 1 in the first tenth.
        method: `"naive"` keeps `beta` at 0.

    Returns:
        A scalar, which is zero if no row has evidence.

    >>> logits = jnp.log(jnp.array([[0.6, 0.2, 0.2]]))
    >>> round(float(jnp.exp(-em_loss(logits, [[1, 1, 0]]))), 4)
    0.4
    """
    logits = jnp.asarray(logits)
    if logits.ndim != 2:
        raise ValueError(f"logits must have shape (n, K), not {logits.shape}.")
    evidence = jnp.asarray(as_evidence(y, logits.shape[1], n_rows=len(logits)))
    return annealed_loss(logits, evidence, final_beta(method) * annealing(progress))


def annealing(progress: ArrayLike) -> jax.Array:
    """How far the annealing has come, from 0 to 1."""
    return jnp.clip(progress / ANNEALING, 0, 1)


def annealed_loss(logits: jax.Array, evidence: jax.Array, beta: jax.Array) -> jax.Array:
    """`em_loss` on a checked evidence matrix."""
    log_p = jax.nn.log_softmax(logits.astype(evidence.dtype))
    beta = jnp.where(beta > 0.01, beta, 0)  # A tiny beta would only magnify rounding.
    losses = annealed_e_step(log_p, normalised_log(evidence), beta)[1]
    counted = has_evidence(evidence).astype(losses.dtype)
    return ratio(jnp.sum(counted * losses), counted.sum())
