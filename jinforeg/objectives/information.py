"""Mutual information between place and label within regions: eq. 1, 3 and 5."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jinforeg.covers.cover import Cover
from jinforeg.numerics import floored, take

# Below this |p - q| / (p + q) the closed form of the divergence loses its digits in float32.
SERIES_LIMIT = 0.1


def region_information(p: ArrayLike, cover: Cover) -> jax.Array:
    """`I_Q = sum_i P(i|Q) KL(p_i || q_Q)` for each region, with `q_Q` the region's mean (eq. 1).

    Args:
        p: One distribution over the classes for each row `(n, K)`.
        cover: The regions over `n` rows, such as `knn_cover(X)`.

    Returns:
        `I_Q` in nats `(regions,)`.

    >>> from jinforeg import region_cover
    >>> p = jnp.array([[1.0, 0.0], [0.0, 1.0]])
    >>> round(float(region_information(p, region_cover([[1, 1]]))[0] / jnp.log(2)), 4)
    1.0
    """
    return _per_given_region(_checked(p, cover), cover)


def average_information(p: ArrayLike, cover: Cover) -> jax.Array:
    """`sum_Q (M*_Q / V_Q) I_Q`, the objective of eq. 5.

    Args:
        p: One distribution over the classes for each row `(n, K)`.
        cover: The regions over `n` rows, such as `knn_cover(X)`.

    Returns:
        The weighted sum, a scalar.

    >>> from jinforeg import region_cover
    >>> round(float(average_information(jnp.eye(2), region_cover([[1, 1]], variance=[2.0]))), 4)
    0.3466
    """
    return _average(_checked(p, cover), cover)


def max_information(p: ArrayLike, cover: Cover) -> jax.Array:
    """`max_Q (M_Q / V_Q) I_Q`, the objective of eq. 3.

    Args:
        p: One distribution over the classes for each row `(n, K)`.
        cover: The regions over `n` rows, such as `knn_cover(X)`.

    Returns:
        The maximum, a scalar.

    >>> from jinforeg import region_cover
    >>> round(float(max_information(jnp.eye(2), region_cover([[1, 1], [0, 1]]))), 4)
    0.6931
    """
    return _maximum(_checked(p, cover), cover)


def information_of_points(p: jax.Array, cover: Cover) -> jax.Array:
    """`I_Q` in the cover's inner order, for `p` on its points."""
    p = floored(p)
    q = floored(cover.region_means(p))
    return cover.members.sum_terms(divergence, cover.weight, p, q).sum(axis=1)


@jax.custom_jvp
def divergence(p: jax.Array, q: jax.Array) -> jax.Array:
    """`p log(p/q) - (p - q)`: never negative, so sums of it do not cancel."""
    gap = (p - q) / (p + q)
    square = gap**2
    # The series of atanh(gap) / gap - 1, to the precision of the type.
    tail = jnp.zeros_like(square)
    for power in range(3 if p.dtype.itemsize <= 4 else 8, 0, -1):
        tail = square * (tail + 1 / (2 * power + 1))
    near = (p + q) * (square + (gap + square) * tail)
    return jnp.where(jnp.abs(gap) < SERIES_LIMIT, near, p * jnp.log(p / q) - (p - q))


@divergence.defjvp
def _divergence_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (p, q), (dp, dq) = primals, tangents
    return divergence(p, q), log_ratio(p, q) * dp + (q - p) / q * dq


def log_ratio(p: jax.Array, q: jax.Array) -> jax.Array:
    """`log(p/q)`, accurate both where the two are close and where they are far apart."""
    above = p >= q
    size = jnp.log1p(jnp.where(above, p - q, q - p) / jnp.where(above, q, p))
    return jnp.where(above, size, -size)


def _checked(p: ArrayLike, cover: Cover) -> jax.Array:
    p = jnp.asarray(p)
    if p.ndim != 2 or len(p) != cover.n_rows:
        raise ValueError(
            f"p must have shape ({cover.n_rows}, K), one distribution per row, not {p.shape}."
        )
    return p


@jax.jit
def _per_given_region(p: jax.Array, cover: Cover) -> jax.Array:
    return take(information_of_points(cover.to_points(p), cover), cover.rows.region)


@jax.jit
def _average(p: jax.Array, cover: Cover) -> jax.Array:
    return (cover.average_coefficient * information_of_points(cover.to_points(p), cover)).sum()


@jax.jit
def _maximum(p: jax.Array, cover: Cover) -> jax.Array:
    return (cover.max_coefficient * information_of_points(cover.to_points(p), cover)).max()
