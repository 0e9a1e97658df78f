"""EM for Gaussian classes with one shared covariance, which is a linear model too."""

import jax
import jax.numpy as jnp

from jinforeg.candidates.design import Design, Targets
from jinforeg.numerics import matmul
from jinforeg.objectives.free_energy import annealed_e_step

# Added to the covariance of standardised features. 0.01 to 0.3 did as well on the design sets.
SHRINKAGE = 0.1
# Iterations over which beta rises from Naive to EM.
ANNEALING_STEPS = 8
# EM stops once q moves less than this per row, or at the cap. Held-out rows then judge the result.
LEAST_SHIFT = 3e-4
MAX_STEPS = 100
# Rows added to every class, so that one with no evidence has a mean.
LEAST_COUNT = 1e-3


@jax.jit
def fit_gaussians(design: Design, targets: Targets, beta: float) -> jax.Array:
    """Coefficients on a dense design, from the same annealed E-step as the maximum-entropy fit."""
    weight = targets.weight / targets.weight.sum()
    centre = matmul(weight, design.features)
    centred = design.features - centre[None, :]  # This also zeroes the column of ones.
    total = matmul(centred.T * weight[None, :], centred) + SHRINKAGE * jnp.eye(len(centre))
    precision = jnp.linalg.inv(total)

    def m_step(q: jax.Array) -> jax.Array:
        held = q * weight[None, :]
        shares = held.sum(axis=1) + LEAST_COUNT * weight.max()
        means = design.feature_sums(held) - held.sum(axis=1)[:, None] * centre[None, :]
        means /= shares[:, None]
        # The covariance within classes is the total less a term of rank K (Woodbury's identity).
        slopes = matmul(means, precision)
        between = matmul(slopes, means.T) * shares[None, :]
        slopes = jnp.linalg.solve(jnp.eye(len(shares)) - between, slopes)
        bias = jnp.log(shares) - jnp.sum(slopes * (means / 2 + centre[None, :]), axis=1)
        return slopes.at[:, -1].add(bias)

    def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        n_steps, q = state[0] + 1, state[2]
        coefficients = m_step(q)
        exponent = beta * jnp.minimum(n_steps / ANNEALING_STEPS, 1).astype(q.dtype)
        logits = design.logits(coefficients, len(weight))
        new_q = annealed_e_step(logits, targets.log_prior, exponent, axis=0)[0]
        return n_steps, jnp.sum(weight[None, :] * abs(new_q - q)), new_q, coefficients

    def unfinished(state: tuple[jax.Array, ...]) -> jax.Array:
        n_steps, shift = state[:2]
        return (n_steps < ANNEALING_STEPS) | ((shift > LEAST_SHIFT) & (n_steps < MAX_STEPS))

    q = jnp.exp(targets.log_prior)
    coefficients = jnp.zeros((len(q), len(centre)), q.dtype)
    start: tuple[jax.Array, ...] = jnp.int32(0), jnp.zeros((), q.dtype), q, coefficients
    return jax.lax.while_loop(unfinished, step, start)[-1]
