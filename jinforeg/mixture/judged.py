"""An eager fit that is judged by hiding its labels. Reruns are made on first use, and kept."""

import functools
from typing import Any

import numpy as np

from jinforeg.mixture.calibration import Calibration, fit_calibration
from jinforeg.mixture.diagnostics import HeldOut, refuted_rows
from jinforeg.mixture.folds import Labels


class Judged:
    """What both classifiers' fits have in common."""

    rows: np.ndarray  # those with evidence, in the order of `labels`
    labels: Labels
    class_prior: np.ndarray
    judged: Any = None  # posteriors for `rows` from a model of their annotators, if there is one

    def hidden_probs(self, trusted: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """For each label, what the other `trusted` ones say of it, and whether they reach it."""
        raise NotImplementedError

    def best_classes(self, rows: np.ndarray) -> np.ndarray:
        """The index of the likeliest class of each of these rows."""
        raise NotImplementedError

    @functools.cached_property
    def held_out(self) -> HeldOut:
        """What the fit says of each label while it is hidden."""
        (probs, reached), labels, tested = self.hidden_probs(), self.labels, self.labels.fold >= 0
        weight = labels.importance(self.class_prior)[tested] + np.finfo(np.float32).tiny
        weight *= len(weight) / (weight.sum() or 1)
        return HeldOut(
            self.rows[tested], labels.evidence[tested], probs[tested], reached[tested], weight
        )

    @functools.cached_property
    def cross_examined(self) -> HeldOut:
        """`held_out`, averaged with a rerun without the labels that it refutes.

        A wrong label casts doubt on the right ones near it, but a refuted one may be right.
        """
        first = self.held_out
        refuted = np.isin(self.rows, refuted_rows(first))
        if not refuted.any():
            return first
        second = self.hidden_probs(~refuted)[0][self.labels.fold >= 0]
        return first._replace(probs=np.sqrt(first.probs * second))

    @functools.cached_property
    def calibration(self) -> Calibration:
        _, evidence, probs, reached, weight = self.held_out
        return fit_calibration(probs[reached], evidence[reached], weight[reached])
