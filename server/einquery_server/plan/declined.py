"""How the planner says no."""


class Declined(Exception):
    """Kernels will not do this, so DuckDB must. The message tells the user why, and what would change that."""
