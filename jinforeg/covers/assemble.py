"""Turn a membership matrix on the host into a `Cover` on the device."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components

from jinforeg.covers.cover import Cover, RowMap, mass_shares, with_weights
from jinforeg.covers.geometry import RELATIVE_VARIANCE_FLOOR, Geometry
from jinforeg.covers.sparse import pack_rows
from jinforeg.devices import pad_rows, padded_size
from jinforeg.features.rows import (
    Features,
    blocks,
    each_block,
    inverse_permutation,
    middle,
    row_entries,
    squared_norms,
    squared_scale,
)
from jinforeg.numerics import float_type, ratio

# A cover this large takes about 6 GB to build.
MAX_MEMBERSHIPS = 60_000_000
# The most distances between members that stand in for sparse features (half a gigabyte).
MAX_MEMBER_PAIRS = 1 << 27


class Layout(NamedTuple):
    """Where the points lie. Each region's first member is its centre."""

    features: Features
    squared_distance: np.ndarray  # from the centre, per membership
    edges: dict[str, Any]  # the fields of `Geometry` that say where regions end
    nominal_distance: np.ndarray | None = None  # what those see, if not `squared_distance`


def check_size(memberships: float, remedy: str) -> None:
    """Refuse a cover that would exhaust memory."""
    if memberships > MAX_MEMBERSHIPS:
        raise ValueError(
            f"This cover would have about {memberships:,.0f} memberships; "
            f"the limit is {MAX_MEMBERSHIPS:,}. {remedy}"
        )


def assemble(
    membership: scipy.sparse.csr_array,
    row_mass: np.ndarray,
    *,
    variance: np.ndarray | Layout,
    row_point: np.ndarray | None = None,
    given_region: np.ndarray | None = None,
) -> Cover:
    """The cover of a `(regions, points)` matrix, keeping the order of each region's members.

    `variance` is `V_Q` itself or the layout that it follows from. `row_point` and
    `given_region` map the caller's rows and regions to the matrix, by default one to one.
    """
    dtype = float_type()
    n_regions, n_points = membership.shape
    row_point = np.arange(n_points) if row_point is None else row_point
    mass = np.bincount(row_point, row_mass, n_points)
    layout = None
    if isinstance(variance, Layout):
        layout, variance = variance, _variance(membership, mass, variance)
    _check_range(variance, dtype)
    share = mass_shares(row_mass, row_point, mass)
    mass = np.where(mass < np.finfo(dtype).tiny ** 0.75, 0, mass)  # Its products would underflow.

    region_order, point_order, joined = _gather_order(membership)
    point_place = inverse_permutation(point_order)
    region_size, point_size = padded_size(n_regions), padded_size(n_points)
    entries = _with_data(membership, np.arange(membership.nnz, dtype=np.int32))[region_order]
    columns = point_place[entries.indices]
    members, slot = pack_rows(entries.indptr, columns, region_size)
    by_point = scipy.sparse.csr_array((slot, columns, entries.indptr), membership.shape).tocsc()
    holders, holder_place = pack_rows(by_point.indptr, by_point.indices, point_size)
    holder_slot = np.full(holders.index.shape, members.index.size, np.int32)
    holder_slot.ravel()[holder_place] = by_point.data

    def slotted(values: np.ndarray, dtype: Any = dtype, empty: int = 0) -> np.ndarray:
        packed = np.full(members.index.shape, empty, dtype)
        packed.ravel()[slot] = values[entries.data]
        return packed

    geometry = None
    if layout is not None:
        X, sparse = layout.features, scipy.sparse.issparse(layout.features)
        rank = np.arange(membership.nnz, dtype=np.int32)
        rank -= np.repeat(membership.indptr[:-1], np.diff(membership.indptr))
        fields: dict[str, Any] = {
            "features": None if sparse else _centred(X, point_order, point_size, dtype),
            "variance_floor": dtype.type(RELATIVE_VARIANCE_FLOOR * squared_scale(X)),
        }
        longest = int(rank.max()) + 1
        if sparse and region_size * longest**2 <= MAX_MEMBER_PAIRS:
            between = _between_members(membership[region_order], X, longest).astype(dtype)
            fields["between_members"] = pad_rows(between, region_size)
        if layout.edges:
            nominal = layout.nominal_distance
            fields["squared_distance"] = slotted(
                layout.squared_distance if nominal is None else nominal
            )
            fields["rank"] = slotted(rank, np.int32, -1)
        geometry = Geometry(**fields, **layout.edges)

    component = np.arange(point_size, dtype=np.int32)
    if not (mass.all() and membership.data.all()):
        joined = _components(membership, mass)
    component[:n_points] = joined[point_order]
    region_place = inverse_permutation(region_order)
    given = region_place if given_region is None else region_place[given_region]
    rows: Any = point_place[row_point], share.astype(dtype), given
    parts: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(Cover))
    parts.update(
        rows=RowMap(*rows),
        centred=_is_centred(membership),
        members=members,
        holders=holders,
        holder_slot=holder_slot,
        membership=slotted(membership.data),
        mass=pad_rows(mass[point_order].astype(dtype), point_size),
        variance=pad_rows(variance[region_order].astype(dtype), region_size, 1),
        component=component,
        geometry=geometry,
    )
    return jax.device_put(with_weights(Cover(**parts)))


