"""Nearest neighbours: a fast search proposes candidates, and exact distances rank them."""

import functools
from typing import Any, NamedTuple

import faiss
import numpy as np
import scipy.sparse
from scipy.spatial import KDTree
from sklearn import config_context
from sklearn.neighbors import NearestNeighbors

from jinforeg.covers.device_search import DeviceSearch
from jinforeg.devices import on_cpu
from jinforeg.features.rows import (
    Features,
    middle,
    sample_rows,
    squared_distances,
    squared_norms,
    squared_scale,
)
from jinforeg.numerics import dense
from jinforeg.progress import progress_bar

# Up to this many features a k-d tree is exact and faster than any approximation.
TREE_MAX_FEATURES = 6
# Up to this many pairs, comparing them all takes less time than building an index.
EXACT_MAX_PAIRS = 15_000**2
# The index is tuned to this recall on a sample, so that the whole set stays above 99%.
TARGET_RECALL = 0.995
# Candidates beyond k, among which exact distances settle ties and float32 errors.
SPARE_CANDIDATES = 3
# A float32 search is redone in float64 where its rounding is this large beside the k-th distance.
MAX_RELATIVE_ROUNDING = 1e-3
QUERY_BLOCK = 1 << 14
# scikit-learn's default of 1024 takes gigabytes on sparse rows, and is slower.
WORKING_MEGABYTES = 16


class Neighbours(NamedTuple):
    """Each query's neighbours, nearest first."""

    indices: np.ndarray
    squared_distances: np.ndarray


