"""Find noisy copies of rows, which would fill each other's regions and be cut off.

Seen from a copy, the sorted distances to all points jump where its clump ends. A few probe points
give the size of that noise, and points that are closer than it become one.
"""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from jinforeg.features.rows import (
    Features,
    each_block,
    listed_matrix,
    middle,
    row_entries,
    squared_distances,
    squared_norms,
)
from jinforeg.numerics import dense, namespace
from jinforeg.threads import one_blas_thread

# Enough probes to see clumps that hold a twentieth of the rows.
N_PROBES = 64
# The distances that the host sorts at once.
PROFILE_ENTRIES = 1 << 24
# A jump is at least this ratio of distances. The shells of a lattice are up to 1.42 apart.
LEAST_JUMP = 1.5
# It is also one that evenly scattered points make with a chance of exp(-7), one in a thousand.
SURPRISE = 7.0
# The nearest points that give the data's dimension. Larger clumps must also leave this many points.
NEAREST = 12
# Clumps are copies if there are this many, and they take this share of all regions' members.
# Fewer are clusters, and rarer ones do no harm.
MANY_CLUMPS, HARMFUL_SHARE = 50, 0.05
# Even a lone clump is copies if it fills a region and is this much smaller than the usual spacing.
LONE_JUMP = 100.0
# Points that chain on beyond this many times the noise are a dense area, not a clump.
WIDEST_CLUMP = 4.0


def clump_leaders(X: Features, indices: np.ndarray, squared: np.ndarray) -> np.ndarray:
    """The first point of each point's clump, from the neighbours of distinct points on the host."""
    n_points, own = len(indices), np.arange(len(indices))
    if n_points <= NEAREST:
        return own
    profile = _profile(X, probe_points(squared[:, -1], n_points))
    noise = squared_noise(profile, profile_ranks(n_points), n_points, indices.shape[1] - 1)
    if not noise:
        return own
    links = listed_matrix(indices.copy(), squared < noise, n_points)
    links.eliminate_zeros()
    group = connected_components(links, directed=False)[1]
    leader = np.unique(group, return_index=True)[1][group]
    wide = squared_distances(X, own, X, leader) > WIDEST_CLUMP**2 * noise
    return np.where(np.isin(group, group[wide]), own, leader)


def probe_points(reach: Any, n_points: Any) -> Any:
    """Points at even ranks of `reach`, their regions' size, from the tightest on."""
    xp = namespace(reach)
    step = xp.arange(N_PROBES)
    rank = step * (n_points // N_PROBES) + step * (n_points % N_PROBES) // N_PROBES
    return xp.argsort(reach, stable=True)[rank]


def profile_ranks(n_points: int) -> np.ndarray:
    """The ranks among sorted distances at which jumps are sought: at first all, then 2% apart."""
    ranks = np.unique(np.round(1.02 ** np.arange(1100)))
    return ranks[ranks < n_points].astype(np.int32)


def profile_floor(squared_lengths: Any) -> Any:
    """The least squared distance that float64 products resolve, for probes this far out."""
    xp = namespace(squared_lengths)
    typical = xp.sort(squared_lengths, axis=0)[len(squared_lengths) // 2][None, :]
    return 1e-13 * (squared_lengths + typical) + np.finfo(squared_lengths.dtype).tiny


@one_blas_thread()
def _profile(X: Features, probes: np.ndarray) -> np.ndarray:
    """The `profile` of `squared_noise` on the host."""
    centre = None if scipy.sparse.issparse(X) else middle(X).astype(float)
    queries = X[probes] if centre is None else X[probes] - centre
    lengths = squared_norms(queries)[:, None]
    ranks, step = profile_ranks(X.shape[0]), max(PROFILE_ENTRIES // X.shape[0], 1)
    profile = np.empty((len(probes), len(ranks)))
    room = np.empty((min(step, len(probes)), X.shape[0]))
    for start in range(0, len(probes), step):
        left = -2 * queries[start : start + step]
        scores = room[: left.shape[0]]

        def score(rows: slice, left: Features = left, scores: np.ndarray = scores) -> None:
            block = X[rows] if centre is None else X[rows] - centre
            np.add(dense(left @ block.T), squared_norms(block), out=scores[:, rows])

        each_block(score, X.shape[0], max(row_entries(X), len(scores)) / 2)
        scores.sort(axis=1)
        profile[start : start + step] = scores[:, ranks]
    return np.maximum(profile + lengths, profile_floor(lengths))


def squared_noise(profile: Any, ranks: np.ndarray, n_points: Any, k: int) -> Any:
    """The squared distance within which points are copies; zero if the data has none.

    `profile` has each probe's squared distances to the points at these `ranks`. They are positive,
    and past the last point they repeat.
    """
    xp = namespace(profile)
    inner, outer = profile[:, :-1], profile[:, 1:]
    rank = xp.asarray(ranks[None, :-1].astype(profile.dtype))
    # In D dimensions, rank * log(outer / inner) is exponential with mean 2 / D (Levina and Bickel).
    steps = rank[:, :NEAREST] * (xp.log(outer[:, :NEAREST]) - xp.log(inner[:, :NEAREST]))
    usual_step = (steps.sum(axis=1) - steps.max(axis=1)).mean() / max(steps.shape[1] - 1, 1)
    jumps = inner < outer * xp.minimum(xp.exp(-SURPRISE * usual_step / rank), LEAST_JUMP**-2)
    first, jumped = jumps.argmax(axis=1), jumps.any(axis=1)
    probe, copies = xp.arange(len(profile)), rank[0, first]
    extent, gap = inner[probe, first], outer[probe, first]

    small = jumped & (copies * NEAREST < n_points)
    spacing = xp.where(small, gap, profile[:, np.searchsorted(ranks[:-1], k)])
    usual_spacing = xp.sort(spacing)[3 * len(spacing) // 4]
    clumped = small & (LEAST_JUMP**2 * extent < usual_spacing)
    n_clumps = n_points * (clumped / (copies + 1)).mean()
    share = (clumped * xp.minimum(copies / k, 1)).mean()
    common = clumped & (n_clumps >= MANY_CLUMPS) & (share >= HARMFUL_SHARE)
    # Among all points of a line, a few do fall that close by chance.
    closeness = xp.minimum(xp.exp(-2 * SURPRISE / copies), 1 / LONE_JUMP)
    lone = jumped & (copies >= k) & (extent < closeness**2 * usual_spacing)
    # The widest tenth may be real clusters.
    usual_extent = xp.sort(xp.where(common, extent, 0))[-1 - common.sum() // 10]
    # The farthest copy is inside, whatever the rounding.
    return 1.001 * xp.maximum(usual_extent, xp.where(lone, extent, 0).max())