def membership_matrix(cover: Cover, weighted: bool = False) -> scipy.sparse.csr_array:
    """The `(regions, points)` memberships, or `P(i|Q)`, in the cover's inner order and sizes."""
    members, values = jax.device_get(
        (cover.members, cover.weight if weighted else cover.membership)
    )
    line_row = members.per_line(np.arange(members.n_rows))
    position, line = np.nonzero(values)
    where = line_row[line], members.index[position, line]
    shape = members.n_rows, len(cover.mass)
    return scipy.sparse.csr_array((values[position, line].astype(float), where), shape)


def _with_data(matrix: scipy.sparse.csr_array, data: np.ndarray) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def _variance(membership: scipy.sparse.csr_array, mass: np.ndarray, at: Layout) -> np.ndarray:
    """`V_Q` as the mean squared distance from the centre, less that of the region's mean."""
    held = membership.data * mass[membership.indices]
    total = np.repeat(membership @ mass, np.diff(membership.indptr))
    share = ratio(held, total)
    variance = np.add.reduceat(share * at.squared_distance, membership.indptr[:-1])
    weight = _with_data(membership, share.astype(at.features.dtype, copy=False))
    centres = membership.indices[membership.indptr[:-1]]

    def subtract_mean(regions: slice) -> None:
        variance[regions] -= squared_norms(
            weight[regions] @ at.features - at.features[centres[regions]]
        )

    each_block(subtract_mean, len(variance), row_entries(at.features) / 2)
    return np.maximum(variance, RELATIVE_VARIANCE_FLOOR * squared_scale(at.features))


