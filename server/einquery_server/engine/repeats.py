"""Run a repeated query's kernels with no trip through DuckDB, while nothing has been committed since it last ran.

Opening a cursor and pinning a snapshot take longer than a small program does. Neither is needed by a plan that reads
only resident tensors: an unchanged state means that they are still those of the newest snapshot.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from ..context import Context
from ..database.versions import State
from ..requests import QueryRequest
from ..results import Rerun, Result
from ..stats import Stats

_KEPT = 1024
_LONGEST = 1 << 14  # characters; a longer request is not small work


class _Repeat(NamedTuple):
    state: State
    rerun: Rerun
    sources: list[dict[str, Any]]


class Repeats:
    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, bool], _Repeat] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, request: QueryRequest, context: Context, state: State, stats: Stats) -> Result | None:
        entry = self._entries.get(_key(request, context)) if len(request.sql) <= _LONGEST else None
        if entry is None or entry.state is not state or (dense := entry.rerun(stats, context.check)) is None:
            return None
        stats.step("emit", "cpu", rows=dense.num_rows)
        result = Result.of_dense(dense, stats)
        result.sources = entry.sources
        return result

    def remember(self, request: QueryRequest, context: Context, state: State, result: Result) -> None:
        """`state` must have held from before the query began until it ended."""
        if result.rerun is not None and state.settled and len((key := _key(request, context))[0]) <= _LONGEST:
            with self._lock:
                self._entries[key] = _Repeat(state, result.rerun, result.sources)
                self._entries.move_to_end(key)
                if len(self._entries) > _KEPT:
                    self._entries.popitem(last=False)


def _key(request: QueryRequest, context: Context) -> tuple[str, bool]:
    return f"{request.options.__dict__!r} {request.params!r} {request.sql}", context.read_only
