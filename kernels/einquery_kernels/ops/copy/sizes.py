"""Block shapes that the kernels and their launch code share."""

TRANSPOSE_THREADS = 128
