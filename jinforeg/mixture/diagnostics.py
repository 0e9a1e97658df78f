"""What hidden labels say about a fit: its accuracy, and which given labels look wrong."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from jinforeg.mixture.calibration import Calibration
from jinforeg.numerics import is_largest, normalised
from jinforeg.objectives.free_energy import posterior

# With fewer labels than this left in a class, a refutation is more often the model's own error.
LEAST_AGREED = 10


class HeldOut(NamedTuple):
    """Predictions for labelled rows, each made while its label was hidden."""

    rows: np.ndarray
    evidence: np.ndarray
    probs: np.ndarray  # not calibrated
    reached: np.ndarray
    weight: np.ndarray  # how many rows each stands for, with a mean of one


class AccuracyEstimate(NamedTuple):
    """The expected accuracy on unlabelled rows, with a 95% interval.

    Attributes:
        accuracy: The estimate, from 0 to 1.
        standard_error: Its standard error.
        low: The lower end of the interval.
        high: The upper end.
        n_labels: The hidden labels behind it.
    """

    accuracy: float
    standard_error: float
    low: float
    high: float
    n_labels: int


class SuspectLabels(NamedTuple):
    """Labelled rows, the most suspect first.

    Attributes:
        rows: Their indices.
        suggested: For each, the class that the other labels point to.
        doubt: For each, the probability that they put outside the row's own evidence.
    """

    rows: np.ndarray
    suggested: np.ndarray
    doubt: np.ndarray


def estimate_accuracy(held_out: HeldOut, calibration: Calibration) -> AccuracyEstimate:
    """The weighted share of hidden labels predicted, with Clopper and Pearson's interval.

    A set or a prior gives as much credit as it makes the predicted class likely.
    """
    _require_labels(held_out)
    probs, weight = held_out.probs, held_out.weight
    predicted = normalised(is_largest(probs))
    credit = (predicted * posterior(calibration(probs), held_out.evidence)).sum(axis=1)
    accuracy = float(np.average(credit, weights=weight))
    size = weight.sum() ** 2 / (weight**2).sum()
    hits, misses = accuracy * size + 0.5, (1 - accuracy) * size + 0.5
    ends = betaincinv([hits - 0.5, hits + 0.5], [misses + 0.5, misses - 0.5], [0.025, 0.975])
    low, high = np.where(np.isnan(ends), [0, 1], ends).tolist()
    error = float(np.sqrt(hits * misses / (size + 2)) / (size + 1))
    return AccuracyEstimate(accuracy, error, min(low, accuracy), max(high, accuracy), len(weight))


def refuted_rows(held_out: HeldOut) -> np.ndarray:
    """Rows whose evidence excludes the predicted class, where their classes can spare them."""
    allowed = held_out.evidence > 0
    agreed = allowed[np.arange(len(allowed)), held_out.probs.argmax(axis=1)] | ~held_out.reached
    scarce = allowed[agreed].sum(axis=0) < LEAST_AGREED
    return held_out.rows[~agreed & ~allowed[:, scarce].any(axis=1)]


def rank_suspects(held_out: HeldOut, calibration: Calibration) -> SuspectLabels:
    """Rank labelled rows by how little the other labels support their evidence."""
    _require_labels(held_out)
    favoured = held_out.evidence / held_out.evidence.max(axis=1, keepdims=True)
    support = (calibration(held_out.probs) * favoured).sum(axis=1)
    order = np.argsort(support, kind="stable")
    suggested = held_out.probs.argmax(axis=1)
    return SuspectLabels(held_out.rows[order], suggested[order], 1 - support[order])


def _require_labels(held_out: HeldOut) -> None:
    if not len(held_out.rows):
        raise ValueError("No label can be held out: that takes two labelled rows in some class.")
