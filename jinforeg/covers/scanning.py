"""Propose neighbours on the host from matrix products: of all pairs, or of nearby cells.

`-2 q.x + |x|^2` ranks the points `x` for a query `q`, and is one product. A cheap bound on each
query's last neighbour discards nearly all of it, and one sort of integers ranks the rest.
"""

import functools
from collections.abc import Iterator

import numpy as np
import scipy.sparse

from jinforeg.features.rows import Features, sample_rows, squared_norms
from jinforeg.threads import stop_if_interrupted

# A pair is one integer: its query, the leading bits of its distance, and its point.
QUERY_BITS, DISTANCE_BITS, POINT_BITS = 14, 24, 26
MAX_QUERIES = 1 << QUERY_BITS
# What those bits resolve of a squared distance.
KEY_ROUNDING = 2.0**-15
# Scores held at once: few enough for the cache, unless that leaves too few queries for a product.
CACHED_SCORES, MAX_SCORES, FEW_QUERIES = 1 << 19, 1 << 24, 128
# Sparse columns that more than this share of the points use are faster in a dense product.
COMMON_SHARE, COMMON_COLUMNS = 0.05, 128
# Pairs held before all but each query's best are dropped.
MAX_PAIRS = 1 << 22
# Cells need only be roughly round: Lloyd's steps, and the sampled points for each cell.
LLOYD_STEPS, SAMPLES_PER_CELL = 4, 32


def with_norms(points: Features) -> Features:
    """The right side of the product."""
    norms = squared_norms(points)[:, None]
    if scipy.sparse.issparse(points):
        return scipy.sparse.hstack([points, scipy.sparse.csr_array(norms)], format="csc")
    return np.hstack([points, norms])


