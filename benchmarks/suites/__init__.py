"""One suite a module.

A suite has a docstring, whose first line describes it, and `run(bench: Bench) -> Iterator[Row]`. It checks each
answer that it times, and raises `Skip` where it cannot run. It imports optional packages inside `run`.
"""
