"""How little each row resembles the labelled ones."""

import numpy as np

from jinforeg.mixture.transduction import Transduction


def novelty(fitted: Transduction) -> np.ndarray:
    """TEMP"""
    return np.zeros(1)
