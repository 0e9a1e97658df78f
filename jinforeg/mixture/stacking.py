"""Weigh models by the likelihood of hidden labels, then fit those that count. Both classifiers do.

Nothing here depends on a value that is known only on the device, so one program can hold it all.
On the host, members without weight are skipped.
"""

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jinforeg.features.maps import Kernel
from jinforeg.loops import in_jax, repeat
from jinforeg.mixture.folds import N_FOLDS
from jinforeg.mixture.members import Fitted, Member
from jinforeg.mixture.training import FOLD_TOL, Trainer, likelihoods
from jinforeg.numerics import matmul, namespace, normalised
from jinforeg.settings import TUNED
from jinforeg.threads import in_threads
from jinforeg.types import T

# Choices are made on at most this many rows. The L2 weight is a prior, so it carries over to more.
SELECTION_ROWS = 5_000
# Kernel members are fitted on at most this many rows, which is 100 MB of features.
KERNEL_ROWS = 50_000
MIXING_STEPS = 100
THREADED_ENTRIES = 10_000


class Outsider(NamedTuple):
    """A member that was fitted elsewhere."""

    probs: Any  # (m, K): for each labelled row, while it was hidden
    odds: Any  # its prior weight over that of all the others


class Stack(NamedTuple):
    """The fitted members. Their weights and the outsider's sum to one."""

    fitted: dict[str, Fitted]
    outsider_weight: Any
    hidden_probs: Any  # (selection rows, K): the whole mixture's; zero for rows not hidden
    converged: Any


def fit_stack(
    trainer: Trainer,
    members: Sequence[Member],
    outsider: Outsider | None = None,
    search: bool = False,
    prefer_first: bool = False,
) -> Stack:
    """The mixture of `members`, and of `outsider`.

    `search` chooses each L2 weight on hidden rows. `prefer_first` gives the first member all the
    weight unless mixing gains a standard error.
    """
    selector = _limited(trainer, SELECTION_ROWS)
    labels, hidden = selector.labels, selector.labels.hidden()
    xp, alone = namespace(hidden), len(members) == 1 and outsider is None
    tested = len(hidden) > 0 and (search or not alone)
    trial = partial(Trainer.trial, hidden=hidden, search=search)
    trials = _by_view(trial, members, selector, lambda _: selector) if tested else {}
    probs = [trials[member].probs if tested else 0 * labels.evidence for member in members]
    prior = normalised(xp.asarray([member.prior for member in members], labels.weight.dtype))
    if outsider is not None:
        rows = trainer.labels._replace(evidence=outsider.probs).thinned(SELECTION_ROWS)
        probs.append(rows.evidence * hidden.any(axis=0)[:, None])
        # Long odds come from evidence of their own, so more labels are needed to overturn them.
        prior = normalised(xp.append(prior, outsider.odds)) * (
            1 + xp.log(xp.maximum(2 * outsider.odds, 1))
        )
    chances = xp.stack([likelihoods(p, selector.evidence) for p in probs])
    importance = labels.importance(trainer.class_prior) * hidden.any(axis=0)
    weights = mixture_weights(chances, importance, prior)
    if prefer_first:
        weights = _mixed_or_first(weights, chances, normalised(importance))

    shares = dict(zip(members, weights, strict=False))

    def refit(own: Trainer, member: Member) -> tuple[Fitted, Any]:
        trial, weight = trials.get(member), shares[member]
        model, done = own.model(member, trial)
        regularisation = member.regularisation if trial is None else trial.regularisation
        fitted = Fitted.of(trainer.views[member.view], model, weight, regularisation)
        return fitted, done | (weight == 0)

    used = [member for member in members if in_jax(weights) or shares[member] > 0]
    found = _by_view(refit, used, trainer, partial(_final, trainer, selector))
    fitted = {member.name: found[member][0] for member in used}
    converged = xp.asarray([done for _, done in found.values()], bool).all()
    mixed = sum(weight * p for weight, p in zip(weights, probs, strict=True))
    return Stack(fitted, weights[len(members) :].sum(), mixed, converged)


def hidden_probs(trainer: Trainer, members: Sequence[Member], fitted: dict[str, Fitted]) -> Any:
    """The weighted probabilities of the `fitted` members for every row that can be hidden."""
    hidden, total = trainer.labels.hidden(every_fold=True), 0 * trainer.labels.evidence
    for member in members:
        if member.name in fitted and len(hidden):
            _, _, weight, regularisation = fitted[member.name]
            if member.model == "maxent":
                member = member._replace(regularisation=regularisation)
            # Many rows take their folds one at a time, to bound the memory.
            for lanes in [hidden] if hidden.shape[1] <= SELECTION_ROWS else hidden[:, None]:
                total += weight * trainer.trial(member, lanes).probs
    return total


def mixture_weights(chances: Any, importance: Any, prior: Any) -> Any:
    """The weights that maximise `sum_i importance_i log (weights @ chances)_i`, by EM.

    A `prior` that sums to one counts as a few more rows. Negligible weights become zero.
    """

    def step(_: Any, weights: Any) -> Any:
        counts = weights * matmul(chances, importance / matmul(weights, chances))
        return normalised(counts + TUNED.prior_rows * prior)

    weights = repeat(MIXING_STEPS, step, normalised(prior))
    return normalised(weights * (weights >= TUNED.negligible))


def _by_view(
    work: Callable[[Trainer, Member], T],
    members: Sequence[Member],
    whole: Trainer,
    trainer_of: Callable[[str], Trainer],
) -> dict[Member, T]:
    """`work` for each member. Those on one view share its trainer and design, and so a thread."""

    def on_view(view: str) -> dict[Member, T]:
        trainer = trainer_of(view)
        return {member: work(trainer, member) for member in members if member.view == view}

    views = list(dict.fromkeys(member.view for member in reversed(members)))  # Kernels first.
    evidence = whole.labels.evidence
    # Small products do not outlast Python's lock, and large designs are held one at a time.
    pays = evidence.size * N_FOLDS > THREADED_ENTRIES and len(evidence) <= KERNEL_ROWS
    in_parallel = pays and len(views) > 1 and not in_jax(evidence)
    return dict(ChainMap(*(in_threads(on_view, views) if in_parallel else map(on_view, views))))


def _mixed_or_first(weights: Any, chances: Any, share: Any) -> Any:
    xp = namespace(weights)
    gain = xp.log(matmul(weights, chances) / chances[0])
    mean = (share * gain).sum()
    error = xp.sqrt((share**2 * (gain - mean) ** 2).sum())
    return xp.where(mean > error, weights, xp.eye(len(weights), dtype=weights.dtype)[0])


def _limited(trainer: Trainer, most: int) -> Trainer:
    if len(trainer.labels.point) <= most:
        return trainer
    return dataclasses.replace(trainer, labels=trainer.labels.thinned(most))


def _final(trainer: Trainer, selector: Trainer, view: str) -> Trainer:
    """The trainer of a last fit. On many rows each view has its own, which is then freed."""
    if selector is trainer:
        return trainer
    if any(isinstance(step, Kernel) for step in trainer.views[view].steps):
        # These take most of the time. The others are cheap to settle, down to their rarest class.
        return _limited(dataclasses.replace(trainer, tol=FOLD_TOL), KERNEL_ROWS)
    return dataclasses.replace(trainer)
