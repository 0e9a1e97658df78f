"""Which points to label next."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinforeg.devices import pad_rows
from jinforeg.few_labels.links import Links
from jinforeg.programs import compiled
from jinforeg.progress import progress_bar
from jinforeg.types import Array

# A label speaks for the points within a walk this long.
INFLUENCE_STEPS = 30
# Doubt is averaged over a short walk, so that a typical point beats a lone odd one.
SMOOTHING_STEPS = 4
# Even a confident area is worth a label if it is far from all of them.
BASE_DOUBT = 0.05
AUDIT_EVERY = 3
# Labels in the order of the audit are taken for one once chance would do that this rarely.
AUDIT_BY_CHANCE = 1e-4


def choose_points(
    links: Links, probs: np.ndarray, reached: Array, labelled: np.ndarray, count: int
) -> np.ndarray:
    """Up to `count` unlabelled points: one on each island, largest first, then doubtful ones.

    Every third label is drawn at random, so that `audited` labels can judge the fit.
    A point's worth is the doubt around it, discounted by how much of a random walk from the
    labels already ends there. Each choice counts as a label for the next, which keeps them apart.
    """
    links = jax.device_put(links)
    mass, component, degree = jax.device_get((links.mass, links.component, links.degree))
    probs, reached = pad_rows(probs, len(mass)), pad_rows(reached, len(mass))
    available = mass > 0
    available[labelled] = False
    count = min(count, available.sum())
    island_mass = np.bincount(component, mass * ~reached)
    islands = np.argsort(-island_mass, kind="stable")[: np.count_nonzero(island_mass)]
    doubt = (BASE_DOUBT + 1 - probs.max(axis=1)) * mass / mass.max()
    # The walk's height if all labels, old and new, were spread evenly.
    even = (len(labelled) + count) / degree[mass > 0].sum()

    def influence(points: np.ndarray | int) -> np.ndarray:
        start = np.zeros(len(mass))
        start[points] = 1 / even
        return smoothed(links, start / degree, INFLUENCE_STEPS)

    covered, chosen = influence(labelled), np.empty(count, int)
    at_random = (point for point in audit_order(mass) if available[point])
    with progress_bar(count, "rows to label") as bar:
        for turn in range(count):
            on_island = turn < len(islands)
            if not on_island and (len(labelled) + turn + 1) % AUDIT_EVERY == 0:
                chosen[turn] = point = next(at_random)
            else:
                worth = degree * smoothed(links, doubt / (1 + covered) ** 2, SMOOTHING_STEPS)
                wanted = available & (component == islands[turn]) if on_island else available
                chosen[turn] = point = int(np.where(wanted, worth, -1).argmax())
            available[point] = False
            covered = covered + influence(point)
            bar.update()
    return chosen


def audit_order(mass: np.ndarray) -> np.ndarray:
    """The points in a random order, by mass. It is always the same, so any later fit knows it."""
    points = np.flatnonzero(mass > 0)
    return points[
        np.argsort(np.random.default_rng(2002).exponential(size=len(points)) / mass[points])
    ]


def audited(mass: np.ndarray, labelled: np.ndarray) -> np.ndarray | None:
    """The labelled points that `choose_points` drew at random, or `None` if it did not."""
    order = audit_order(mass)
    count = int(np.append(np.isin(order, labelled), False).argmin())
    by_chance = min(mass[labelled].sum(), 1) ** count
    return order[:count] if by_chance < AUDIT_BY_CHANCE else None


def smoothed(links: Links, values: np.ndarray, steps: int) -> np.ndarray:
    """Means over a lazy random walk, which does not swing on a tree or a chain."""
    arguments = links, pad_rows(values.astype(links.mass.dtype), len(links.mass)), steps
    return np.asarray(compiled(_smoothed, *arguments)(*arguments))[: len(values)]


def _smoothed(links: Links, values: jax.Array, steps: int) -> jax.Array:

    def step(_: jax.Array, u: jax.Array) -> jax.Array:
        return 0.2 * u + 0.8 * links.sums(u) / links.degree[:, None]

    return jnp.squeeze(lax.fori_loop(0, steps, step, values[:, None]), axis=1)
