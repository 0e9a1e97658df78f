"""From encoded rows to a scene: scale the columns, cover the rows, and place later rows alike."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jinforeg import devices
from jinforeg.checks import check_length
from jinforeg.covers.cover import Cover
from jinforeg.covers.knn import knn_cover
from jinforeg.features.encoding import canonical_sample
from jinforeg.features.rows import Features, middle, unit_rows
from jinforeg.features.scaling import Scores, fit_scaling
from jinforeg.loops import where_needed
from jinforeg.mixture.scene import Scene, make_scene
from jinforeg.numerics import float_type, namespace
from jinforeg.programs import on_default_device
from jinforeg.types import Metric

REGIONS_ACROSS = 4


class Space(NamedTuple):
    """A scene, and how rows were put in it."""

    scene: Scene
    origin: Any  # taken from rows before they go to a device, where float32 would lose an offset
    scaling: Any
    metric: Metric
    k: int
    true_distances: bool  # the columns share a unit, and the cover follows distances

    def located(self, encoded: Features) -> tuple[Features, Features]:
        """Rows as the cover sees them, and as they were before scaling."""
        scaled, raw = _placed(
            encoded - self.origin if self.origin is not None else encoded, self.scaling, self.metric
        )
        return scaled, scaled if raw is None else raw

    def encoded_rows(self) -> Features:
        """The rows that the scene was made from, up to what the metric ignores."""
        raw, point = jax.device_get((self.scene.sources["raw"], self.scene.point))
        return raw[point] if self.origin is None else raw[point] + self.origin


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
    scaling, mixed, origin = None, False, None
    if (
        not devices.on_cpu()
        and metric == "euclidean"
        and isinstance(encoded, np.ndarray)
        and encoded.dtype != float_type()
    ):
        origin = middle(encoded)
        encoded = encoded - origin
    if n_numeric is not None and metric == "euclidean":
        scaling = fit_scaling(canonical_sample(encoded), n_numeric)
        mixed = isinstance(scaling, Scores) or n_numeric < encoded.shape[1]
    scaled, raw = _placed(encoded, scaling, metric)
    options = {"n_classes": n_classes, "local": cover is None}
    cover = _local_cover(scaled, metric, k) if cover is None else cover
    check_length("X", encoded.shape[:1], cover.n_rows)
    scene = on_default_device(_local_scene, cover, scaled, raw, **options)
    return Space(scene, origin, scaling, metric, k, not mixed and cover.geometry is not None)


def _placed(encoded: Features, scaling: Any, metric: Metric) -> tuple[Features, Any]:
    """The scaled rows on the default device, and the unscaled ones if they differ."""
    return on_default_device(_located, encoded, scaling, metric=metric)


def _located(encoded: Features, scaling: Any, metric: Metric) -> tuple[Features, Any]:
    raw = unit_rows(encoded) if metric == "cosine" else encoded
    with np.errstate(over="ignore"):
        return (raw, None) if scaling is None else (scaling(raw), raw)


def _local_cover(scaled: Features, metric: Metric, k: int) -> Cover:
    # A row of zeros has no direction, so it takes no part.
    mass = on_default_device(_has_direction, scaled) if metric == "cosine" else None
    return knn_cover(scaled, int(local_k(k, scaled.shape[0])), mass=mass)


def _has_direction(X: Features) -> Any:
    return (abs(X).sum(axis=1) > 0).astype(float_type())


def local_k(k: Any, n_points: Any) -> Any:
    """`k`, lowered so that a region holds at most a part of the points, and so stays local."""
    xp = namespace(n_points)
    return xp.minimum(k, xp.maximum(n_points // REGIONS_ACROSS, 1))


def _local_scene(cover: Cover, scaled: Features, raw: Any, n_classes: int, local: bool) -> Scene:
    """The scene, with smaller regions if merging duplicates has left few points."""
    if local and cover.geometry is not None:
        k = local_k(cover.geometry.k, (cover.mass > 0).sum())
        cover = where_needed(k < cover.geometry.k, lambda: cover.with_k(k), cover)
        cover = jax.device_get(cover) if namespace(k) is np else cover
    return make_scene(cover, scaled, raw, n_classes)
