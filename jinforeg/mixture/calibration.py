"""Turn sharpened outputs into probabilities that match held-out labels."""

from typing import NamedTuple

import numpy as np

from jinforeg.numerics import softmax
from jinforeg.settings import TUNED

# The widths of the log-normal priors on the two parameters.
POWER_LOG_WIDTH, DOUBT_LOG_WIDTH = 0.6, 1.5
POWERS = np.geomspace(0.1, 4, 17)
DOUBTS = np.geomspace(1e-3, 0.9, 15)
# Two parameters need no more held-out labels than this.
MAX_LABELS = 5000


class Calibration(NamedTuple):
    """The map `p -> (1 - doubt) p^power / Z + doubt / K`, which keeps the order of the classes.

    `power` corrects boundaries, and `doubt` covers clusters that went wholly to a wrong class.
    """

    power: float
    doubt: float

    def __call__(self, probs: np.ndarray, allowed: np.ndarray | bool = True) -> np.ndarray:
        """Calibrate rows of `probs`, spreading the doubt over their `allowed` classes."""
        allowed = np.broadcast_to(allowed, probs.shape)
        result = np.power(probs, self.power, dtype=float)
        result *= (1 - self.doubt) / result.sum(axis=1, keepdims=True)
        result += allowed * (self.doubt / allowed.sum(axis=1, keepdims=True))
        return result


def fit_calibration(probs: np.ndarray, evidence: np.ndarray, weight: np.ndarray) -> Calibration:
    """The posterior mean calibration, given held-out `probs` for rows with this `evidence`.

    A row's likelihood is `sum_y evidence_y p_y`, so sets and priors count as well as labels.
    `weight` has a mean of one. With no rows, the result is the usual calibration.
    """
    sample = slice(None, None, len(probs) // MAX_LABELS + 1)
    probs, evidence, weight = probs[sample], evidence[sample], weight[sample]
    chance = DOUBTS[:, None] / probs.shape[1]
    log_posterior = np.empty((len(POWERS), len(DOUBTS)))
    for row, power in zip(log_posterior, POWERS, strict=True):
        agreement = (Calibration(power, 0)(probs) * evidence).sum(axis=1)
        row[:] = np.log((1 - DOUBTS[:, None]) * agreement + chance) @ weight
    log_posterior -= (np.log(POWERS / TUNED.usual_power)[:, None] / POWER_LOG_WIDTH) ** 2 / 2
    log_posterior -= (np.log(DOUBTS / TUNED.usual_doubt)[None, :] / DOUBT_LOG_WIDTH) ** 2 / 2
    posterior = softmax(log_posterior.ravel()).reshape(log_posterior.shape)
    power = np.exp(posterior.sum(axis=1) @ np.log(POWERS))
    return Calibration(float(power), float(posterior.sum(axis=0) @ DOUBTS))
