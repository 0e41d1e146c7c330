"""How the planner says no."""


class Declined(Exception):
    """Kernels will not do this, so DuckDB must. The message tells the user why, and what would change that."""


class LeftToDuckDB(Declined):
    """Not array work, so the user is told only if kernels end up with no part in the statement."""


class NeedsLabels(Declined):
    """It could be done if planning knew a key that kernels compute."""


class NoRoom(Declined):
    """It would take too large an array."""