def _centred(X: np.ndarray, order: np.ndarray, size: int, dtype: np.dtype) -> np.ndarray:
    """The rows of `X` in this order, less their middle, and padded."""
    # JAX on a CPU adopts memory that is aligned to 64 bytes, instead of copying it.
    centre, room = middle(X), np.zeros(size * X.shape[1] + 64, dtype)
    padded = room[-room.ctypes.data % 64 // dtype.itemsize :][: len(room) - 64].reshape(size, -1)

    def fill(rows: slice) -> None:
        np.subtract(X.take(order[rows], axis=0), centre, out=padded[: len(X)][rows])

    each_block(fill, *X.shape)
    return padded


def _between_members(membership: scipy.sparse.csr_array, X: Features, longest: int) -> np.ndarray:
    """The squared distances between each region's members, which are sparse rows of `X`."""
    products = np.zeros((membership.shape[0], longest, longest))
    for regions in blocks(len(products), longest * row_entries(X) * 4):
        block = membership[regions]
        region = np.repeat(np.arange(block.shape[0]), np.diff(block.indptr))
        rank, rows = np.arange(block.nnz) - block.indptr[region], X[block.indices].tocsc()
        # With columns of its own for each region, the product has only pairs within a region.
        starts = np.diff(region[rows.indices], prepend=-1, append=-1) != 0
        starts[rows.indptr] = True
        entries = rows.data, rows.indices, np.flatnonzero(starts).astype(rows.indices.dtype)
        columns = scipy.sparse.csr_array(entries, (starts.sum() - 1, block.nnz))
        pairs = (columns.T.tocsr() @ columns).tocoo()
        products[regions][region[pairs.row], rank[pairs.row], rank[pairs.col]] = pairs.data
    lengths = np.einsum("ijj->ij", products)
    return np.maximum(lengths[:, :, None] + lengths[:, None, :] - 2 * products, 0)


def _check_range(variance: np.ndarray, dtype: np.dtype) -> None:
    limits = np.finfo(dtype)
    if not limits.tiny <= variance.min() <= variance.max() <= limits.max:
        raise ValueError(
            f"Region variances run from {variance.min():.1e} to {variance.max():.1e}, "
            f"beyond {dtype}. Rescale the features."
        )


def _is_centred(membership: scipy.sparse.csr_array) -> bool:
    """Whether region `i` starts with point `i`, for every point."""
    n_regions, n_points = membership.shape
    if n_regions != n_points or not np.diff(membership.indptr).all():
        return False
    return bool((membership.indices[membership.indptr[:-1]] == np.arange(n_points)).all())


def _gather_order(membership: scipy.sparse.csr_array) -> tuple[np.ndarray, ...]:
    """Orders of regions and points in which neighbours are near in memory, and the component of
    each point, if all memberships and masses are positive.
    """
    if _is_centred(membership):
        order, component = _breadth_first(membership.indices, membership.indptr)
        return order, order, component
    n_points = membership.shape[1]
    order, component = _breadth_first(membership.indices, np.pad(membership.indptr, (n_points, 0)))
    return order[order >= n_points] - n_points, order[order < n_points], component[:n_points]


def _breadth_first(columns: np.ndarray, row_start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A graph's nodes, each component in turn from its first node; and each node's component.

    SciPy's Cuthill-McKee order starts from a node that depends on the processor's sorting routine,
    and so would the folds of hidden labels.
    """

    def graph(columns: np.ndarray, row_start: np.ndarray) -> scipy.sparse.csr_array:
        entries = np.ones(len(columns)), columns, row_start
        return scipy.sparse.csr_array(entries, (len(row_start) - 1,) * 2)

    size, whole = len(row_start) - 1, graph(columns, row_start)
    order = breadth_first_order(whole, 0, directed=False, return_predecessors=False)
    if len(order) == size:
        return order, np.zeros(size, np.int32)
    component = np.zeros(size, np.int32)
    rest = np.flatnonzero(np.bincount(order, minlength=size) == 0)
    others = whole[rest][:, rest]
    component[rest] = 1 + connected_components(others, directed=False)[1]
    # One more node leads to every other component, so that one search covers all.
    columns = np.append(others.indices, np.unique(component[rest], return_index=True)[1])
    others = graph(columns, np.pad(others.indptr, (0, 1), constant_values=len(columns)))
    later = rest[breadth_first_order(others, len(rest), False, return_predecessors=False)[1:]]
    return np.append(order, later[np.argsort(component[later], kind="stable")]), component


def _components(membership: scipy.sparse.csr_array, mass: np.ndarray) -> np.ndarray:
    """A label below the number of points for each group that regions connect."""
    n_regions, n_points = membership.shape
    linked = (membership.data > 0) & (mass > 0)[membership.indices]
    # Points come first, so that theirs are the first labels.
    start = np.concatenate([np.zeros(n_points, membership.indptr.dtype), membership.indptr])
    size = n_regions + n_points
    graph = scipy.sparse.csr_array((linked, membership.indices.copy(), start), (size, size))
    graph.eliminate_zeros()
    return connected_components(graph, directed=False)[1][:n_points]
