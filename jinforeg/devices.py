"""Which kind of device the work will run on, and the shapes that suit it.

Sizes are rounded up, so that inputs of similar size share one compiled program.
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jinforeg.numerics import namespace

# A GPU loads this many columns at once, and gathers whole loads nearly twice as fast.
COLUMN_STEP = 4
# Below this size padding costs less than any compilation.
SMALLEST_SIZE = 64
# Arrays a multiple of this apart compete for the same cache lines, which slows products by a fifth.
ALIASING_STEP = 512


def on_cpu(mesh: Mesh | None = None) -> bool:
    """Whether the devices of `mesh`, or else JAX's default device, are CPUs."""
    return (platform() if mesh is None else mesh.devices.flat[0].platform) == "cpu"


def with_spare_classes(table: Any) -> Any:
    """`table`, on an accelerator with columns of zeros for classes that nothing names."""
    n_classes = table.shape[-1]
    spare = 0 if on_cpu() or n_classes < COLUMN_STEP else -n_classes % COLUMN_STEP
    return namespace(table).pad(table, [(0, 0)] * (table.ndim - 1) + [(0, spare)])


def padded_size(size: int, steps_per_doubling: int = 8) -> int:
    """The next size on a geometric ladder; up to about `1 / steps_per_doubling` is wasted."""
    doubling = 1 << max(int(size).bit_length() - 1, 0)
    step = max(doubling // steps_per_doubling, SMALLEST_SIZE)
    stagger = SMALLEST_SIZE if step >= ALIASING_STEP else 0
    return max(-(-int(size) // step), 1) * step + stagger


def pad_rows(array: Any, size: int, fill: float = 0) -> np.ndarray:
    """`array` with rows of `fill` appended up to `size`."""
    padded = np.full((size, *array.shape[1:]), fill, array.dtype)
    padded[: len(array)] = array
    return padded


def platform() -> str:
    """The kind of JAX's default device: `"cpu"`, `"gpu"` or `"tpu"`."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(0).device.platform
