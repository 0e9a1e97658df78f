"""The `Cover` pytree: regions over points, their weights, and the two sparse products."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jinforeg.checks import check_length, forbid_gradient, is_traced
from jinforeg.covers.geometry import Geometry, ball_membership, neighbour_membership
from jinforeg.covers.sparse import PackedRows
from jinforeg.numerics import namespace, ratio, take
from jinforeg.types import pytree


@pytree
class RowMap:
    """Where the caller's rows and regions lie among the merged and reordered ones."""

    point: jax.Array  # (rows,): each row's point
    share: jax.Array  # (rows,): each row's part of its point's mass
    region: jax.Array  # (regions as given,): each one's place


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Cover:
    """Overlapping regions over weighted points. Build one with `knn_cover` or its relatives.

    Inside, duplicate rows are one point, points and regions are ordered for fast gathers, and
    both are padded with massless entries so that similar covers share compiled programs.
    `to_points` and `to_rows` translate. Where each point has a region around it, the two have
    the same index, and the point is in its region's first slot.

    Attributes:
        n_rows: The rows that it was built from, `n`.
        n_regions: The regions, as the builder counts them.
    """

    rows: RowMap
    members: PackedRows  # the points of each region
    holders: PackedRows  # the regions of each point
    holder_slot: jax.Array  # each slot of `holders` as a flat slot of `members`
    membership: jax.Array  # per slot of `members`: 1 under hard edges
    mass: jax.Array  # per point, summing to one
    variance: jax.Array  # V_Q
    component: jax.Array  # per point: equal for points that regions connect
    geometry: Geometry | None
    centred: bool = dataclasses.field(metadata={"static": True})  # region i is around point i
    # `with_weights` derives the rest.
    weight: jax.Array  # P(i|Q) per slot of `members`
    holder_weight: jax.Array  # the same per slot of `holders`
    region_mass: jax.Array  # M_Q
    adjusted_mass: jax.Array  # M*_Q
    informative: jax.Array  # per region: holds two points or more

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rows={self.n_rows}, regions={self.n_regions})"

    @property
    def n_rows(self) -> int:
        return self.rows.point.shape[-1]

    @property
    def n_regions(self) -> int:
        return self.rows.region.shape[-1]

    @property
    def average_coefficient(self) -> jax.Array:
        """`M*_Q / V_Q`, the weight of each region in eq. 5."""
        return self._over_variance(self.adjusted_mass)

    @property
    def max_coefficient(self) -> jax.Array:
        """`M_Q / V_Q`, the weight of each region in eq. 3."""
        return self._over_variance(self.region_mass)

    def _over_variance(self, mass: jax.Array) -> jax.Array:
        return jnp.where(self.informative, mass, 0) / jnp.where(self.informative, self.variance, 1)

    def region_means(self, per_point: jax.Array) -> jax.Array:
        """`W u`: the mean of `u` over each region.

        Args:
            per_point: `u`, in the inner order `(points, ...)`.

        Returns:
            The means `(regions, ...)`, in the inner order.
        """
        return self.members.product(self.weight, per_point)

    def point_sums(self, per_region: jax.Array) -> jax.Array:
        """`W' v`: for each point, the sum of `P(i|Q) v_Q` over its regions.

        Args:
            per_region: `v`, in the inner order `(regions, ...)`.

        Returns:
            The sums `(points, ...)`, in the inner order.
        """
        return self.holders.product(self.holder_weight, per_region)

    def transposed(self, values: jax.Array) -> jax.Array:
        """Values per slot of `members`, in the slots of `holders`."""
        return take(namespace(values).pad(values.ravel(), (0, 1)), self.holder_slot)

    def least_nearby(self, ids: jax.Array) -> jax.Array:
        """For each point, the least of `ids` over itself and all that share a region with it."""
        none = jnp.iinfo(ids.dtype).max
        per_region = self.members.least(self.weight, ids, none)
        return jnp.minimum(ids, self.holders.least(self.holder_weight, per_region, none))

    def to_points(self, per_row: jax.Array) -> jax.Array:
        """A `(rows, K)` array on the points: duplicates give their mass-weighted mean.

        Args:
            per_row: An array in the caller's order `(n, K)`.

        Returns:
            The array in the inner order `(points, K)`.
        """
        shares = self.rows.share[:, None] * per_row
        return jax.ops.segment_sum(shares, self.rows.point, len(self.mass))

    def to_rows(self, per_point: jax.Array) -> jax.Array:
        """An array on the points, in the caller's row order.

        Args:
            per_point: An array in the inner order `(points, ...)`.

        Returns:
            The array for each row `(n, ...)`.
        """
        return take(per_point, self.rows.point)

    def without_rows(self) -> Self:
        """The cover with only padded shapes left, for programs that work on points alone."""
        return dataclasses.replace(self, rows=None)  # type: ignore[arg-type]

    def with_membership(self, membership: jax.Array) -> Self:
        """New weights for the slots of `members`, zero in the empty ones. `V_Q` is kept."""
        return _reconnected(dataclasses.replace(self, membership=membership))

    def with_mass(self, mass: ArrayLike) -> Self:
        """New non-negative masses for the rows; may be traced and differentiated.

        Args:
            mass: The mass of each row `(n,)`, in any unit.

        Returns:
            A cover with the same shapes.
        """
        mass = jnp.asarray(mass, self.mass.dtype)
        check_length("mass", mass.shape, self.n_rows)
        valid = (mass >= 0).all() & jnp.isfinite(mass).all() & (mass.sum() > 0)
        mass = _checked(mass, valid, "mass must be finite, non-negative and not all zero.")
        per_point = jax.ops.segment_sum(mass, self.rows.point, len(self.mass))
        rows = dataclasses.replace(self.rows, share=mass_shares(mass, self.rows.point, per_point))
        cover = dataclasses.replace(self, rows=rows, mass=per_point / mass.sum())
        return _remeasured(cover, self.geometry, self.membership)

    def with_radius(self, radius: ArrayLike) -> Self:
        """The radius cover at a radius up to the built one, which may be traced.

        Args:
            radius: A scalar. It has a gradient if the cover is soft.

        Returns:
            A cover with the same shapes.
        """
        geometry = self._geometry_with("radius", "with_radius needs a radius_cover.")
        if not geometry.soft:
            radius = forbid_gradient(radius, HARD_EDGES.format("radius"))
        radius = jnp.asarray(radius, self.mass.dtype)
        valid = (radius >= 0) & (radius <= geometry.built_radius)
        message = "radius must lie between 0 and the radius that the cover was built with."
        geometry = dataclasses.replace(geometry, radius=_checked(radius, valid, message))
        return reshaped(self, geometry)

    def with_k(self, k: ArrayLike) -> Self:
        """The neighbour cover at a `k` up to the built one, which may be traced.

        Args:
            k: The neighbours to keep, a scalar.

        Returns:
            A cover with the same shapes.
        """
        geometry = self._geometry_with("k", "with_k needs a knn_cover.")
        k = jnp.asarray(forbid_gradient(k, "k is discrete: it has no gradient."), self.mass.dtype)
        valid = (k >= 1) & (k <= geometry.built_k)
        message = "k must lie between 1 and the k that the cover was built with."
        return reshaped(self, dataclasses.replace(geometry, k=_checked(k, valid, message)))

    def with_features(self, X: ArrayLike) -> Self:
        """The same candidate members, weighted by their distances in new, traced features.

        Args:
            X: Features `(n, d)`. They have a gradient if the cover is soft.

        Returns:
            A cover with the same shapes.
        """
        geometry = self._geometry_with("squared_distance", "This cover has no features to move.")
        if not geometry.soft:
            X = forbid_gradient(X, HARD_EDGES.format("features"))
        X = jnp.asarray(X, self.mass.dtype)
        if X.ndim != 2 or len(X) != self.n_rows:
            raise ValueError(f"X has shape {X.shape}, but the cover has {self.n_rows} rows.")
        features = self.to_points(X - X.mean(axis=0, keepdims=True))
        return reshaped(self, geometry.moved(self.members, features))

    def _geometry_with(self, field: str, message: str) -> Geometry:
        if self.geometry is None or getattr(self.geometry, field) is None:
            raise ValueError(message)
        return self.geometry


