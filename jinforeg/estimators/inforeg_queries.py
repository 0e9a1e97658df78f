"""Place new rows among the points of a fitted cover."""

import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse
from sklearn.preprocessing import normalize

from jinforeg.covers.neighbours import NeighbourSearch
from jinforeg.features.rows import Features, listed_matrix, squared_distances
from jinforeg.features.scaling import rescaled
from jinforeg.few_labels.links import LINK_DECAY
from jinforeg.numerics import normalised
from jinforeg.types import Metric

# A query counts as half unknown at this many times its neighbours' own extent. Rows drawn from
# the training distribution stay within about three.
FAR_DISTANCE = 10.0
# A query this close to a point, beside its other neighbours, is that point.
SAME_SQUARED_DISTANCE = 1e-8


class Placement(NamedTuple):
    """New rows as mixtures of points."""

    weights: scipy.sparse.csr_array  # (queries, points), rows summing to one
    same: np.ndarray  # the query is one of the points
    trust: np.ndarray  # one among the data, falling to zero far from it


class QueryIndex:
    """The training features, searched when the first query comes."""

    def __init__(
        self, X: Features, scales: np.ndarray, point: np.ndarray, k: int, metric: Metric
    ) -> None:
        self.X, self.scales, self.point, self.k, self.metric = X, scales, point, k, metric

    def place(self, queries: Features, n_points: int) -> Placement:
        """Weigh each query's neighbours as the cover's links are weighed."""
        points = self._search.points
        k = min(max(self.k, 2), points.shape[0])
        indices, squared = self._search.query(self._located(queries), k)
        nearest, reach = squared[:, :1], np.maximum(squared[:, -1:], np.finfo(float).tiny)
        coincide = squared <= SAME_SQUARED_DISTANCE * reach
        same = coincide[:, 0]
        weight = np.where(
            same[:, None], coincide, np.exp(-LINK_DECAY * (squared - nearest) / reach)
        )

        gaps = squared_distances(points, np.repeat(indices[:, 0], k), points, indices.ravel())
        extent = FAR_DISTANCE**2 * np.maximum(gaps.reshape(-1, k).max(axis=1), self._usual_extent)
        trust = 1 / (1 + np.minimum(nearest[:, 0] / extent, 1e3) ** 4)
        weights = listed_matrix(indices, normalised(weight), n_points)
        return Placement(weights, same, np.where(same, 1, trust))

    def _located(self, X: Features) -> Features:
        X = rescaled(X, self.scales)
        return normalize(X) if self.metric == "cosine" else X

    @functools.cached_property
    def _search(self) -> NeighbourSearch:
        return NeighbourSearch(self._located(self.X[np.unique(self.point, return_index=True)[1]]))

    @functools.cached_property
    def _usual_extent(self) -> float:
        """The median squared radius of a region, so that a dense spot makes nothing far."""
        points = self._search.points
        sample = points[:: points.shape[0] // 64 + 1]
        reach = self._search.query(sample, min(self.k + 1, points.shape[0])).squared_distances
        return max(float(np.median(reach[:, -1])), float(np.finfo(np.float32).tiny))
