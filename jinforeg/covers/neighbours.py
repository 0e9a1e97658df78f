"""Nearest neighbours on the host: a fast search proposes them, and exact distances rank them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jinforeg.covers.scanning import KEY_ROUNDING, MAX_QUERIES, scan, with_norms
from jinforeg.covers.tuning import Plan, tuned_plan
from jinforeg.features.rows import (
    Features,
    blocks,
    each_block,
    listed_distances,
    middle,
    squared_norms,
    squared_scale,
)
from jinforeg.numerics import dense
from jinforeg.progress import progress_bar
from jinforeg.threads import in_threads, one_blas_thread, stop_if_interrupted

# Up to this many features a k-d tree is exact and faster than any approximation.
TREE_MAX_FEATURES = 6
# Up to this many points, comparing all pairs takes little longer than an index would.
EXACT_MAX_POINTS = 15_000
# Candidates beyond k, among which exact distances settle ties and float32 errors.
SPARE_CANDIDATES = 3
# A float32 search is redone in a tree where its rounding is this large beside the k-th distance.
MAX_RELATIVE_ROUNDING = 1e-3
# New queries need not lie as the points do, on which the index was tuned, so they look further.
QUERY_REACH = 1.25
# Searches see coordinates clipped at this many times the data's scale, so that squares are finite.
FARTHEST = 1e15
# A search is cut into this many blocks for its threads, unless they would be smaller than this.
BLOCKS, LEAST_BLOCK = 8, 1024
# A tree can take as long as all pairs, and Ctrl-C is seen only between its calls.
TREE_CALL_ENTRIES = 1 << 30


class Neighbours(NamedTuple):
    """Each query's neighbours, nearest first."""

    indices: np.ndarray
    squared_distances: np.ndarray


