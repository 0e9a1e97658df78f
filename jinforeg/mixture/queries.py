"""Place new rows among the points of a fit, and give them the whole mixture's answer."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jinforeg.covers.device_search import nearest
from jinforeg.covers.neighbours import NeighbourSearch
from jinforeg.features.rows import Features, listed_distances
from jinforeg.loops import in_jax, over_blocks
from jinforeg.mixture.members import mixed_proba
from jinforeg.mixture.scene import Scene
from jinforeg.mixture.semi_supervised import Result
from jinforeg.mixture.transduction import Transduction
from jinforeg.numerics import namespace, normalised
from jinforeg.programs import on_default_device
from jinforeg.settings import TUNED

# A query this close to a point, beside its other neighbours, is that point.
SAME_SQUARED_DISTANCE = 1e-8
# Points enough to measure the usual size of a region.
EXTENT_POINTS = 64


class Answers(NamedTuple):
    """The mixture at new rows, before calibration."""

    probs: Any
    known: Any  # one among the rows that evidence reaches, falling to zero far from them
    same: Any  # the point that the query is, or -1


def answer(
    scene: Scene,
    result: Result,
    beliefs: Any,
    queries: dict[str, Any],
    point: Any,
    squared: Any,
    extent: Any,
) -> Answers:
    """The answers for `queries`, whose nearest points and squared distances are given.

    `beliefs` are the cover's, with the labels counted. `extent` is the squared size of each
    query's neighbourhood.
    """
    xp = namespace(point)
    nearest, reach = squared[:, :1], xp.maximum(squared[:, -1:], np.finfo(np.float32).tiny)
    same = (nearest < SAME_SQUARED_DISTANCE * reach)[:, 0]
    # Neighbours are weighed as the cover's links are.
    weight = normalised(xp.exp(-TUNED.link_decay * (squared - nearest) / reach)).astype(
        beliefs.dtype
    )

    def block(rows: Any) -> Any:
        sources = {name: table[rows] for name, table in queries.items()}
        sources["base"] = scene.views["base"](sources)
        around = scene.sources["smoothed"][point[rows]].mean(axis=1)
        sources["smoothed"] = TUNED.smoothing * around + (1 - TUNED.smoothing) * sources["base"]
        by_cover = (weight[rows][:, :, None] * beliefs[point[rows]]).sum(axis=1)
        return result.cover_weight * by_cover + mixed_proba(result.fitted, sources)

    probs = normalised(over_blocks(block, xp.arange(len(point))) * result.multiplier[None, :])
    trust = 1 / (1 + xp.minimum(nearest[:, 0] / (TUNED.far**2 * extent), 1e3) ** 4)
    known = trust * (weight * result.reached[point]).sum(axis=1)
    return Answers(probs, known, xp.where(same, point[:, 0], -1))


def _search_and_answer(
    scene: Scene, result: Result, beliefs: Any, queries: dict[str, Any], k: int
) -> Answers:
    """`answer` after a search on the device."""
    points, valid = (
        scene.sources["scaled"],
        jnp.zeros(len(scene.row), bool).at[scene.point].set(True),
    )
    point, squared = nearest(queries["scaled"], points, valid, k)
    sample = points[scene.sample[:: len(scene.sample) // EXTENT_POINTS + 1]]
    usual = jnp.median(nearest(sample, points, valid, min(k + 1, len(points)))[1][:, -1])
    gap = ((points[point[:, 0]] - points[point[:, -1]]) ** 2).sum(axis=1)
    return answer(scene, result, beliefs, queries, point, squared, jnp.maximum(gap, usual))


class QueryIndex:
    """The points of a fit, searched when the first query comes."""

    def __init__(self, fitted: Transduction, k: int) -> None:
        self.fitted = fitted
        self.points = np.flatnonzero(np.bincount(fitted.point))
        self.k = min(max(k, 2), len(self.points))

    def predict(self, scaled: Features, raw: Features, calibrate: bool) -> np.ndarray:
        """Probabilities for new rows, which fall to the class prior far from the data."""
        fitted = self.fitted
        with np.errstate(over="ignore", invalid="ignore"):
            probs, known, same = self._answers(scaled, raw)
        known, prior = np.nan_to_num(known).clip(0, 1)[:, None], fitted.class_prior
        probs = known * np.nan_to_num(probs) + (1 - known) * prior
        if calibrate:
            probs = known * fitted.calibration(probs) + (1 - known) * probs
        if (same >= 0).any():
            probs[same >= 0] = (self._calibrated if calibrate else self._plain)[same[same >= 0]]
        return probs

    def _answers(self, scaled: Features, raw: Features) -> Answers:
        scene, tables = self.fitted.scene, {"scaled": scaled, "raw": raw}
        if in_jax(scene.point):
            arguments = scene, self._device_result, self._beliefs, tables
            return jax.device_get(on_default_device(_search_and_answer, *arguments, k=self.k))
        search = self._search
        indices, squared = search.query(scaled, self.k)
        gaps = listed_distances(search.points[indices[:, 0]], search.points, indices[:, -1:])
        extent = np.maximum(gaps[:, 0], self._usual_extent)
        return answer(
            scene, self.fitted.result, self._beliefs, tables, self.points[indices], squared, extent
        )

    @functools.cached_property
    def _device_result(self) -> Result:
        return jax.device_put(
            self.fitted.result._replace(probs=None, cover=None, hidden_probs=None)
        )

    @functools.cached_property
    def _beliefs(self) -> np.ndarray:
        beliefs = np.array(self.fitted.result.cover.probs)
        beliefs[self.fitted.labelled_points] = normalised(self.fitted.pooled())
        return jax.device_put(beliefs) if in_jax(self.fitted.scene.point) else beliefs

    @functools.cached_property
    def _plain(self) -> np.ndarray:
        return self._at_points(self.fitted.probs, normalised(self.fitted.pooled()))

    @functools.cached_property
    def _calibrated(self) -> np.ndarray:
        return self._at_points(self.fitted.calibrated, self.fitted.own_probs())

    def _at_points(self, copies: np.ndarray, own: np.ndarray) -> np.ndarray:
        """A query equal to a labelled row is that row, or a new copy as often as rows repeat."""
        probs, labelled = copies.astype(float), self.fitted.labelled_points
        repeats = 1 - len(self.points) / len(self.fitted.point)
        probs[labelled] = repeats * probs[labelled] + (1 - repeats) * own
        return probs

    @functools.cached_property
    def _search(self) -> NeighbourSearch:
        return NeighbourSearch(self.fitted.scene.sources["scaled"][self.points])

    @functools.cached_property
    def _usual_extent(self) -> float:
        """The median squared radius of a region, so that a dense spot makes nothing far."""
        points = self._search.points
        sample = points[:: points.shape[0] // EXTENT_POINTS + 1]
        reach = self._search.query(sample, min(self.k + 1, points.shape[0])).squared_distances
        return max(float(np.median(reach[:, -1])), float(np.finfo(np.float32).tiny))
