"""What `InfoRegClassifier` knows of the rows before it sees a label: links, and models' views."""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jinforeg.covers.assemble import membership_matrix
from jinforeg.covers.cover import Cover
from jinforeg.features.maps import (
    Directions,
    Projection,
    Ranks,
    Scaled,
    Squares,
    Standardised,
    nystrom,
    principal_axes,
)
from jinforeg.features.rows import gathered
from jinforeg.few_labels.links import Links, link_points
from jinforeg.loops import over_blocks, repeat, updated
from jinforeg.mixture.cover_member import compiling_meanwhile, shared_size
from jinforeg.mixture.members import Member, Sources, View
from jinforeg.numerics import namespace, ratio
from jinforeg.settings import TUNED
from jinforeg.threads import in_threads

# Points that stand for all, in fitting views and as the Gaussians' unlabelled rows.
SAMPLE_POINTS, SAMPLE_PER_CLASS = 2048, 20
# Few labels cannot use more.
LANDMARKS = 256

# The cover is one more member, with a prior of 1. Views of unit variance make one L2 weight do.
MEMBERS = (
    Member("maxent", "smoothed", 0.05, prior=2, sharpness=2),
    Member("gaussian", "smoothed_leading", 0.5, prior=2),
    Member("maxent", "linear", 0.05, sharpness=2),
    Member("gaussian", "leading", 0.5),
    Member("diagonal", "squares", 0.1, prior=0.5),
    Member("maxent", "rbf", 0.05),
    Member("maxent", "laplace", 0.03, sharpness=3),
    Member("gaussian", "other_scale", 0.05, prior=0.5),
    Member("maxent", "other_scale", 0.05, prior=0.5, sharpness=2),
)


class Scene(NamedTuple):
    """Each of the `sources` has a row for each point of the cover. The links may have more."""

    links: Links
    point: Any  # each row's point
    row: Any  # a row of each point
    sample: Any  # points, evenly spaced by mass
    sources: Sources
    views: dict[str, View]

    @property
    def mass(self) -> Any:
        return self.links.mass[: len(self.row)]

    @property
    def members(self) -> list[Member]:
        """Those whose view the features allow. Gaussians need few columns."""
        narrow = "laplace" in self.views
        usable = (m for m in MEMBERS if narrow or m.name != "gaussian_other_scale")
        return [member for member in usable if member.view in self.views]


def make_scene(cover: Cover, scaled: Any, raw: Any, n_classes: int, has_prior: bool) -> Scene:
    """The scene of a cover, and of its rows' `scaled` features, if there are any.

    `raw` holds the features before scaling, or is `None` if they were not scaled.
    """
    xp, point = namespace(cover.mass), cover.rows.point
    rows = xp.arange(len(point), dtype=point.dtype)
    row = updated(xp.zeros(len(cover.mass), point.dtype), point[::-1], rows[::-1])
    size = min(max(SAMPLE_POINTS, SAMPLE_PER_CLASS * n_classes), len(point))
    below = xp.cumsum(cover.mass, dtype=float if xp is np else None)
    sample = xp.searchsorted(below, (xp.arange(size) + 0.5) / size * below[-1]).astype(point.dtype)
    links = shared_size(link_points(cover)) if xp is np else link_points(cover)
    if scaled is None:
        return Scene(links, point, row, sample, {}, {})
    sources = {"scaled": gathered(scaled, row)}
    sources["raw"] = sources["scaled"] if raw is None else gathered(raw, row)
    with compiling_meanwhile(links, n_classes, has_prior):
        views = _views(cover, sources, sample, n_classes)
    return Scene(links, point, row, sample, sources, views)


def _views(cover: Cover, sources: Sources, sample: Any, n_classes: int) -> dict[str, View]:
    """The members' views. The tables that they share are added to `sources`."""
    xp, scaled, rank = namespace(sample), sources["scaled"], max(TUNED.components, 2 * n_classes)
    views = _plain_views(sources, sample, rank)
    sources["base"] = over_blocks(
        lambda rows: views["base"](sources, rows), xp.arange(scaled.shape[0])
    )
    sources["smoothed"] = _smoothed(cover, sources["base"])
    base, smoothed = View("base"), View("smoothed", (Directions(),))
    smoothed = smoothed.then(Standardised.fit(smoothed(sources, sample), each=False))

    def leading(view: View) -> View:
        features, count = view(sources, sample), max(TUNED.components // 2, 2 * n_classes)
        if features.shape[1] <= count:
            return view
        return view.then(
            Projection(principal_axes(features - features.mean(axis=0)[None])[:, -count:])
        )

    views |= {"smoothed": smoothed, "smoothed_leading": leading(smoothed), "leading": leading(base)}
    views["squares"] = views["leading"].then(Squares())
    views["rbf"] = base.then(*nystrom(base(sources, sample), LANDMARKS, "sqeuclidean"))
    if scaled.shape[1] <= TUNED.components and not scipy.sparse.issparse(scaled):
        ranks = base.then(Ranks.fit(base(sources, sample)))
        views["laplace"] = ranks.then(*nystrom(ranks(sources, sample), LANDMARKS, "cityblock"))
    if not scipy.sparse.issparse(scaled):
        # Whether the columns share a unit was a guess, so some members take the other side.
        other = View("raw", (Standardised.fit(sources["raw"][sample], sources["raw"] is scaled),))
        views["other_scale"] = other.then(Standardised.fit(other(sources, sample), each=False))
    return views


def _plain_views(sources: Sources, sample: Any, rank: int) -> dict[str, View]:
    """All the features, and at most `rank` that stand for them, each with unit variance in all."""
    features = sources["scaled"][sample]
    if scipy.sparse.issparse(features):
        linear = View("scaled", (Scaled.unit(features),))
    else:
        linear = View("scaled", (Standardised.fit(features, each=False),))
        if features.shape[1] <= rank:
            return {"linear": linear, "base": linear}
    base = linear.then(Projection.principal(linear(sources, sample), rank))
    return {
        "linear": linear,
        "base": base.then(Standardised.fit(base(sources, sample), each=False)),
    }


def _smoothed(cover: Cover, features: Any) -> Any:
    """Personalised PageRank of the features: each point is drawn to the mean of its regions."""
    xp = namespace(features)
    if xp is np:
        means = membership_matrix(cover, weighted=True).astype(features.dtype)
        factors = [means + means.T] if cover.centred else [means, means.T]

    def spread(u: Any) -> Any:
        if xp is np:
            return functools.reduce(lambda u, matrix: matrix @ u, factors, u)
        means = cover.region_means(u)
        return means + cover.point_sums(u) if cover.centred else cover.point_sums(means)

    def walk(columns: Any) -> Any:
        own = (1 - TUNED.smoothing) * columns
        return repeat(TUNED.smoothing_steps, lambda _, u: scale * spread(u) + own, columns)

    scale = ratio(TUNED.smoothing, spread(xp.ones_like(features[:, :1])))
    if xp is not np:
        return walk(features)
    return np.hstack(
        in_threads(walk, np.array_split(features, -(-features.shape[1] // 32), axis=1))
    )