def scan(queries: Features, right: Features, count: int) -> np.ndarray:
    """The `count` nearest to each query, in order, among the points of `right = with_norms(X)`."""
    n_queries, n_points = queries.shape[0], right.shape[0]
    step = max(CACHED_SCORES // n_points, min(FEW_QUERIES, MAX_SCORES // n_points), 1)
    left, lengths, everyone = _with_ones(queries), squared_norms(queries), np.arange(n_points)
    found, room = [], np.empty((min(step, n_queries), n_points), right.dtype)
    rare = None
    if scipy.sparse.issparse(right):
        counts = np.diff(right.indptr)
        most = np.argsort(-counts, kind="stable")[: min(COMMON_COLUMNS, n_queries)]
        common = most[counts[most] > COMMON_SHARE * n_points]
        rare = left.copy(), right.T
        rare[0].data[np.isin(left.indices, common)] = 0
        rare[0].eliminate_zeros()
        left, right = left[:, common].toarray(), right[:, common].toarray()
    for start in range(0, n_queries, step):
        stop_if_interrupted()
        block = left[start : start + step]
        # Fresh memory would cost as much as the product.
        scores = np.matmul(block, right.T, out=room[: len(block)])
        if rare is not None:
            scores += (rare[0][start : start + step] @ rare[1]).toarray()
        rows = np.arange(start, start + len(scores))
        pairs = _pairs(scores, _bound(scores, count), lengths, rows, everyone)
        found.append(_points(_best([pairs], rows, count)))
    return np.concatenate(found)


class Cells:
    """An inverted index: k-means cells, of which each query scans those that its ball reaches.

    The ball is that of the query's neighbours in its own cell, times `reach`. A reach of one is
    exact, and far less finds nearly all. So far or noisy queries scan more cells by themselves.
    """

    def __init__(self, points: np.ndarray, count: int) -> None:
        self.count = count
        n_cells = int(min(len(points) ** 0.5, len(points) / (8 * count))) + 1
        self.centres = _k_means(points, n_cells)
        self.cell = self.homes(points)
        # A cell must hold a query's candidates, and points go from small cells to the others.
        kept = np.bincount(self.cell, minlength=len(self.centres)) >= count
        moved = ~kept[self.cell]
        self.centres, self.cell = self.centres[kept], (np.cumsum(kept) - 1)[self.cell]
        self.cell[moved] = self.homes(points[moved])
        self.order = np.argsort(self.cell, kind="stable")
        self.start = np.searchsorted(self.cell[self.order], np.arange(len(self.centres) + 1))
        self.right = with_norms(points[self.order])
        wide = self.centres.astype(float)
        between = squared_norms(wide)[:, None] + _with_ones(wide) @ with_norms(wide).T
        self.spans = 2 * np.sqrt(np.maximum(between, np.finfo(np.float32).tiny), dtype=np.float32)

    def homes(self, queries: np.ndarray) -> np.ndarray:
        """The nearest cell to each query."""
        return _nearest_centre(queries, self.centres)

    def needed_reach(self, queries: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
        """The least reach at which each query finds each of its true `neighbours`."""
        home = self.homes(queries)
        left, lengths = _with_ones(queries), squared_norms(queries)
        bound = self._at_home(left, lengths, home)[0]
        walls = np.take_along_axis(self._walls(left, home), self.cell[neighbours], axis=1)
        return walls / np.sqrt(np.maximum(bound + lengths, np.finfo(np.float32).tiny))[:, None]

    def search(self, queries: np.ndarray, home: np.ndarray, reach: float) -> np.ndarray:
        """The nearest points to each query in the cells that it reaches."""
        left, lengths, rows = _with_ones(queries), squared_norms(queries), np.arange(len(queries))
        bound, pairs = self._at_home(left, lengths, home)
        radius = np.float32(reach) * np.sqrt(np.maximum(bound + lengths, 0))
        reached = np.empty((len(self.centres), len(queries)), bool)
        step = max(CACHED_SCORES // 4 // len(self.centres), 1)
        for start in range(0, len(queries), step):
            some = slice(start, start + step)
            reached[:, some] = (self._walls(left[some], home[some]) <= radius[some, None]).T
        reached[home, rows] = False
        held = 0
        for cell in np.flatnonzero(reached.any(axis=1)).tolist():
            for visitors, scores, points in self._scores(left, np.flatnonzero(reached[cell]), cell):
                pairs.append(_pairs(scores, bound[visitors], lengths, visitors, points))
                held += len(pairs[-1])
                if held > MAX_PAIRS:
                    best = _best(pairs, rows, self.count)
                    last = _distances(best[:, -1]) * np.float32(1 + KEY_ROUNDING)
                    bound, pairs, held = np.minimum(bound, last - lengths), [best.ravel()], 0
        return _points(_best(pairs, rows, self.count))

    def _at_home(
        self, left: np.ndarray, lengths: np.ndarray, home: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each query's bound from its own cell, and the pairs within it."""
        bound, pairs = np.empty(len(left), left.dtype), []
        for cell in np.unique(home):
            for rows, scores, points in self._scores(left, np.flatnonzero(home == cell), cell):
                bound[rows] = _bound(scores, self.count)
                pairs.append(_pairs(scores, bound[rows], lengths, rows, points))
        return bound, pairs

    def _scores(
        self, left: np.ndarray, rows: np.ndarray, cell: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        members = slice(*self.start[cell : cell + 2])
        right = self.right[members]
        step = max(CACHED_SCORES // len(right), 1)
        for start in range(0, len(rows), step):
            stop_if_interrupted()
            some = rows[start : start + step]
            yield some, left.take(some, axis=0) @ right.T, self.order[members]

    def _walls(self, left: np.ndarray, home: np.ndarray) -> np.ndarray:
        """The distance from each query to the plane between its own cell and each other."""
        scores = left @ self._centre_side.T
        scores -= scores[np.arange(len(left)), home][:, None]
        with np.errstate(over="ignore"):
            return np.divide(scores, self.spans[home], out=scores)

    @functools.cached_property
    def _centre_side(self) -> np.ndarray:
        return with_norms(self.centres)


def _k_means(points: np.ndarray, n_cells: int) -> np.ndarray:
    sample = np.ascontiguousarray(sample_rows(points, SAMPLES_PER_CELL * n_cells))
    centres = sample[np.random.default_rng(0).choice(len(sample), n_cells, replace=False)]
    for _ in range(LLOYD_STEPS):
        cell = np.unique(_nearest_centre(sample, centres), return_inverse=True)[1]
        shares = np.float32(1 / np.bincount(cell)[cell])
        centres = scipy.sparse.csr_array((shares, (cell, np.arange(len(cell))))) @ sample
    return centres


def _nearest_centre(queries: np.ndarray, centres: np.ndarray) -> np.ndarray:
    right, nearest = with_norms(centres), np.empty(len(queries), np.intp)
    step = max(CACHED_SCORES // len(centres), 1)
    for start in range(0, len(queries), step):
        some = slice(start, start + step)
        nearest[some] = (_with_ones(queries[some]) @ right.T).argmin(axis=1)
    return nearest


def _with_ones(queries: Features) -> Features:
    ones = np.ones((queries.shape[0], 1), queries.dtype)
    if scipy.sparse.issparse(queries):
        return scipy.sparse.hstack([-2 * queries, scipy.sparse.csr_array(ones)], format="csr")
    return np.hstack([-2 * queries, ones])


def _bound(scores: np.ndarray, count: int) -> np.ndarray:
    """A score that at least `count` of each row reach: that of the minima of groups of columns."""
    size = min(scores.shape[1] // (16 * count), 32)
    if size > 1:
        scores = scores[:, : scores.shape[1] // size * size]
        scores = scores.reshape(len(scores), size, -1).min(axis=1)
    return np.partition(scores, count - 1, axis=1)[:, count - 1]


def _pairs(
    scores: np.ndarray, bound: np.ndarray, lengths: np.ndarray, rows: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """The pairs whose scores are within their row's bound."""
    flat = np.flatnonzero(scores <= bound[:, None])
    row = flat // scores.shape[1]
    query = rows[row]
    distance = np.float32(np.abs(scores.ravel()[flat] + lengths[query]).clip(max=1e38))
    bits = distance.view(np.int32) >> (31 - DISTANCE_BITS)
    point = points[flat - row * scores.shape[1]]
    return (((query << DISTANCE_BITS) | bits) << POINT_BITS | point).view(np.uint64)


def _best(pairs: list[np.ndarray], rows: np.ndarray, count: int) -> np.ndarray:
    """The first `count` pairs of each of the queries `rows`."""
    ranked = np.concatenate(pairs)
    ranked.sort()
    first = np.searchsorted(ranked, (rows << (DISTANCE_BITS + POINT_BITS)).view(np.uint64))
    return ranked[first[:, None] + np.arange(count)]


def _points(pairs: np.ndarray) -> np.ndarray:
    return (pairs & ((1 << POINT_BITS) - 1)).astype(np.int32)


def _distances(pairs: np.ndarray) -> np.ndarray:
    bits = (pairs >> POINT_BITS) & ((1 << DISTANCE_BITS) - 1)
    return (bits << (31 - DISTANCE_BITS)).astype(np.int32).view(np.float32)
