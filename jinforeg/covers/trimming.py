"""Let a cover that is shrunk by `with_radius` or `with_k` cost only what is left of it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jinforeg.covers.cover import Cover


def nearest_first(cover: Cover) -> Cover:
    """The same cover on the host, with each line in the order of distance from the centre."""
    old: Any = jax.device_get(cover)
    geometry = old.geometry
    distance = np.where(geometry.rank >= 0, geometry.squared_distance, np.inf)
    member_order = np.argsort(distance, axis=0, kind="stable")
    holder_distance = np.pad(distance.ravel(), (0, 1), constant_values=np.inf)[old.holder_slot]
    holder_order = np.argsort(holder_distance, axis=0, kind="stable")

    def members(values: np.ndarray) -> Any:
        return np.take_along_axis(values, member_order, axis=0)

    def holders(values: np.ndarray) -> Any:
        return np.take_along_axis(values, holder_order, axis=0)

    slots = np.arange(distance.size + 1, dtype=np.int32)
    new_slot = slots.copy()
    new_slot[members(slots[:-1].reshape(distance.shape)).ravel()] = slots[:-1]
    return dataclasses.replace(
        old,
        members=dataclasses.replace(old.members, index=members(old.members.index)),
        holders=dataclasses.replace(old.holders, index=holders(old.holders.index)),
        holder_slot=new_slot[holders(old.holder_slot)],
        membership=members(old.membership),
        weight=members(old.weight),
        holder_weight=holders(old.holder_weight),
        geometry=dataclasses.replace(
            geometry,
            squared_distance=members(geometry.squared_distance),
            rank=members(geometry.rank),
        ),
    )


def trimmed(cover: Cover) -> Cover:
    """The cover with loops that skip its empty slots. It has no gradient in reverse mode."""
    members = cover.members.trimmed(cover.weight)
    holders = cover.holders.trimmed(cover.holder_weight)
    return dataclasses.replace(cover, members=members, holders=holders)
