"""Annotators' confusions, inside the free energy of Jin and Ghahramani.

A row's prior is the likelihood of its votes, `prod_v confusion[worker_v, y, label_v]`, so the
E-step is unchanged. With no model of the features this is Dawid and Skene's (1979) method, with
three changes that matter where annotators give few votes. Each matrix is shrunk towards the
annotator's own accuracy with the crowd's pattern of errors. A vote's own row is left out of the
counts that judge it. And votes count only as far as their annotator seems to look at the task,
since the noise in a spammer's matrix would otherwise pass for evidence.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jinforeg.candidates.votes import Votes, with_empty
from jinforeg.loops import updated, where_needed, while_loop
from jinforeg.numerics import (
    float_type,
    matmul,
    namespace,
    normalised,
    ratio,
    segment_sums,
    softmax,
    take,
    weighted_means,
)
from jinforeg.progress import report_convergence
from jinforeg.settings import TUNED
from jinforeg.types import Array

# EM stops once the posteriors move less than this per row with votes.
LEAST_SHIFT = 1e-3
MAX_STEPS = 500
# Judging attention costs two steps. Once it moves less than this per vote, it is done this rarely.
SETTLED_ATTENTION, ATTENTION_STEPS = 1e-3, 8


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
    attention_shift: Any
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


def annotator_em(votes: Votes, log_p: Any, cautious: bool = False) -> Annotators:
    """The core of `fit_annotators`, in NumPy or in JAX, as its input is.

    If `cautious`, a worker's own counts weigh no more than the usual pattern, however many they
    are. A class can then not become a home for all the hard tasks.
    """
    xp, (n_tasks, n_workers, n_classes) = namespace(votes.task), votes.shape
    identity = xp.eye(n_classes, dtype=float_type())
    gold = updated(
        xp.zeros((n_tasks, n_classes), identity.dtype), votes.gold_task, identity[votes.gold_label]
    )
    is_gold = gold.any(axis=1, keepdims=True)

    def per_worker(per_answer: Any) -> Any:
        return segment_sums(per_answer, votes.worker, n_workers)

    repeats = votes.per_answer(lambda answer: xp.ones(len(answer), identity.dtype))
    n_votes = per_worker(repeats)
    # How well the votes are predicted by how often their worker gives that label to anything.
    by_habit = per_worker(repeats * xp.log(repeats / (take(n_votes, votes.worker) - 1 + n_classes)))
    # At first a vote counts by the entropy of its worker's answers: one fixed answer says nothing.
    tally = votes.tally(take(ratio(-by_habit, n_votes), votes.worker))
    voted = tally.any(axis=1, keepdims=True) | is_gold
    power, strength = 1 if log_p is None else TUNED.vote_power, TUNED.annotator_prior_votes
    prior_votes = take(strength + cautious * n_votes / n_classes, votes.worker)[:, None]

    def counted(own: Any, attentive: Any) -> _Counts:
        of_answer = votes.per_answer(lambda _: own, (n_classes,))
        pooled = segment_sums(
            take(attentive, votes.worker)[:, None] * of_answer, votes.label, n_classes
        ).T
        # Before any vote, the crowd is taken to be mostly right.
        pooled += strength * identity + 1 / n_classes
        right = per_worker((of_answer * take(identity, votes.label)).sum(axis=1))
        usual = xp.trace(pooled) / pooled.sum()
        accuracy = (right + strength * usual) / (n_votes + strength)
        errors = normalised(pooled * (1 - identity))
        return _Counts(of_answer, per_worker(of_answer), accuracy, errors)

    def step(state: _State) -> _State:
        q, own = state.average, take(state.average, votes.task)
        counts = counted(own, state.attentive)
        expected = prior_votes * counts.usual(votes.worker, votes.label)
        given = with_empty(counts.of_answer + expected, 2)
        total = with_empty(take(counts.of_worker, votes.worker) + prior_votes, 2)
        exponent = with_empty(power * take(state.attentive, votes.worker)[:, None])

        def chance(answer: Any) -> Any:
            """`P(vote | y)` by the counts that leave the vote's own row out."""
            rest = xp.maximum(take(given, answer) - own, xp.finfo(own.dtype).eps)
            return rest / (take(total, answer) - own)

        def log_factor(answer: Any) -> Any:
            return take(exponent, answer) * xp.log(chance(answer))

        log_evidence = votes.per_task(log_factor)
        prior = xp.log(matmul(voted.T.astype(q.dtype), q) + strength) if log_p is None else log_p
        new_q = xp.where(is_gold, gold, softmax(log_evidence + prior)).astype(q.dtype)

        def attention() -> Any:
            """Bayes' rule on whether each worker looks at the task, from what the others say."""
            posterior = take(new_q, votes.task)

            def predicted(answer: Any) -> Any:
                others = posterior * xp.exp(-log_factor(answer))
                return xp.log(weighted_means(chance(answer), others))

            by_task = per_worker(votes.per_answer(predicted))
            return 1 / (1 + xp.exp(xp.clip(by_habit - by_task, -50, 50)) * TUNED.negligible)

        due = (state.attention_shift > SETTLED_ATTENTION) | (state.n_iter % ATTENTION_STEPS == 0)
        change = where_needed(due, attention, state.attentive) - state.attentive
        shift = (voted * abs(new_q - q)).sum() / voted.sum()
        # Leaving rows out can make two of them swap answers for ever; partial steps cannot.
        size = (1 / (1 + state.n_iter / 50)).astype(q.dtype)
        attention_shift = (n_votes * abs(change)).sum() / n_votes.sum()
        moved = q + size * (new_q - q), new_q, log_evidence, state.attentive + size * change
        return _State(*moved, size * shift, attention_shift, state.n_iter + 1)

    def unfinished(state: _State) -> Any:
        return (state.shift > LEAST_SHIFT) & (state.n_iter < MAX_STEPS)

    q, one = xp.where(is_gold, gold, normalised(tally)), xp.ones((), identity.dtype)
    start = _State(q, q, 0 * q, xp.ones_like(n_votes), one, one, xp.int32(0))
    _, q, log_evidence, attentive, shift, _, n_iter = while_loop(unfinished, step, start)
    evidence = xp.where(is_gold, gold, voted * softmax(log_evidence))
    counts, converged = counted(take(q, votes.task), attentive), shift <= LEAST_SHIFT
    return Annotators(q, evidence, counts.accuracy, n_votes, converged, n_iter, votes, counts)


_compiled = jax.jit(annotator_em)
