"""Block shapes that the kernels and their launch code share."""

REDUCE_THREADS = 128

PAIRS_THREADS = 128
PAIRS_TILE = 64  # rows, and columns, of a block
PAIRS_CHUNK = 8  # steps of a sum in each of a block's two stages
