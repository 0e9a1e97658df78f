"""How far to trust each source of evidence: annotators, or priors that another model gave."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jinforeg.candidates.annotators import Annotators, annotator_em
from jinforeg.candidates.votes import Votes
from jinforeg.checks import refuse_rows
from jinforeg.devices import pad_rows
from jinforeg.evidence import has_evidence
from jinforeg.mixture.judged import Judged
from jinforeg.numerics import normalised, ratio
from jinforeg.progress import report_convergence
from jinforeg.settings import TUNED


class Given(NamedTuple):
    """The evidence of every row, or the votes that it comes from, and how much each row counts."""

    evidence: Any
    weight: np.ndarray
    votes: Any = None

    def padded(self, n_rows: int) -> "Given":
        """The same, with unlabelled rows added up to `n_rows`."""
        weight = pad_rows(self.weight, n_rows, 1)
        if self.votes is None:
            return Given(pad_rows(self.evidence, n_rows), weight)
        return Given(None, weight, replace(self.votes, shape=(n_rows, *self.votes.shape[1:])))

    def with_classes(self, column: np.ndarray, classes: np.ndarray) -> "Given":
        """A copy among more `classes`, where `column` is the new place of each old class."""
        if (votes := self.votes) is None:
            evidence = np.zeros((len(self.weight), len(classes)))
            evidence[:, column] = self.evidence
            return Given(evidence, self.weight.copy())
        labels = {"label": column[votes.label], "gold_label": column[votes.gold_label]}
        names, shape = replace(votes.names, classes=classes), (*votes.shape[:2], len(classes))
        return Given(None, self.weight.copy(), replace(votes, **labels, shape=shape, names=names))

    def with_evidence(self, rows: np.ndarray, evidence: np.ndarray) -> "Given":
        """The same, changed in place so that `rows` have this `evidence` where it says anything."""
        rows, evidence = rows[has_evidence(evidence)], evidence[has_evidence(evidence)]
        self.weight[rows] = np.where(self.weight[rows] > 0, self.weight[rows], 1)
        if (votes := self.votes) is None:
            self.evidence[rows] = evidence
            return self
        refuse_rows(
            evidence.max(axis=1) < 1, "Beside votes, a new label must be one class, but is not"
        )
        kept = ~np.isin(votes.gold_task, rows)
        task, label = (
            np.append(votes.gold_task[kept], rows),
            np.append(votes.gold_label[kept], evidence.argmax(axis=1)),
        )
        return self._replace(votes=replace(votes, gold_task=task, gold_label=label))


def fit_evidence(
    given: Given, fit: Callable[[np.ndarray, np.ndarray], Judged]
) -> tuple[Judged, Annotators | None, float]:
    """The result of `fit(evidence, weight)`, any annotators, and the weight left to priors."""
    if given.votes is not None:
        return *_fit_votes(given.votes, given.weight, fit), 1.0
    evidence, weight, _ = given
    size = np.count_nonzero(evidence, axis=1) * (weight > 0)
    is_label, is_prior = size == 1, size == evidence.shape[1]
    labels_name_all = not is_prior.any() or evidence[is_label].any(axis=0).all()
    if is_prior.sum() <= TUNED.drowning_ratio * is_label.sum() or not labels_name_all:
        return fit(evidence, weight), None, 1.0
    return _fit_priors(evidence, weight, is_label, is_prior, fit)


def _fit_votes(votes: Votes, weight: np.ndarray, fit: Callable) -> tuple[Judged, Annotators]:
    """Judge the annotators by each other, then again beside a model that has not seen the row."""
    annotators = annotator_em(votes, None, cautious=True)
    evidence = np.asarray(annotators.evidence) ** TUNED.vote_power
    for _ in range(TUNED.vote_rounds):
        fitted = fit(_softened(evidence), weight)
        probs = np.tile(fitted.class_prior, (votes.shape[0], 1))
        probs[fitted.held_out.rows] = fitted.calibration(fitted.held_out.probs)
        annotators = annotator_em(votes, np.log(probs + np.finfo(np.float32).tiny))
        evidence = np.asarray(annotators.evidence)
    report_convergence(annotators.converged, "The annotators' confusions did not settle.")
    fitted.judged = normalised(annotators.probs[fitted.rows] ** TUNED.crowd_power)
    return fitted, annotators


def _softened(evidence: np.ndarray) -> np.ndarray:
    """Odds beyond four to one grow as their root, so a model learns fewer of the crowd's errors."""
    odds = ratio(evidence, evidence.max(axis=1, keepdims=True))
    return normalised(np.maximum(odds, np.sqrt(odds) / 2))


def _fit_priors(
    evidence: np.ndarray,
    weight: np.ndarray,
    is_label: np.ndarray,
    is_prior: np.ndarray,
    fit: Callable,
) -> tuple[Judged, None, float]:
    """Keep the priors only if they predict the labels better than the other labels do.

    Errors of a model's priors are shared by many rows, so their number does not average them out.
    """
    alone = fit(evidence, weight * ~is_prior)
    rows = np.flatnonzero(is_label)
    truth = evidence[rows].argmax(axis=1)
    by_priors = fit(evidence, weight * ~is_label).best_classes(rows) == truth
    # A label that cannot be hidden counts as predicted half the time.
    by_labels = np.full(len(evidence), 0.5)
    hidden = alone.held_out
    by_labels[hidden.rows] = hidden.probs.argmax(axis=1) == hidden.evidence.argmax(axis=1)
    gain = by_priors - by_labels[rows]
    if gain.mean() > gain.std() / np.sqrt(len(gain)):
        return fit(evidence, weight), None, 1.0
    return alone, None, 0.0
