"""From encoded rows to a scene: scale the columns, cover the rows, and place later rows alike."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jinforeg import devices
from jinforeg.checks import check_length
from jinforeg.covers.cover import Cover
from jinforeg.covers.knn import knn_cover
from jinforeg.features.encoding import canonical_sample
from jinforeg.features.rows import Features, unit_rows
from jinforeg.features.scaling import Scores, fit_scaling
from jinforeg.mixture.scene import Scene, make_scene
from jinforeg.programs import on_default_device
from jinforeg.types import Metric

# A region holds at most this part of the distinct rows, so that it stays local.
MAX_REGION_SHARE = 0.25


class Space(NamedTuple):
    """A scene, and how rows were put in it."""

    scene: Scene
    scaling: Any
    metric: Metric
    k: int
    true_distances: bool  # the columns share a unit, and the cover follows distances

    def located(self, encoded: Features) -> tuple[Features, Features]:
        """Rows as the cover sees them, and as they were before scaling."""
        return _located(encoded, self.scaling, self.metric)

    def encoded_rows(self) -> Features:
        """The rows that the scene was made from, up to what the metric ignores."""
        return jax.device_get(self.scene.sources["raw"][self.scene.point])


def make_space(
    encoded: Features | None,
    cover: Cover | None,
    n_numeric: int | None,
    metric: Metric,
    k: int,
    n_classes: int,
) -> Space:
    """The space of the rows, on `cover` if there is one. Without `n_numeric` nothing is scaled."""
    if encoded is None:
        return Space(
            on_default_device(make_scene, cover, None, None, n_classes=n_classes),
            None,
            metric,
            k,
            False,
        )
    scaling, mixed = None, False
    if n_numeric is not None and metric == "euclidean":
        scaling = fit_scaling(canonical_sample(encoded), n_numeric)
        mixed = isinstance(scaling, Scores) or n_numeric < encoded.shape[1]
    scaled, raw = _located(encoded, scaling, metric)
    if cover is None:
        cover, k = _local_cover(scaled, metric, k)
    check_length("X", encoded.shape[:1], cover.n_rows)
    scene = on_default_device(
        make_scene, cover, scaled, None if scaling is None else raw, n_classes=n_classes
    )
    return Space(scene, scaling, metric, k, not mixed and cover.geometry is not None)


def _located(encoded: Features, scaling: Any, metric: Metric) -> tuple[Features, Features]:
    raw = unit_rows(encoded) if metric == "cosine" else encoded
    with np.errstate(over="ignore"):
        return raw if scaling is None else scaling(raw), raw


def _local_cover(scaled: Features, metric: Metric, k: int) -> tuple[Cover, int]:
    def local(n_points: int) -> int:
        return min(k, max(int(MAX_REGION_SHARE * n_points), 1))

    # A row of zeros has no direction, so it takes no part.
    mass = abs(scaled).sum(axis=1) > 0 if metric == "cosine" else None
    cover = knn_cover(scaled, local(scaled.shape[0]), mass=mass)
    fewer = local(
        jax.device_get(
            (cover.mass > 0).sum() if not devices.on_cpu() else np.count_nonzero(cover.mass)
        )
    )
    return (
        cover if fewer == local(scaled.shape[0]) else knn_cover(scaled, fewer, mass=mass)
    ), fewer
