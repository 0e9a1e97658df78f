"""Fit an approximate search to its points: the components to search, and the cells to scan."""

import functools
from typing import NamedTuple

import numpy as np

from jinforeg.covers.scanning import Cells, scan, with_norms
from jinforeg.features.rows import sample_rows
from jinforeg.threads import in_threads, one_blas_thread

# Each of the two approximations keeps this recall on a sample, so that both stay above 99%.
TARGET_RECALL, TUNING_POINTS, TUNING_PARTS = 0.997, 512, 4
# Numbers of principal components to try, and the most candidates for each neighbour wanted.
WIDTHS, MAX_CANDIDATES = (32, 64, 128, 256), 8
# A candidate's gathered distance costs as much as this many points' products, given that cells
# spare most of those.
GATHER_COST = 200


class Plan(NamedTuple):
    """An index, and how to search it."""

    cells: Cells
    reach: float
    components: np.ndarray | None  # the points as the cells hold them, if not in all features


@one_blas_thread()
def tuned_plan(right: np.ndarray, k: int, spare: int, project: bool) -> Plan:
    """The cheapest plan that finds `k` neighbours among centred float32 points, `with_norms`."""
    points = right[:, :-1]
    sample = np.linspace(0, len(points) - 1, TUNING_POINTS).astype(int)
    # The first is the point itself, which new queries do not have.
    find = functools.partial(scan, right=right, count=min(k + 1, len(points)))
    true = np.concatenate(in_threads(find, np.split(points[sample], TUNING_PARTS)))[:, 1:]
    components, count = None, k + spare
    if project and points.shape[1] >= 2 * WIDTHS[0]:
        components, count = _fewest_components(points, sample, true[:, : k - 1], count)
    searched = points if components is None else components
    cells = Cells(searched, min(count, len(points)))
    needed = cells.needed_reach(searched[sample], true)
    return Plan(cells, float(np.quantile(needed, TARGET_RECALL, method="higher")), components)


def _fewest_components(
    points: np.ndarray, sample: np.ndarray, true: np.ndarray, least: int
) -> tuple[np.ndarray | None, int]:
    """The principal components and the count of candidates that cost least, if any save time."""
    n_points, n_features = points.shape
    widths = [width for width in WIDTHS if 2 * width <= n_features]
    axes, most = _principal_axes(points, widths[-1]), min(MAX_CANDIDATES * least, n_points)

    def cost(width: int, count: int) -> int:
        return width * n_points + GATHER_COST * count * n_features

    best: tuple[np.ndarray | None, int] = None, least
    lowest = cost(n_features, least)
    for width in widths:
        if cost(width, least) >= lowest:
            break
        components = points @ axes[:, :width]
        hits = scan(components[sample], with_norms(components), most)[:, None] == true[:, :, None]
        needed = np.where(hits.any(axis=2), hits.argmax(axis=2), most) + 1
        count = max(int(np.quantile(needed, TARGET_RECALL, method="higher")), least)
        if count <= most and cost(width, count) < lowest:
            best, lowest = (components, count), cost(width, count)
    return best


def _principal_axes(points: np.ndarray, count: int) -> np.ndarray:
    """Orthonormal leading axes of a sample, by subspace iteration from random ones."""
    sample = np.ascontiguousarray(sample_rows(points))
    # Far outliers would take all of float32's range.
    sample = sample / np.maximum(np.abs(sample).max(axis=1, keepdims=True), 1)
    axes = np.random.default_rng(0).standard_normal((points.shape[1], count), np.float32)
    for _ in range(2):
        axes = np.linalg.qr(sample.T @ (sample @ axes))[0]
    within = sample @ axes
    return axes @ np.linalg.eigh(within.T @ within)[1][:, ::-1]
