"""Blocks on the workers of a Dask cluster. Only this package's modules import Dask, and only when one is asked for."""

LATENCY_S = 0.1  # of a program, over that of running it on the server
BYTES_PER_SECOND = 1e9  # between a worker and the server


class ClusterUnusable(Exception):
    """The cluster cannot run a program, for the reason given."""


class BlocksLost(Exception):
    """A worker has gone, with blocks that the run needs."""
