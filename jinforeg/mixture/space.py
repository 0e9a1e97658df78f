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
from jinforeg.mixture.scene import Scene, make_scene
from jinforeg.numerics import float_type
from jinforeg.programs import on_default_device
from jinforeg.settings import TUNED
from jinforeg.types import Metric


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
    **plan: Any,
) -> Space:
    """The space of the rows, on `cover` if there is one.

    Without `n_numeric` nothing is scaled. `plan` goes to `make_scene`.
    """
    if encoded is None:
        scene = on_default_device(make_scene, cover, None, None, **plan)
        return Space(scene, None, None, metric, k, False)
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
    cover = _local_cover(scaled, metric, k) if cover is None else cover
    check_length("X", encoded.shape[:1], cover.n_rows)
    scene = on_default_device(make_scene, cover, scaled, raw, **plan)
    return Space(scene, origin, scaling, metric, k, not mixed and cover.geometry is not None)


def _placed(encoded: Features, scaling: Any, metric: Metric) -> tuple[Features, Any]:
    """The scaled rows on the default device, and the unscaled ones if they differ."""
    return on_default_device(_located, encoded, scaling, metric=metric)


def _located(encoded: Features, scaling: Any, metric: Metric) -> tuple[Features, Any]:
    raw = unit_rows(encoded) if metric == "cosine" else encoded
    with np.errstate(over="ignore"):
        return (raw, None) if scaling is None else (scaling(raw), raw)


def _local_cover(scaled: Features, metric: Metric, k: int) -> Cover:
    def local(n_points: int) -> int:
        return min(k, max(int(TUNED.largest_region * n_points), 1))

    # A row of zeros has no direction, so it takes no part.
    mass = on_default_device(_has_direction, scaled) if metric == "cosine" else None
    cover = knn_cover(scaled, first := local(scaled.shape[0]), mass=mass)
    # Duplicates count once. A device is not asked how many there were.
    fewer = local(int(np.count_nonzero(np.asarray(cover.mass)))) if devices.on_cpu() else first
    return cover if fewer == first else knn_cover(scaled, fewer, mass=mass)


def _has_direction(X: Features) -> Any:
    return (abs(X).sum(axis=1) > 0).astype(float_type())
