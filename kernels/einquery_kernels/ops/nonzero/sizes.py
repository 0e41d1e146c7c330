"""What the kernels share with their launch code."""

THREADS = 128
TILE = 1024  # cells of a warp
LOG_GROUP = 7  # so many tiles also have a total of their own
