"""The compiled loops that fit a maximum-entropy model to candidate labels."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jinforeg.candidates.design import Design, Targets
from jinforeg.candidates.lbfgs import Evaluation, Minimum, minimise
from jinforeg.checks import is_traced
from jinforeg.objectives.free_energy import annealed_e_step
from jinforeg.progress import progress_bar

# Starting EM from zero falls into poor optima, so it starts from Naive and raises beta.
BETAS = (0.0, 0.5, 0.75, 1.0)
# Early stages only pick the basin.
EARLY_TOL = 3e-4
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
    design: Design, targets: Targets, l2: float, beta: float, tol: float, max_iter: int
) -> Descent:
    """Minimise the free energy with `q` eliminated, raising the exponent on `p` up to `beta`."""

    def stage(last: Descent, setting: Any) -> tuple[Descent, None]:
        return _stage(design, targets, l2, last, setting[0], setting[1], max_iter), None

    descent = _before_any_step(design, targets, n_values=1)
    settings = [(beta * share, EARLY_TOL if share < 1 else tol) for share in BETAS]
    if is_traced(design, targets, l2):
        return jax.lax.scan(stage, descent, jnp.array(settings))[0]
    with progress_bar(len(settings), "Annealing") as bar:
        for setting in settings:
            descent = jax.block_until_ready(stage(descent, setting)[0])
            bar.update()
    return descent


@jax.jit
def _stage(
    design: Design, targets: Targets, l2: float, last: Descent, beta: float, tol: float, limit: int
) -> Descent:
    found = _descend(design, targets, l2, beta, last.coefficients, tol, limit)
    return Descent(found.point, found.value[None], last.n_iter + found.n_iter, found.converged)


@partial(jax.jit, static_argnames="max_iter")
def alternate(
    design: Design, targets: Targets, l2: float, beta: float, tol: float, max_iter: int
) -> Descent:
    """True EM from `q = prior`. The trace holds the free energy after each M-step and E-step."""

    def step(state: tuple[Descent, jax.Array]) -> tuple[Descent, jax.Array]:
        old, log_q = state
        soft_labels = targets._replace(log_prior=log_q)
        found = _descend(design, soft_labels, l2, 0.0, old.coefficients, CREEP * tol, max_iter)
        value = _evaluate(design, targets, l2, beta, found.point).value
        log_p = _log_proba(design, targets, found.point)
        q = annealed_e_step(log_p, targets.log_prior, beta, axis=0)[0]
        # How far q moved is how much the E-step lowered F, without subtracting two large numbers.
        shift = jnp.sum(targets.weight * jnp.sum((jnp.sqrt(q) - jnp.exp(log_q / 2)) ** 2, axis=0))
        trace = jnp.where(jnp.arange(max_iter) >= old.n_iter, value, old.trace)
        converged = found.converged & (shift <= CREEP * tol * (1 + value))
        return Descent(found.point, trace, old.n_iter + 1, converged), jnp.log(q)

    def unfinished(state: tuple[Descent, jax.Array]) -> jax.Array:
        descent = state[0]
        return ~descent.converged & (descent.n_iter < max_iter) & ~jnp.isnan(descent.trace[-1])

    start = _before_any_step(design, targets, n_values=max_iter)
    return jax.lax.while_loop(unfinished, step, (start, targets.log_prior))[0]


def _descend(
    design: Design,
    targets: Targets,
    l2: ArrayLike,
    beta: ArrayLike,
    start: jax.Array,
    tol: ArrayLike,
    max_iter: ArrayLike,
) -> Minimum:
    def precondition(curvature: jax.Array, vector: jax.Array) -> jax.Array:
        step = vector / (curvature[:, None] * design.mean_square[None, :] + _ridge(design, l2))
        # Adding the same to every class changes no probability.
        return step - step.mean(axis=0, keepdims=True)

    evaluate = partial(_evaluate, design, targets, l2, beta)
    return minimise(evaluate, precondition, start, tol, max_iter)


def _evaluate(
    design: Design, targets: Targets, l2: ArrayLike, beta: ArrayLike, coefficients: jax.Array
) -> Evaluation:
    """Eq. 7 at its best `q`, plus the L2 penalty."""
    log_p = _log_proba(design, targets, coefficients)
    q, losses = annealed_e_step(log_p, targets.log_prior, beta, axis=0)
    p, weight = jnp.exp(log_p), targets.weight[None, :]
    pull = _ridge(design, l2) * coefficients
    value = jnp.sum(targets.weight * losses) + jnp.sum(pull * coefficients) / 2
    return Evaluation(
        value=value,
        gradient=design.feature_sums(weight * (p - q)) + pull,
        curvature=jnp.sum(weight * p * (1 - p), axis=1) + LEAST_CURVATURE,
        rounding=jnp.finfo(value.dtype).eps * (8 * value + targets.weight.sum()),
    )


def _log_proba(design: Design, targets: Targets, coefficients: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(design.logits(coefficients, len(targets.weight)), axis=0)


def _ridge(design: Design, l2: ArrayLike) -> jax.Array:
    """The L2 weight of each column. The bias has none."""
    n_columns = len(design.mean_square)
    ridge = jnp.where(jnp.arange(n_columns) < n_columns - 1, l2, 0)
    return ridge.astype(design.mean_square.dtype)[None, :]


def _before_any_step(design: Design, targets: Targets, n_values: int) -> Descent:
    dtype = targets.log_prior.dtype
    coefficients = np.zeros((len(targets.log_prior), len(design.mean_square)), dtype)
    return Descent(coefficients, np.zeros(n_values, dtype), np.int32(0), np.False_)
