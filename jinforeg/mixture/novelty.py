"""How little each row resembles the labelled ones."""

import jax
import numpy as np

from jinforeg.covers.neighbours import NeighbourSearch
from jinforeg.mixture.choosing import INFLUENCE_STEPS, smoothed
from jinforeg.mixture.transduction import Transduction
from jinforeg.numerics import normalised


def novelty(fitted: Transduction) -> np.ndarray:
    """For each row, the mean over a few signs of the share of rows that show the sign less.

    The signs are how little a random walk from the labels ends at the row and, on smoothed
    features, its distances to the nearest label and to the nearest class's mean. A new class forms
    a cluster and a stray row does not, so each sign is also averaged over the row's neighbours.
    """
    scene, labelled = jax.device_get(fitted.scene), fitted.labelled_points
    start = np.zeros(len(scene.links.mass))
    start[labelled] = 1
    signs = [-smoothed(scene.links, start / scene.links.degree, INFLUENCE_STEPS // 2)]
    if scene.views:
        features = scene.views["smoothed"](scene.sources)
        counts = fitted.pooled().T
        for known in (
            features[labelled],
            normalised(counts[counts.any(axis=1)]) @ features[labelled],
        ):
            squared = (
                NeighbourSearch(known.astype(features.dtype)).query(features, 1).squared_distances
            )
            signs.append(smoothed(scene.links, np.sqrt(squared[:, 0]), 2))
    signs = [sign[fitted.point] for sign in signs]
    result = np.mean([np.searchsorted(np.sort(sign), sign) for sign in signs], axis=0) / len(
        fitted.point
    )
    return np.where(np.isin(fitted.point, labelled), 0, result)
