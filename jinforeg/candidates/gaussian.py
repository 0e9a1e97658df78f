"""EM for Gaussian classes. Rows without evidence take part as full candidate sets.

With one shared covariance the model is linear in the features. With a diagonal one for each class,
it is linear in the features and their squares.
"""

from collections.abc import Callable
from typing import Any

from jinforeg.candidates.design import Design, Targets
from jinforeg.loops import while_loop
from jinforeg.numerics import inverse, matmul, namespace, normalised, softmax
from jinforeg.settings import TUNED

# EM stops once q moves less than this per row, or at its cap. Held-out rows then judge the result.
LEAST_SHIFT = 3e-4
# Rows added to every class, so that one with no evidence has a mean.
LEAST_COUNT = 1e-3

# Maps each class's weight `(..., K, 1)` and feature sums to coefficients, without the class shares.
MStep = Callable[[Any, Any], Any]


def shared_covariance(design: Design, targets: Targets, shrinkage: float) -> MStep:
    """The M-step for one covariance, to which `shrinkage` times the mean variance is added."""
    xp, features, weight = namespace(design.features), design.features, targets.weight
    weight = weight.reshape(-1, len(features))
    total = xp.stack([matmul(features.T * w[None, :], features) / w.sum() for w in weight])
    total = total.reshape(*targets.weight.shape[:-1], *total.shape[1:])
    centre = total[..., -1:, :]  # The last feature is one.
    total = total - centre.mT * centre
    identity = xp.broadcast_to(xp.eye(total.shape[-1], dtype=total.dtype), total.shape)
    variance = design.mean_square[:-1].sum() / (len(design.mean_square) - 1)
    precision = inverse(total + shrinkage * (variance + (variance == 0)) * identity)

    def m_step(counts: Any, sums: Any) -> Any:
        means = (sums - sums[..., -1:] * centre) / counts
        # The covariance within classes is the total less a term of rank K (Woodbury's identity).
        slopes = matmul(means, precision)
        between = matmul(slopes, means.mT) * normalised(counts.mT)
        ones = xp.broadcast_to(xp.eye(between.shape[-1], dtype=between.dtype), between.shape)
        slopes = matmul(inverse(ones - between), slopes)
        bias = -(slopes * (means / 2 + centre)).sum(axis=-1, keepdims=True)
        return xp.concatenate([slopes[..., :-1], bias], axis=-1)

    return m_step


def diagonal_covariances(design: Design, targets: Targets, shrinkage: float) -> MStep:
    """The M-step for a variance per class and feature, on a design of `[x, x^2, 1]`.

    A small class's variances lean on the pooled ones, and all on the features' own by the share
    `shrinkage`.
    """
    xp, width = namespace(design.features), (len(design.mean_square) - 1) // 2
    overall = design.mean_square[:width][(None,) * targets.weight.ndim]
    overall = overall + 1e-6 * overall.mean() + (overall.mean() == 0)

    def m_step(counts: Any, sums: Any) -> Any:
        means = sums[..., :width] / counts
        scatter = xp.maximum(sums[..., width:-1] - counts * means**2, 0)
        pooled = scatter.sum(axis=-2, keepdims=True) / counts.sum(axis=-2, keepdims=True)
        variance = (scatter + TUNED.prior_rows * pooled) / (counts + TUNED.prior_rows)
        variance = (1 - shrinkage) * variance + shrinkage * overall
        bias = -(means**2 / variance + xp.log(variance)).sum(axis=-1, keepdims=True) / 2
        return xp.concatenate([means / variance, -0.5 / variance, bias], axis=-1)

    return m_step


def fit_gaussians(
    design: Design,
    targets: Targets,
    m_step: MStep,
    beta: float,
    annealing: int,
    max_steps: int,
    prior: Any = None,
) -> Any:
    """Coefficients from EM, in which the exponent on `p` rises to `beta` over `annealing` steps.

    The class shares are `prior`, or else those of the rows with evidence. Left free, they let one
    class take most rows.
    """
    xp, weight = namespace(design.features), targets.weight[..., None, :]
    informed = (targets.log_priors != 0).any(axis=-2, keepdims=True)
    is_bias = (xp.arange(len(design.mean_square)) == len(design.mean_square) - 1).astype(
        weight.dtype
    )

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        n_steps, q = state[0] + 1, state[2]
        held = q * weight
        coefficients = m_step(
            held.sum(axis=-1, keepdims=True) + LEAST_COUNT, design.feature_sums(held)
        )
        shares = (held * informed).sum(axis=-1, keepdims=True)
        shares = shares if prior is None else prior.reshape(*[1] * (q.ndim - 2), -1, 1)
        coefficients += xp.log(shares + 1e-20) * is_bias[(None,) * (q.ndim - 1)]
        exponent = beta * xp.minimum(n_steps / annealing, 1).astype(q.dtype)
        logits = design.logits(coefficients, q.shape[-1])
        new_q = targets.e_step(logits, exponent)[0]
        return n_steps, (weight * abs(new_q - q)).sum() / weight.sum(), new_q, coefficients

    def unfinished(state: tuple[Any, ...]) -> Any:
        n_steps, shift = state[:2]
        return (n_steps < annealing) | ((shift > LEAST_SHIFT) & (n_steps < max_steps))

    q = softmax(targets.log_priors, axis=-2) * xp.ones_like(weight)
    coefficients = xp.zeros((*q.shape[:-1], len(design.mean_square)), q.dtype)
    return while_loop(unfinished, step, (xp.int32(0), xp.zeros((), q.dtype), q, coefficients))[-1]
