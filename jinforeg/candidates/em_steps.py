"""The compiled training steps behind `fit_em`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jinforeg.candidates.em_loss import annealed_loss, annealing
from jinforeg.candidates.em_models import Model, PyTree, State
from jinforeg.candidates.em_penalties import (
    Information,
    cover_information,
    evidence_information,
    fisher_penalty,
    listed_information,
    relative_penalty,
    sampled_fisher,
)
from jinforeg.candidates.em_regions import RegionTable, draw_regions
from jinforeg.covers.cover import Cover
from jinforeg.evidence import has_evidence
from jinforeg.numerics import ratio
from jinforeg.objectives.fisher import as_floats, fisher_information

if TYPE_CHECKING:
    import optax

# The penalty rises between these shares of the steps. From the start, it can hold the model flat.
PENALTY_RISE = (0.1, 0.4)
# A region costs many rows, so a batch draws this many times fewer regions than labelled rows.
REGION_COST = 4
# The views in a region. At a given cost, more rows tell more than more views of each.
N_VIEWS = 2

Augment = Callable[[jax.Array, jax.Array], jax.Array]


class Plan(NamedTuple):
    """What shapes the compiled program."""

    model: Model
    optimizer: "optax.GradientTransformation"
    batch_size: int | None
    penalty: Literal["cover", "fisher", "views"] | None
    augment: Augment | None
    rows: NamedSharding | None


class Settings(NamedTuple):
    """The numbers that may change without a new compilation."""

    strength: Any
    l2: Any
    beta: Any
    seed: Any
    horizon: Any  # the steps over which the annealing is laid out
    n_labelled: Any = 1
    regions: Cover | RegionTable | None = None


class Rows(NamedTuple):
    """All the data, perhaps padded."""

    X: Any
    evidence: Any
    labelled: Any  # the rows with evidence, then padding
    n_rows: Any


class Batch(NamedTuple):
    """What one step sees."""

    X: Any
    evidence: Any
    others: Any  # the rows of the penalty, region after region
    weight: Any  # of each of those: (rows,), or (regions, slots) if regions were drawn


class Carry(NamedTuple):
    """What one step hands to the next."""

    weights: PyTree
    state: State
    optimizer_state: PyTree
    seen: jax.Array  # the nats of all evidence so far and its rows, since a batch may have none


class Origin(NamedTuple):
    """Where a run begins."""

    weights: PyTree
    state: State
    saved: list[Any] | None  # the leaves of an earlier run's carry


@partial(jax.jit, static_argnames="optimizer")
def start(optimizer: "optax.GradientTransformation", origin: Origin) -> Carry:
    """The carry before the first step."""
    weights, state = jax.tree.map(_strongly_typed, (origin.weights, origin.state))
    carry = Carry(weights, state, optimizer.init(weights), jnp.zeros(2))
    if origin.saved is None:
        return carry
    leaves, structure = jax.tree.flatten(carry)
    if list(map(jnp.shape, leaves)) != list(map(jnp.shape, origin.saved)):
        raise ValueError("resume comes from a run with another model, state or optimiser.")
    return jax.tree.unflatten(structure, origin.saved)


@partial(jax.jit, static_argnames=("plan", "most"))
def advance(
    plan: Plan, settings: Settings, rows: Rows, carry: Carry, first: int, count: int, most: int
) -> tuple[Carry, jax.Array]:
    """Take `count` steps from `first`. Their objectives lead an array of length `most`."""

    def one(index: jax.Array, looped: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
        carry, trace = looped
        step = first + index
        if plan.batch_size is None:
            real = (jnp.arange(len(rows.X)) < rows.n_rows).astype(trace.dtype)
            batch = Batch(rows.X, rows.evidence, rows.X, real)
        else:
            chosen, others, weight = draw(plan, settings, rows.labelled, rows.n_rows, step)
            batch = Batch(rows.X[chosen], rows.evidence[chosen], rows.X[others], weight)
        carry, value = take_step(plan, settings, batch, carry, step)
        return carry, trace.at[index].set(value)

    return jax.lax.fori_loop(0, count, one, (carry, jnp.zeros(most, rows.evidence.dtype)))


def draw(
    plan: Plan, settings: Settings, labelled: jax.Array, n_rows: Any, step: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A step's rows with evidence, and the rows of its penalty with their weights."""
    assert plan.batch_size is not None
    label_key, penalty_key, *_ = _keys(settings, step)
    chosen = labelled[jax.random.randint(label_key, (plan.batch_size,), 0, settings.n_labelled)]
    if isinstance(settings.regions, RegionTable):
        n_regions = max(plan.batch_size // REGION_COST, 1)
        members, weight = draw_regions(settings.regions, n_regions, penalty_key)
        return chosen, members.ravel(), weight
    count = {None: 0, "views": -(-plan.batch_size // N_VIEWS)}.get(plan.penalty, plan.batch_size)
    return chosen, jax.random.randint(penalty_key, (count,), 0, n_rows), jnp.ones(count)


@partial(jax.jit, static_argnames="plan")
def take_step(
    plan: Plan, settings: Settings, batch: Batch, carry: Carry, step: Any
) -> tuple[Carry, jax.Array]:
    """An E-step and one step of the optimiser, and the objective before it."""
    import optax  # Here, so that only its users wait for it.

    told = evidence_information(batch.evidence), has_evidence(batch.evidence).sum()
    carry = carry._replace(seen=carry.seen + jax.lax.stop_gradient(jnp.array(told)))
    objective = partial(_objective, plan, settings, batch, carry, step)
    with jax.default_matmul_precision("highest"):
        (value, state), gradient = jax.value_and_grad(objective, has_aux=True)(carry.weights)
        updates, optimizer_state = optax.with_extra_args_support(plan.optimizer).update(
            gradient,
            carry.optimizer_state,
            carry.weights,
            value=value,
            grad=gradient,
            value_fn=lambda weights: objective(weights)[0],
        )
    weights = optax.apply_updates(carry.weights, updates)
    return Carry(weights, state, optimizer_state, carry.seen), value


def spread(plan: Plan, rows: jax.Array) -> jax.Array:
    """`rows`, shared among the devices of the mesh."""
    return rows if plan.rows is None else jax.lax.with_sharding_constraint(rows, plan.rows)


def _keys(settings: Settings, step: jax.Array) -> jax.Array:
    """All randomness follows from the seed and the step, so a resumed run needs no more."""
    return jax.random.split(jax.random.fold_in(jax.random.key(settings.seed), step), 5)


def _objective(
    plan: Plan, settings: Settings, batch: Batch, carry: Carry, step: jax.Array, weights: PyTree
) -> tuple[jax.Array, State]:
    """The penalised free energy per labelled row. Its gradient is that of the M-step."""
    _, _, view_key, model_key, penalty_key = _keys(settings, step)
    X = _viewed(plan, spread(plan, batch.X), view_key)
    logits, state = plan.model(weights, carry.state, X, model_key)
    progress = step / settings.horizon
    value = annealed_loss(logits, spread(plan, batch.evidence), settings.beta * annealing(progress))
    squares = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(weights) if leaf.ndim > 1)
    value += settings.l2 * squares / (2 * settings.n_labelled)
    if plan.penalty is None:
        return value, state
    information, state = _information(plan, settings.regions, batch, weights, state, penalty_key)
    ramp = jnp.clip((progress - PENALTY_RISE[0]) / (PENALTY_RISE[1] - PENALTY_RISE[0]), 0, 1)
    if settings.strength is None:
        per_label = ratio(*carry.seen)
        return value + ramp * relative_penalty(plan.penalty, information, per_label), state
    return value + ramp * settings.strength * information.value, state


def _information(
    plan: Plan, regions: Any, batch: Batch, weights: PyTree, state: State, key: jax.Array
) -> tuple[Information, State]:
    model_key, key = jax.random.split(key)
    X, weight = spread(plan, batch.others), batch.weight

    def logits_of(X: jax.Array) -> tuple[jax.Array, State]:
        logits, after = plan.model(weights, state, X, model_key)
        return logits.astype(batch.evidence.dtype), after

    if plan.penalty == "fisher":
        X = as_floats(X)
        if plan.batch_size is not None or plan.model.mixes_rows or plan.model.key_name:
            value, p, after = sampled_fisher(logits_of, X, weight, key)
            return fisher_penalty(value, p, X, weight), after
        # Without other noise, a line search can use the exact value.
        value = fisher_information(lambda x: jax.nn.softmax(logits_of(x[None])[0][0]), X, weight)
        return fisher_penalty(value, jax.nn.softmax(logits_of(X)[0]), X, weight), state
    if plan.penalty == "views":
        X = _viewed(plan, jnp.repeat(X, N_VIEWS, axis=0), key)
        weight = jnp.repeat(weight[:, None], N_VIEWS, axis=1)
    logits, after = logits_of(X)
    p = jax.nn.softmax(logits)
    if isinstance(regions, Cover):
        return cover_information(p[: regions.n_rows], regions), after
    total = 1.0 if regions is None else regions.cumulative[-1]
    return listed_information(p.reshape(*weight.shape, -1), weight, total), after


def _viewed(plan: Plan, X: jax.Array, key: jax.Array) -> jax.Array:
    return X if plan.augment is None else jax.vmap(plan.augment)(jax.random.split(key, len(X)), X)


def _strongly_typed(leaf: jax.Array) -> jax.Array:
    return leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf
