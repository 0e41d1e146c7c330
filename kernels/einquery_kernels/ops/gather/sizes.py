"""The block shape that the kernel and its launch code share."""

THREADS = 128
CELLS = 8  # of a thread
