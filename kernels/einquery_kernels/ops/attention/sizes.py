"""Block shapes that the kernels and their launch code share."""

ATTENTION_THREADS = 256
ATTENTION_ROWS = 16  # of a block
ATTENTION_KEYS = 32  # that a warp takes at once
