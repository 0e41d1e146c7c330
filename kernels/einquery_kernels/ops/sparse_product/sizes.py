"""What the kernels share with their launch code."""

LOG_WAYS = 2  # one pass merges 2 to this many sorted runs
LOG_HINT = 8  # a table names the owner of every 2 to this many pairs, or slots, which shortens the search for the rest
