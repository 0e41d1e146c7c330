"""What the kernels share with their launch code."""

THREADS = 128
