"""Round sizes up, so that inputs of similar size share one compiled program."""

import numpy as np

# Below this size padding costs less than any compilation.
SMALLEST_SIZE = 64
# Arrays a multiple of this apart compete for the same cache lines, which slows products by a fifth.
ALIASING_STEP = 512


def padded_size(size: int, steps_per_doubling: int = 8) -> int:
    """The next size on a geometric ladder; up to about `1 / steps_per_doubling` is wasted."""
    doubling = 1 << max(int(size).bit_length() - 1, 0)
    step = max(doubling // steps_per_doubling, SMALLEST_SIZE)
    stagger = SMALLEST_SIZE if step >= ALIASING_STEP else 0
    return max(-(-int(size) // step), 1) * step + stagger


def pad_rows(array: np.ndarray, size: int, fill: float = 0) -> np.ndarray:
    """`array` with rows of `fill` appended up to `size`."""
    padded = np.full((size, *array.shape[1:]), fill, array.dtype)
    padded[: len(array)] = array
    return padded
