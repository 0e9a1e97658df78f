"""How long links must be to connect the points, with or without their outliers."""

import bisect

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from jinforeg.covers.neighbours import NeighbourSearch
from jinforeg.features.rows import Features

# The share of the points that may be outliers. Balls that reached them would blur all classes.
OUTLIER_SHARE = 0.02


def bulk_radius(X: Features, centres: np.ndarray) -> tuple[float, np.ndarray]:
    """The radius that connects all points but the outliers, and the links that join those."""
    n_points = X.shape[0]
    radius, links = connecting_links(X, centres)
    links = links[:, np.unique(links[0] * n_points + links[1], return_index=True)[1]]
    links = links[:, np.argsort(links[2], kind="stable")]
    place = np.arange(1.0, links.shape[1] + 1), links[:2].astype(np.int32)
    tree = minimum_spanning_tree(scipy.sparse.coo_array(place, (n_points, n_points)))
    links = links[:, np.sort(tree.data).astype(int) - 1]

    def bulk(n_links: int) -> np.ndarray:
        group = _groups(links[:, :n_links], n_points)[1]
        return group == np.bincount(group).argmax()

    enough = n_points - int(OUTLIER_SHARE * n_points)
    inside = bulk(bisect.bisect_left(range(n_points), enough, key=lambda n: bulk(n).sum()))
    if not inside.all():
        inner_centres = (np.cumsum(inside) - 1)[centres[inside[centres]]]
        radius = connecting_links(X[np.flatnonzero(inside)], inner_centres)[0]
    return radius, links[:, ~inside[links[:2].astype(int)].all(axis=0)]


def connecting_links(
    X: Features, centres: np.ndarray, joined: np.ndarray | None = None
) -> tuple[float, np.ndarray]:
    """The longest link of a minimum spanning tree whose links all touch a centre, and links no
    longer than that which connect all points: rows of two ends and the squared length.

    The shortest link out of any group is a lower bound, so groups are joined by those links,
    and by all known links below the bound, until one group is left. Points with equal labels in
    `joined` count as linked at no length.
    """
    everyone, centres = np.arange(X.shape[0]), np.unique(centres)

    def links(sources: np.ndarray, targets: np.ndarray, k: int) -> np.ndarray:
        k = min(k, len(targets))
        if not len(sources) * k:
            return np.empty((3, 0))
        found = NeighbourSearch(X[targets], exact=True).query(X[sources], k)
        ends = np.repeat(sources, k), targets[found.indices.ravel()]
        return np.stack([*ends, found.squared_distances.ravel()])

    directions = [(everyone, centres)]
    if len(centres) < len(everyone):
        directions.append((centres, everyone))
    _, first, label, size = np.unique(everyone if joined is None else joined, True, True, True)
    # A large group that is already joined needs no neighbours: others will find it.
    loose = np.flatnonzero(size[label] <= max(len(everyone) // 2, 1))
    near = links(loose, centres, 12)
    # Every point needs its nearest centre, and every point of a full cover its nearest other.
    needed = near[2].reshape(len(loose), -1)[:, 1 if 1 < len(centres) == len(everyone) else 0]
    known, bound = np.hstack([near, [everyone, first[label], 0 * everyone]]), needed.max()
    while True:
        short = known[:, known[2] <= bound]
        n_groups, group = _groups(short, len(everyone))
        if n_groups == 1:
            return float(np.sqrt(bound)), short
        # The largest group's exits are the others' too. Any two of those differ in some bit of
        # their labels, so these splits find every exit.
        largest = group == np.bincount(group).argmax()
        splits = [(~largest, largest)] + [
            (~largest & side, ~largest & ~side)
            for bit in range(int(n_groups - 1).bit_length())
            for side in ((group >> bit) & 1 == 0, (group >> bit) & 1 == 1)
        ]
        exits = np.hstack(
            [
                links(sources[here[sources]], targets[there[targets]], 1)
                for sources, targets in directions
                for here, there in splits
            ]
        )
        shortest = np.full(n_groups, np.inf)
        shortest[group[largest.argmax()]] = 0
        np.minimum.at(shortest, group[exits[0].astype(int)], exits[2])
        bound = max(bound, shortest.max())
        known = np.hstack([known, exits[:, exits[2] <= bound]])


def _groups(links: np.ndarray, n_points: int) -> tuple[int, np.ndarray]:
    entries = np.ones(links.shape[1]), links[:2].astype(np.int32)
    return connected_components(scipy.sparse.coo_array(entries, (n_points,) * 2), directed=False)
