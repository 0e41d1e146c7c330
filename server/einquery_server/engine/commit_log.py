"""Which writes of a script have been committed, for the message of an error that stops it."""

from __future__ import annotations

import itertools

_MOST_RANGES = 8


class CommitLog:
    def __init__(self, statements: int) -> None:
        self._statements = statements
        self._current = 0  # counted from 1
        self._pending: list[int] = []
        self._committed: list[int] = []

    def start(self, wrote: bool) -> None:
        """The next statement starts."""
        self._current += 1
        if wrote:
            self._pending.append(self._current)

    def settle(self, committed: bool) -> None:
        """A transaction has ended."""
        if committed:
            self._committed += self._pending
        self._pending = []

    def describe(self) -> str:
        stopped = f"The script stopped at statement {self._current} of {self._statements}."
        if not self._committed:
            return f"{stopped} None of its statements was committed."
        if len(self._committed) == 1:
            return f"{stopped} Statement {self._committed[0]} was already committed."
        return f"{stopped} Statements {_as_ranges(self._committed)} were already committed."


def _as_ranges(numbers: list[int]) -> str:
    """[1, 2, 3, 5] gives "1 to 3 and 5"."""
    ranges: list[str] = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        ranges += map(str, run) if len(run) < 3 else [f"{run[0]} to {run[-1]}"]
    if len(ranges) > _MOST_RANGES:
        ranges[_MOST_RANGES - 1 :] = [f"others up to {numbers[-1]}"]
    return " and ".join(filter(None, [", ".join(ranges[:-1]), ranges[-1]]))
