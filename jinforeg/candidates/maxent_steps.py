"""The loops that fit a maximum-entropy model to candidate labels."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jinforeg.candidates.design import Design, Targets
from jinforeg.candidates.lbfgs import Evaluation, Minimum, minimise
from jinforeg.loops import repeat
from jinforeg.numerics import decayed, log_softmax, namespace

# Starting EM from zero falls into poor optima, so it starts from Naive and raises beta.
BETAS = (0.0, 0.5, 0.75, 1.0)
# Early stages only pick the basin.
EARLY_TOL = 3e-3
# EM can creep, so its steps must get this much smaller than the error that is wanted.
CREEP = 1e-2
# Curvature, in rows, that keeps the step of a class with no probability left finite.
LEAST_CURVATURE = 1e-6


class Descent(NamedTuple):
    """Coefficients on a design, and how they were reached."""

    coefficients: Any
    trace: Any
    n_iter: Any
    converged: Any


def anneal(
    design: Design, targets: Targets, l2: Any, beta: Any, tol: Any, max_iter: int
) -> Descent:
    """Minimise the free energy with `q` eliminated, raising the exponent on `p` up to `beta`."""
    xp = namespace(design.mean_square)
    stages = [(beta * share, EARLY_TOL if share < 1 else tol) for share in BETAS]

    def stage(index: Any, last: Descent) -> Descent:
        exponent, tol = settings[index]
        found = descend(design, targets, l2, exponent, last.coefficients, tol, max_iter)
        return Descent(found.point, found.value[None], last.n_iter + found.n_iter, found.converged)

    settings = xp.array(stages, design.mean_square.dtype)
    return repeat(len(BETAS), stage, before_any_step(design, targets))


@partial(jax.jit, static_argnames="max_iter")
def alternate(
    design: Design, targets: Targets, l2: float, beta: float, tol: float, max_iter: int
) -> Descent:
    """True EM from `q = prior`. The trace holds the free energy after each M-step and E-step."""

    def step(state: tuple[Descent, jax.Array]) -> tuple[Descent, jax.Array]:
        old, log_q = state
        soft_labels = targets._replace(log_prior=log_q)
        found = descend(design, soft_labels, l2, 0.0, old.coefficients, CREEP * tol, max_iter)
        log_p = _log_proba(design, targets, found.point)
        q, losses = targets.e_step(log_p, beta)
        value = jnp.sum(targets.weight * losses) + l2 * jnp.sum(found.point[:, :-1] ** 2) / 2
        # How far q moved is how much the E-step lowered F, without subtracting two large numbers.
        shift = jnp.sum(targets.weight * jnp.sum((jnp.sqrt(q) - jnp.exp(log_q / 2)) ** 2, axis=0))
        trace = jnp.where(jnp.arange(max_iter) >= old.n_iter, value, old.trace)
        converged = found.converged & (shift <= CREEP * tol * (1 + value))
        return Descent(found.point, trace, old.n_iter + 1, converged), jnp.log(q)

    def unfinished(state: tuple[Descent, jax.Array]) -> jax.Array:
        descent = state[0]
        return ~descent.converged & (descent.n_iter < max_iter) & ~jnp.isnan(descent.trace[-1])

    start = before_any_step(design, targets, n_values=max_iter)
    return jax.lax.while_loop(unfinished, step, (start, targets.log_prior))[0]


def descend(
    design: Design, targets: Targets, l2: Any, beta: Any, start: Any, tol: Any, max_iter: Any
) -> Minimum:
    """Minimise the free energy at one `beta`, from the coefficients `start`."""
    lanes = (None,) * (start.ndim - 1)
    xp, n_columns = namespace(start), start.shape[-1]
    ridge = xp.where(xp.arange(n_columns) < n_columns - 1, l2, 0).astype(start.dtype)[lanes]

    def precondition(curvature: Any, vector: Any) -> Any:
        step = vector / (curvature * design.mean_square[lanes] + ridge)
        # Adding the same to every class changes no probability.
        return step - step.mean(axis=-2, keepdims=True)

    evaluate = partial(_evaluate, design, targets, ridge, beta)
    return minimise(evaluate, precondition, start, tol, max_iter)


def before_any_step(design: Design, targets: Targets, n_values: int = 1) -> Descent:
    """Coefficients of zero."""
    xp, dtype = namespace(design.mean_square), design.mean_square.dtype
    shape = *targets.weight.shape[:-1], len(targets.log_prior), len(design.mean_square)
    return Descent(xp.zeros(shape, dtype), xp.zeros(n_values, dtype), np.int32(0), np.False_)


def _evaluate(
    design: Design, targets: Targets, ridge: Any, beta: Any, coefficients: Any
) -> Evaluation:
    """Eq. 7 at its best `q`, plus an L2 penalty with the weight `ridge` on each column."""
    log_p = _log_proba(design, targets, coefficients)
    q, losses = targets.e_step(log_p, beta)
    p, weight, pull = decayed(log_p), targets.weight[..., None, :], ridge * coefficients
    value = (targets.weight * losses).sum() + (pull * coefficients).sum() / 2
    return Evaluation(
        value=value,
        gradient=design.feature_sums(weight * (p - q)) + pull,
        curvature=(weight * p * (1 - p)).sum(axis=-1, keepdims=True) + LEAST_CURVATURE,
        rounding=np.finfo(value.dtype).eps * (8 * value + targets.weight.sum()),
    )


def _log_proba(design: Design, targets: Targets, coefficients: Any) -> Any:
    return log_softmax(design.logits(coefficients, targets.weight.shape[-1]), axis=-2)
