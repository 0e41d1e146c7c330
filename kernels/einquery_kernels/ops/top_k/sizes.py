"""Block shapes that the kernels and their launch code share."""

TOP_K_THREADS = 128
RADIX_THREADS = 512
RADIX_COUNTERS_BYTES = 1040
