"""Block shapes that the streaming kernels and their launch code share."""

REDUCE_THREADS = 128

TRANSPOSE_THREADS = 128

PAIRS_THREADS = 128
PAIRS_TILE = 64  # rows, and columns, of a block

TOP_K_THREADS = 128

ATTENTION_THREADS = 256
ATTENTION_ROWS = 16  # of a block
ATTENTION_KEYS = 32  # that a warp takes at once
