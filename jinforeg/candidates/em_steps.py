"""The compiled training loop behind `fit_em`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jinforeg.candidates.em_penalties import RegionTable, sampled_information
from jinforeg.covers.cover import Cover
from jinforeg.evidence import as_evidence, has_evidence
from jinforeg.objectives.fisher import fisher_information
from jinforeg.objectives.free_energy import annealed_e_step, normalised_log
from jinforeg.objectives.information import average_information

if TYPE_CHECKING:
    import optax

# Training is Naive for the first of these shares of the steps, and EM from the second on.
# The penalty rises alongside: at full strength from the start, it can hold the model flat.
ANNEALING = (0.1, 0.4)
# A region costs many rows, so a batch draws this many times fewer regions than labelled rows.
REGION_COST = 4


class Plan(NamedTuple):
    """What shapes the compiled program."""

    apply: Callable[[Any, jax.Array], jax.Array]
    optimizer: "optax.GradientTransformation"
    n_steps: int
    batch_size: int | None
    fisher: bool
    rows: NamedSharding | None


class Inputs(NamedTuple):
    """What may change without a new compilation."""

    X: Any
    y: Any
    n_rows: Any
    regions: Cover | RegionTable | None
    strength: Any
    l2: Any
    beta: Any
    seed: Any


class State(NamedTuple):
    params: Any
    optimizer_state: Any
    trace: jax.Array
    labelled_rows: jax.Array  # the rows with evidence, then padding
    n_labelled: jax.Array


@partial(jax.jit, static_argnames="plan")
def train(plan: Plan, problem: Inputs, params: Any) -> State:
    """Every step in one program. A lane with bad evidence or weights comes out NaN."""
    n_classes = jax.eval_shape(plan.apply, params, problem.X[0]).size
    evidence = as_evidence(problem.y, n_classes)
    valid = (problem.l2 >= 0) & (problem.strength >= 0) & ~jnp.isnan(evidence).any()
    problem = problem._replace(
        X=_spread(plan, problem.X), y=_spread(plan, jnp.where(valid, evidence, jnp.nan))
    )
    return advance(plan, problem, start(plan, problem, params), 0, plan.n_steps)


@partial(jax.jit, static_argnames="plan")
def start(plan: Plan, problem: Inputs, params: Any) -> State:
    """The state before the first step."""
    params = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), params)  # No weak types.
    labelled = has_evidence(problem.y)
    rows = jnp.flatnonzero(labelled, size=len(labelled))
    trace = jnp.zeros(plan.n_steps, problem.y.dtype)
    return State(params, plan.optimizer.init(params), trace, rows, labelled.sum())


@partial(jax.jit, static_argnames="plan")
def advance(plan: Plan, problem: Inputs, state: State, first: int, last: int) -> State:
    """Take the steps from `first` up to `last`."""
    import optax  # Here, so that only its users wait for it.

    optimizer = optax.with_extra_args_support(plan.optimizer)

    def take_step(step: jax.Array, state: State) -> State:
        objective = partial(_objective, plan, problem, state, step)
        value, gradient = jax.value_and_grad(objective)(state.params)
        updates, optimizer_state = optimizer.update(
            gradient,
            state.optimizer_state,
            state.params,
            value=value,
            grad=gradient,
            value_fn=objective,
        )
        return state._replace(
            params=optax.apply_updates(state.params, updates),
            optimizer_state=optimizer_state,
            trace=state.trace.at[step].set(value),
        )

    with jax.default_matmul_precision("highest"):
        return jax.lax.fori_loop(first, last, take_step, state)


def _objective(plan: Plan, problem: Inputs, state: State, step: jax.Array, params: Any) -> Any:
    """The penalised free energy per labelled row. Its gradient is that of the M-step."""
    key = jax.random.fold_in(jax.random.key(problem.seed), step)
    label_key, penalty_key = jax.random.split(key)
    X, evidence = problem.X, problem.y
    if plan.batch_size is not None:
        draws = jax.random.randint(label_key, (plan.batch_size,), 0, state.n_labelled)
        rows = state.labelled_rows[draws]
        X, evidence = _spread(plan, X[rows]), _spread(plan, evidence[rows])
    logits = jax.vmap(partial(plan.apply, params))(X).astype(evidence.dtype)
    naive_until, em_from = ANNEALING
    ramp = jnp.clip((step / plan.n_steps - naive_until) / (em_from - naive_until), 0, 1)
    beta = problem.beta * ramp
    log_p, log_prior = jax.nn.log_softmax(logits), normalised_log(evidence)
    # A tiny beta would only magnify rounding.
    losses = annealed_e_step(log_p, log_prior, jnp.where(beta > 0.01, beta, 0))[1]
    fit = jnp.average(losses, weights=has_evidence(evidence).astype(losses.dtype))
    squares = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params) if leaf.ndim > 1)
    information = ramp * _penalty(plan, problem, params, penalty_key)
    return fit + problem.l2 * squares / (2 * state.n_labelled) + problem.strength * information


def _penalty(plan: Plan, problem: Inputs, params: Any, key: jax.Array) -> Any:
    def conditional(x: jax.Array) -> jax.Array:
        return jax.nn.softmax(plan.apply(params, x))

    X, regions = problem.X, problem.regions
    if isinstance(regions, Cover):
        return average_information(jax.vmap(conditional)(X)[: regions.n_rows], regions)
    if regions is not None and plan.batch_size is not None:
        n_regions = max(plan.batch_size // REGION_COST, 1)
        return sampled_information(
            lambda rows: jax.vmap(conditional)(_spread(plan, X[rows])), regions, n_regions, key
        )
    if not plan.fisher:
        return 0.0
    if plan.batch_size is None:
        return fisher_information(conditional, X, jnp.arange(len(X)) < problem.n_rows)
    rows = jax.random.randint(key, (plan.batch_size,), 0, problem.n_rows)
    return fisher_information(conditional, _spread(plan, X[rows]))


def _spread(plan: Plan, rows: jax.Array) -> jax.Array:
    return rows if plan.rows is None else jax.lax.with_sharding_constraint(rows, plan.rows)
