"""Annotators' confusions, inside the free energy of Jin and Ghahramani.

A row's prior is the likelihood of its votes, `prod_v confusion[worker_v, y, label_v]`, so the
E-step is unchanged. With no model of the features this is Dawid and Skene's (1979) method, with
three changes that matter where annotators give few votes. Each matrix is shrunk towards the
annotator's own accuracy with the crowd's pattern of errors. A vote's own row is left out of the
counts that judge it. And votes count only as far as their annotator seems to look at the task,
since the noise in a spammer's matrix would otherwise pass for evidence.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jinforeg.loops import updated, while_loop
from jinforeg.numerics import float_type, namespace, normalised, ratio, segment_sums, softmax, take
from jinforeg.progress import report_convergence
from jinforeg.settings import TUNED
from jinforeg.types import Array, pytree

# EM stops once the posteriors move less than this per row with votes.
LEAST_SHIFT = 3e-4
MAX_STEPS = 500


@dataclasses.dataclass(frozen=True, eq=False)
class Names:
    """What the indices of `Votes` stand for."""

    tasks: np.ndarray
    workers: np.ndarray
    classes: np.ndarray
    task_is: Literal["position", "index", "either", "row"]  # "row" is a row of a wide table


@pytree
class Votes:
    """Who gave which label to which task. Build it with `read_votes`.

    An answer is a worker and a label that it gave at least once. Counts are kept per answer, so
    memory follows the votes however many workers and classes there are.

    Attributes:
        tasks: The name of each task `(n,)`.
        workers: The sorted names of the annotators `(W,)`.
        classes: The sorted classes `(K,)`.
    """

    task: Any  # per vote
    answer: Any  # per vote
    worker: Any  # per answer
    label: Any  # per answer
    gold_task: Any
    gold_label: Any
    shape: tuple[int, int, int] = dataclasses.field(metadata={"static": True})  # n, W, K
    names: Any = dataclasses.field(metadata={"static": True})

    @property
    def tasks(self) -> np.ndarray:
        return self.names.tasks

    @property
    def workers(self) -> np.ndarray:
        return self.names.workers

    @property
    def classes(self) -> np.ndarray:
        return self.names.classes


class _Counts(NamedTuple):
    """Expected numbers of votes, by true class."""

    of_answer: Any  # (answers, K)
    of_worker: Any  # (W, K)
    accuracy: Any  # (W,)
    errors: Any  # (K, K): the crowd's distribution of wrong labels for each class

    def usual(self, worker: Any, label: Any) -> Any:
        """What a worker of this accuracy is expected to do: `P(label | y)` for each `y`."""
        xp, accuracy = namespace(self.errors), take(self.accuracy, worker)[:, None]
        is_right = label[:, None] == xp.arange(len(self.errors))[None, :]
        return xp.where(is_right, accuracy, (1 - accuracy) * take(self.errors.T, label))


class _State(NamedTuple):
    average: Any  # of the recent posteriors
    probs: Any
    log_evidence: Any
    attentive: Any
    shift: Any
    n_iter: Any


class Annotators(NamedTuple):
    """What `fit_annotators` learned. Classes and workers are in the order of the votes'.

    Attributes:
        probs: The posterior over each row's true class `(n, K)`.
        evidence: The likelihood of each row's votes `(n, K)`, scaled to sum to one, for use as
            `y` or as a `prior`. Rows without votes are zero.
        accuracy: Each annotator's estimated share of right answers `(W,)`.
        confusions: `P(label | true class)` for each annotator `(W, K, K)`; rows sum to one.
        n_votes: Each annotator's votes `(W,)`.
        workers: The annotators' names `(W,)`.
        converged: Whether the posteriors settled.
        n_iter: The steps of EM.
    """

    probs: Array
    evidence: Array
    accuracy: Array
    n_votes: Array
    converged: Array
    n_iter: Array
    votes: Votes
    counts: _Counts

    @property
    def workers(self) -> np.ndarray:
        return self.votes.workers

    @property
    def confusions(self) -> Array:
        (_, n_workers, n_classes), xp = self.votes.shape, namespace(self.accuracy)
        worker, label = xp.divmod(xp.arange(n_workers * n_classes), n_classes)
        cell = self.votes.worker * n_classes + self.votes.label
        counts = segment_sums(self.counts.of_answer, cell, len(worker))
        counts += TUNED.annotator_prior_votes * self.counts.usual(worker, label)
        return normalised(counts.reshape(n_workers, n_classes, n_classes).mT)


def fit_annotators(votes: Votes, log_p: ArrayLike | None = None) -> Annotators:
    """Learn each annotator's confusions, and each row's true class, by EM. Safe under `jit`.

    Args:
        votes: The result of `read_votes`. Its gold labels hold, and inform the confusions.
        log_p: Any model's log probabilities for each task `(n, K)`, from fits that did not see
            that task's votes; otherwise the model only echoes them. By default the classes have
            the same shares everywhere.

    Returns:
        The posteriors and the annotators.

    >>> from jinforeg import read_votes
    >>> votes = read_votes([["a", "a", "b"], ["b", "b", "a"], ["a", "a", "b"], ["b", None, "a"]])
    >>> fit = fit_annotators(votes)
    >>> votes.classes[fit.probs.argmax(axis=1)].tolist(), int(fit.accuracy.argmin())
    (['a', 'b', 'a', 'b'], 2)
    """
    if not isinstance(votes, Votes):
        raise TypeError(f"votes must come from read_votes, not be a {type(votes).__name__}.")
    n_tasks, n_workers, n_classes = votes.shape
    if log_p is not None:
        log_p = jnp.asarray(log_p)
        if log_p.ndim != 2 or len(log_p) < n_tasks or log_p.shape[1] != n_classes:
            raise ValueError(f"log_p must have shape ({n_tasks}, {n_classes}), not {log_p.shape}.")
        n_tasks = len(log_p)
    nameless = dataclasses.replace(votes, shape=(n_tasks, n_workers, n_classes), names=None)
    fit = _compiled(nameless, log_p)._replace(votes=votes)
    report_convergence(fit.converged, f"The annotators had not settled after {MAX_STEPS} steps.")
    return fit


def annotator_em(votes: Votes, log_p: Any) -> Annotators:
    """The core of `fit_annotators`, in NumPy or in JAX, as its input is."""
    xp, (n_tasks, n_workers, n_classes) = namespace(votes.task), votes.shape
    identity = xp.eye(n_classes, dtype=float_type())
    voter, said = take(votes.worker, votes.answer), take(votes.label, votes.answer)
    n_votes = segment_sums(xp.ones(len(voter), identity.dtype), voter, n_workers)
    gold = updated(
        xp.zeros((n_tasks, n_classes), identity.dtype), votes.gold_task, identity[votes.gold_label]
    )
    is_gold = gold.any(axis=1, keepdims=True)

    # How well each vote is predicted by how often its worker gives that label to anything.
    repeats = take(
        segment_sums(xp.ones(len(voter), identity.dtype), votes.answer, len(votes.worker)),
        votes.answer,
    )
    by_habit = segment_sums(
        xp.log(repeats / (take(n_votes, voter) - 1 + n_classes)), voter, n_workers
    )
    # At first a vote counts by the entropy of its worker's answers: one fixed answer says nothing.
    entropy = take(ratio(-by_habit, n_votes), voter)[:, None]
    tally = segment_sums(entropy * take(identity, said), votes.task, n_tasks)
    voted = tally.any(axis=1, keepdims=True) | is_gold
    power, strength = 1 if log_p is None else TUNED.vote_power, TUNED.annotator_prior_votes

    def counted(own: Any, attentive: Any) -> _Counts:
        of_answer = segment_sums(own, votes.answer, len(votes.worker))
        pooled = segment_sums(
            take(attentive, votes.worker)[:, None] * of_answer, votes.label, n_classes
        ).T
        # Before any vote, the crowd is taken to be mostly right.
        pooled += strength * identity + 1 / n_classes
        right = segment_sums(
            (of_answer * take(identity, votes.label)).sum(axis=1), votes.worker, n_workers
        )
        usual = xp.trace(pooled) / pooled.sum()
        accuracy = (right + strength * usual) / (n_votes + strength)
        of_worker = segment_sums(of_answer, votes.worker, n_workers)
        return _Counts(of_answer, of_worker, accuracy, normalised(pooled * (1 - identity)))

    def step(state: _State) -> _State:
        q, own = state.average, take(state.average, votes.task)
        counts = counted(own, state.attentive)
        expected = strength * counts.usual(votes.worker, votes.label)
        given = xp.maximum(take(counts.of_answer, votes.answer) - own, 0) + take(
            expected, votes.answer
        )
        chance = given / (xp.maximum(take(counts.of_worker, voter) - own, 0) + strength)
        each = power * take(state.attentive, voter)[:, None] * xp.log(chance)
        log_evidence = segment_sums(each, votes.task, n_tasks)
        prior = (
            xp.log((voted * q).sum(axis=0, keepdims=True) + strength) if log_p is None else log_p
        )
        new_q = xp.where(is_gold, gold, softmax(log_evidence + prior)).astype(q.dtype)

        # Bayes' rule on whether each worker looks at the task, from what the others say of it.
        others = normalised(take(new_q, votes.task) * xp.exp(-each))
        by_task = segment_sums(xp.log((others * chance).sum(axis=1)), voter, n_workers)
        attentive = 1 / (1 + xp.exp(xp.clip(by_habit - by_task, -50, 50)) * TUNED.negligible)
        shift = (voted * abs(new_q - q)).sum() / voted.sum()
        # Leaving rows out can make two of them swap answers for ever; partial steps cannot.
        size = (1 / (1.25 + state.n_iter / 50)).astype(q.dtype)
        attentive = state.attentive + size * (attentive - state.attentive)
        return _State(
            q + size * (new_q - q), new_q, log_evidence, attentive, size * shift, state.n_iter + 1
        )

    def unfinished(state: _State) -> Any:
        return (state.shift > LEAST_SHIFT) & (state.n_iter < MAX_STEPS)

    q = xp.where(is_gold, gold, normalised(tally))
    start = _State(q, q, 0 * q, xp.ones_like(n_votes), xp.ones((), q.dtype), xp.int32(0))
    _, q, log_evidence, attentive, shift, n_iter = while_loop(unfinished, step, start)
    evidence = xp.where(is_gold, gold, voted * softmax(log_evidence))
    counts, converged = counted(take(q, votes.task), attentive), shift <= LEAST_SHIFT
    return Annotators(q, evidence, counts.accuracy, n_votes, converged, n_iter, votes, counts)


_compiled = jax.jit(annotator_em)