class NeighbourSearch:
    """A search over fixed points. It is deterministic, and ties go to the lower index.

    With `exact=False`, large dense searches on the CPU use an inverted index with at least 99%
    recall; all others are exact.
    """

    def __init__(self, points: Features, *, exact: bool = False) -> None:
        self.points = points
        self.exact = exact
        self._probes: dict[int, int] = {}

    def among_points(self, k: int) -> Neighbours:
        """Each point itself, then its `k` nearest others."""
        return self._search(self.points, k + 1, own=True)

    def query(self, queries: Features, k: int) -> Neighbours:
        """The `k` nearest points to each query."""
        convert: Any = scipy.sparse.csr_array if scipy.sparse.issparse(self.points) else dense
        return self._search(convert(queries), k, own=False)

    def _search(self, queries: Features, k: int, own: bool) -> Neighbours:
        n_queries, n_points = queries.shape[0], self.points.shape[0]
        count = min(k + SPARE_CANDIDATES, n_points)
        large = n_queries * n_points > EXACT_MAX_PAIRS
        found = Neighbours(np.empty((n_queries, k), np.int32), np.empty((n_queries, k)))
        with progress_bar(n_queries, "neighbours") as bar:
            for start in range(0, n_queries, QUERY_BLOCK):
                rows = np.arange(start, min(start + QUERY_BLOCK, n_queries))
                block = queries[start : start + QUERY_BLOCK]
                candidates, rounding = self._candidates(block, count, large)
                tied = self._rank(queries, rows, candidates, own, found)
                reach = found.squared_distances[rows, -1]
                unsure = (rounding > MAX_RELATIVE_ROUNDING * reach) | (candidates < 0).any(axis=1)
                if self.exact or not large or self._has_tree:
                    unsure |= tied & (count < n_points)
                if (rows := rows[unsure]).size:
                    candidates = self._in_float64(queries[rows], min(4 * count, n_points))
                    self._rank(queries, rows, candidates, own, found)
                bar.update(block.shape[0])
        return found

    def _candidates(
        self, queries: Features, count: int, large: bool
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """Likely neighbours, and the rounding error of the squared distances that chose them."""
        if scipy.sparse.issparse(self.points) or self._has_tree:
            return self._in_float64(queries, count), 0.0
        narrow = self._narrowed(queries)
        if not large:
            candidates = faiss.knn(narrow, self._narrow, count)[1]
        elif self.exact or not on_cpu():
            candidates = self._on_device(narrow, count)
        else:
            candidates = self._index(count).search(narrow, count)[1]
        lengths = squared_norms(narrow).astype(float) * self._frame[1] ** 2
        return candidates, np.finfo(np.float32).eps * lengths

    def _rank(
        self,
        queries: Features,
        rows: np.ndarray,
        candidates: np.ndarray,
        own: bool,
        found: Neighbours,
    ) -> np.ndarray:
        """Write these rows of `found`, and say where a tie may run on past the candidates."""
        if own:
            absent = (candidates != rows[:, None]).all(axis=1)
            candidates[absent, -1] = rows[absent]
        candidates = np.sort(candidates, axis=1)
        query = np.repeat(rows, candidates.shape[1])
        squared = squared_distances(queries, query, self.points, candidates.ravel())
        squared = squared.reshape(candidates.shape)
        # Dropping the low bits keeps a tie a tie when the features are shifted or rescaled.
        key = (squared.view(np.int64) + (1 << 25)) >> 26
        if own:
            key[candidates == rows[:, None]] = -1
        order = np.argsort(key, axis=1, kind="stable")[:, : found.indices.shape[1]]
        found.indices[rows] = np.take_along_axis(candidates, order, axis=1)
        found.squared_distances[rows] = np.take_along_axis(squared, order, axis=1)
        return np.take_along_axis(key, order[:, -1:], axis=1)[:, 0] == key.max(axis=1)

    def _in_float64(self, queries: Features, count: int) -> np.ndarray:
        if self._has_tree:
            workers = -1 if len(queries) > 1000 else 1  # Threads cost more than a few queries.
            return self._tree.query(queries, count, workers=workers)[1].reshape(-1, count)
        centre = None if scipy.sparse.issparse(queries) else self._frame[0]
        points, queries = (X if centre is None else X - centre for X in (self.points, queries))
        search = NearestNeighbors(algorithm="brute").fit(points)
        with config_context(working_memory=WORKING_MEGABYTES):
            return search.kneighbors(queries, count, return_distance=False)

    @property
    def _has_tree(self) -> bool:
        return not scipy.sparse.issparse(self.points) and self.points.shape[1] <= TREE_MAX_FEATURES

    @functools.cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points)

    @functools.cached_property
    def _frame(self) -> tuple[np.ndarray, float]:
        return middle(self.points), squared_scale(self.points) ** 0.5

    def _narrowed(self, X: np.ndarray) -> np.ndarray:
        centre, scale = self._frame
        limit = 1e15  # Its square is finite in float32.
        return np.clip((X - centre) / scale, -limit, limit).astype(np.float32)

    @functools.cached_property
    def _narrow(self) -> np.ndarray:
        starts = range(0, len(self.points), QUERY_BLOCK)
        return np.concatenate([self._narrowed(self.points[s : s + QUERY_BLOCK]) for s in starts])

    @functools.cached_property
    def _on_device(self) -> DeviceSearch:
        return DeviceSearch(self._narrow)

    def _index(self, count: int) -> faiss.IndexIVFFlat:
        """The inverted index, probing just enough cells for the target recall at this count."""
        index = self._cells
        if count not in self._probes:
            sample = np.ascontiguousarray(sample_rows(self._narrow, 1000))
            true = faiss.knn(sample, self._narrow, count)[1][:, 1 : count - SPARE_CANDIDATES + 1]
            true_cells = index.quantizer.assign(self._narrow[true.ravel()], 1).reshape(true.shape)
            cell_rank = np.argsort(index.quantizer.assign(sample, index.nlist), axis=1)
            needed = np.take_along_axis(cell_rank, true_cells, axis=1)
            self._probes[count] = int(np.quantile(needed, TARGET_RECALL, method="higher")) + 1
        index.nprobe = self._probes[count]
        return index

    @functools.cached_property
    def _cells(self) -> faiss.IndexIVFFlat:
        n_points, n_features = self._narrow.shape
        index = faiss.IndexIVFFlat(
            faiss.IndexFlatL2(n_features), n_features, int(2 * n_points**0.5)
        )
        index.cp.niter, index.cp.max_points_per_centroid = 6, 48
        index.cp.min_points_per_centroid = 1
        index.train(self._narrow)
        index.add(self._narrow)
        return index
