"""The sizes of cells and blocks, which the kernels and their launch code share."""

import numpy as np

THREADS = 256
HELD_ROWS = THREADS // 32  # in a block's shared memory: one for each warp
WARP_BYTES = 512  # that a warp reads from shared memory at once
DIGITS = 256  # values of the byte by which one pass over a long row counts its cells


def read_as(dtype: np.dtype) -> np.dtype:
    """The type in which cells are compared."""
    return np.dtype(np.float64 if dtype.itemsize > 2 and dtype != np.float32 else np.float32)