HARD_EDGES = "Hard region edges have no gradient in the {}. Build the cover with soft=True."


def mass_shares(mass: Any, point: Any, per_point: Any) -> Any:
    """Each row's part of its point's mass; equal parts where that is zero."""
    xp, total = namespace(mass), per_point[point]
    copies = np.bincount(point) if xp is np else jnp.bincount(point, length=len(per_point))
    return xp.where(total > 0, ratio(mass, total), 1 / copies[point].astype(mass.dtype))


def with_weights(cover: Any) -> Any:
    """Derive `P(i|Q)`, `M_Q` and `M*_Q` from the memberships and the masses."""
    members, holders, xp = cover.members, cover.holders, namespace(cover.membership)
    held = cover.membership * take(cover.mass, members.index)
    overlap = holders.row_sums(cover.transposed(cover.membership).sum(axis=0))  # N(i)
    adjusted = ratio(held, take(overlap, members.index))
    sums = xp.stack([part.sum(axis=0, dtype=held.dtype) for part in (held, adjusted, held > 0)])
    region_mass, adjusted_mass, size = members.row_sums(sums.T).T
    weight = ratio(held, members.per_line(region_mass)[None, :])
    return dataclasses.replace(
        cover,
        weight=weight,
        holder_weight=cover.transposed(weight),
        region_mass=region_mass,
        adjusted_mass=adjusted_mass,
        # NaN marks an invalid traced setting, and must reach the results.
        informative=(size > 1) | xp.isnan(region_mass),
    )


def _checked(value: jax.Array, valid: jax.Array, message: str) -> jax.Array:
    if not is_traced(valid) and not valid:
        raise ValueError(message)
    return jnp.where(valid, value, jnp.nan)


@jax.jit
def reshaped(cover: Any, geometry: Geometry) -> Any:
    """The cover with the memberships that `geometry` gives, and all that follows from them."""
    rule = neighbour_membership if geometry.radius is None else ball_membership
    return _remeasured(cover, geometry, rule(geometry, cover.members))


@jax.jit
def _remeasured(cover: Any, geometry: Geometry | None, membership: jax.Array) -> Any:
    cover = cover.with_membership(membership)
    if geometry is None:
        return cover
    variance = geometry.variance(cover.members, cover.weight)
    return dataclasses.replace(cover, geometry=geometry, variance=variance)


@jax.jit
def _reconnected(cover: Any) -> Any:
    cover = with_weights(cover)
    component = connected_labels(cover.least_nearby, len(cover.mass))
    return dataclasses.replace(cover, component=component)


def connected_labels(least_nearby: Callable[[jax.Array], jax.Array], size: int) -> jax.Array:
    """The least node of each node's component, by hooking and pointer jumping, in few rounds."""

    def hook(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        root = state[0]
        nearby = least_nearby(root)
        hooked = nearby.at[root].min(nearby)
        hooked = take(hooked, take(hooked, hooked))
        return hooked, (hooked != root).any()

    start = jnp.arange(size, dtype=jnp.int32), jnp.array(True)
    return lax.while_loop(lambda state: state[1], hook, start)[0]