class NeighbourSearch:
    """A search over fixed points. It is deterministic, and ties go to the lower index.

    With `exact=False`, searches among many dense points use an inverted index with at least 99%
    recall; all others are exact. No answer depends on the other queries of its batch.
    """

    def __init__(self, points: Features, *, exact: bool = False) -> None:
        self.points = points
        self._sparse = scipy.sparse.issparse(points)
        self._low = not self._sparse and points.shape[1] <= TREE_MAX_FEATURES
        self.exact = exact or self._sparse or self._low or points.shape[0] <= EXACT_MAX_POINTS
        self._plans: dict[int, Plan] = {}

    def among_points(self, k: int) -> Neighbours:
        """Each point itself, then its `k` nearest others."""
        if self.exact:
            return self._search(self.points, k + 1, own=True)
        plan = tuned_plan(self._with_norms(), k + 1, SPARE_CANDIDATES, project=True)
        cells, reach, components = plan

        def propose(rows: np.ndarray) -> np.ndarray:
            near = self._narrowed(self.points[rows]) if components is None else components[rows]
            return cells.search(near, cells.cell[rows], reach)

        return self._search(self.points, k + 1, True, propose, cells.order)

    @one_blas_thread()
    def query(self, queries: Features, k: int) -> Neighbours:
        """The `k` nearest points to each query. Distances too large for a float are infinite."""
        queries = scipy.sparse.csr_array(queries) if self._sparse else dense(queries)
        if self.exact:
            return self._search(queries, k, own=False)
        if k not in self._plans:
            self._plans[k] = tuned_plan(self._with_norms(), k, SPARE_CANDIDATES, project=False)
        cells, reach, _ = self._plans[k]
        narrow = self._narrowed(queries)
        home = cells.homes(narrow)

        def propose(rows: np.ndarray) -> np.ndarray:
            return cells.search(narrow[rows], home[rows], QUERY_REACH * reach)

        return self._search(queries, k, False, propose, np.argsort(home, kind="stable"))

    def _search(
        self,
        queries: Features,
        k: int,
        own: bool,
        propose: Callable[[np.ndarray], np.ndarray] | None = None,
        order: np.ndarray | None = None,
    ) -> Neighbours:
        """Rank the candidates of an index, taking queries in its `order`, or else of all pairs."""
        n_queries, n_points = queries.shape[0], self.points.shape[0]
        count = min(k + SPARE_CANDIDATES, n_points)
        more = min(4 * count, n_points)
        order = np.arange(n_queries) if order is None else order
        exhaustive = self._in_tree if self._low else self._scan
        found = Neighbours(np.empty((n_queries, k), np.int32), np.empty((n_queries, k)))

        def fill(rows: np.ndarray) -> None:
            block = queries[rows]
            candidates = exhaustive(block, count) if propose is None else propose(rows)
            last = self._rank(block, rows, candidates, own, found)
            reach, rounding = found.squared_distances[rows, -1], self._rounding(block)
            blurred = rounding > MAX_RELATIVE_ROUNDING * reach
            # A tie, or a near one, may run on past the candidates.
            tied = self.exact & (last - 4 * rounding <= reach * (1 + KEY_ROUNDING))
            for unsure, again in ((blurred, self._in_tree), (tied & ~blurred, exhaustive)):
                if count < n_points and (redo := np.flatnonzero(unsure)).size:
                    self._rank(block[redo], rows[redo], again(block[redo], more), own, found)
            bar.update(len(rows))

        step = int(np.clip(-(-n_queries // BLOCKS), LEAST_BLOCK, MAX_QUERIES))
        with progress_bar(n_queries, "neighbours") as bar:
            in_threads(fill, [order[start : start + step] for start in range(0, n_queries, step)])
        return found

    def _rank(
        self,
        queries: Features,
        rows: np.ndarray,
        candidates: np.ndarray,
        own: bool,
        found: Neighbours,
    ) -> np.ndarray:
        """Write these rows of `found`, and return the squared distance of each last candidate."""
        if own:
            absent = (candidates != rows[:, None]).all(axis=1)
            candidates[absent, -1] = rows[absent]
        candidates = np.sort(candidates, axis=1)
        squared = listed_distances(queries, self.points, candidates)
        # Dropping the low bits keeps a tie a tie when the features are shifted or rescaled.
        key = (squared.view(np.int64) + (1 << 25)) >> 26 << 26
        if own:
            key[candidates == rows[:, None]] = -1 << 26
        key |= np.arange(key.shape[1])
        key.sort(axis=1)
        order = key[:, : found.indices.shape[1]] & ((1 << 26) - 1)
        order += np.arange(0, key.size, key.shape[1])[:, None]
        found.indices[rows] = candidates.ravel()[order]
        found.squared_distances[rows] = squared.ravel()[order]
        return squared.ravel()[np.arange(0, key.size, key.shape[1]) + key[:, -1] % (1 << 26)]

    def _rounding(self, queries: Features) -> np.ndarray:
        """The error of the squared distances that chose each query's candidates."""
        if self._sparse or self._low:
            return np.zeros(queries.shape[0])
        lengths = squared_norms(self._narrowed(queries)).astype(float)
        return np.finfo(np.float32).eps * lengths * self._frame[1] ** 2

    def _scan(self, queries: Features, count: int) -> np.ndarray:
        return scan(self._narrowed(queries), self._right, count)

    def _in_tree(self, queries: np.ndarray, count: int) -> np.ndarray:
        """Exact candidates wherever the points lie, since a tree measures differences."""
        step = MAX_QUERIES if self._low else max(TREE_CALL_ENTRIES // self.points.size, 1)
        found = []
        for start in range(0, len(queries), step):
            stop_if_interrupted()
            indices = self._tree.query(self._clipped(queries[start : start + step]), count)[1]
            found.append(indices.reshape(-1, count))
        return np.concatenate(found)

    @functools.cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree  # Slow to import, and most searches do without.

        return KDTree(self._clipped(self.points), balanced_tree=False)

    @functools.cached_property
    def _frame(self) -> tuple[Any, float]:
        return 0.0 if self._sparse else middle(self.points), squared_scale(self.points) ** 0.5

    @functools.cached_property
    def _right(self) -> Features:
        return self._with_norms()

    def _with_norms(self) -> Features:
        """`with_norms` of the narrowed points, without a second copy of them."""
        if self._sparse:
            return with_norms(self._narrowed(self.points))
        right = np.empty((len(self.points), self.points.shape[1] + 1), np.float32)

        def fill(rows: slice) -> None:
            right[rows] = with_norms(self._narrowed(self.points[rows]))

        each_block(fill, *right.shape)
        return right

    def _clipped(self, X: np.ndarray) -> np.ndarray:
        centre, limit = self._frame[0].astype(float), self._frame[1] * FARTHEST**4
        return np.clip(X, centre - limit, centre + limit)

    def _narrowed(self, X: Features) -> Features:
        """Rows in units of the points' scale; if dense, centred and in float32."""
        centre, scale = self._frame
        with np.errstate(over="ignore"):
            if self._sparse:
                data = np.clip(X.data / np.float64(scale), -FARTHEST, FARTHEST)
                return scipy.sparse.csr_array((data, X.indices, X.indptr), X.shape)
            narrow = np.empty(X.shape, np.float32)
            for rows in blocks(*X.shape):
                block = X[rows] - centre
                block /= scale
                np.clip(block, -FARTHEST, FARTHEST, out=narrow[rows])
        return narrow
