"""Recursive CTEs as loops over a state that has a fixed grid. `recurrence.py` is the way in."""
