"""Short cuts for a repeated request, while nothing has been committed since it last ran. No result is kept.

Opening a cursor and pinning a snapshot take longer than a small program does. Neither is needed by a plan that reads
only resident tensors: an unchanged state means that they are still those of the newest snapshot.
"""

from __future__ import annotations

from typing import Any

from einquery_server.context import Context
from einquery_server.database.catalog.versions import State
from einquery_server.requests import ArrayOperand, EinsumRequest, QueryRequest
from einquery_server.results import Rerun, Result
from einquery_server.stats import Stats

_KEPT = 1024
_LONGEST = 1 << 14  # characters; a longer request is not small work


class Repeats:
    """Those of one state of the database."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._entries: dict[str, tuple[Rerun, list[dict[str, Any]]]] = {}

    def run(self, key: str, context: Context, stats: Stats) -> Result | None:
        rerun, sources = self._entries.get(key, (None, []))
        if rerun is None or (result := rerun(stats, context)) is None:
            return None
        result.sources = sources
        return result

    def remember(self, key: str, result: Result) -> None:
        """The state must have held from before the request began until it ended."""
        if result.rerun is not None and self.state.settled and 0 < len(key) <= _LONGEST:
            if len(self._entries) >= _KEPT:
                self._entries.clear()
            self._entries[key] = result.rerun, result.sources


def key_of(request: QueryRequest | EinsumRequest) -> str:
    """Empty for a request that is never kept."""
    if isinstance(request, QueryRequest):
        return f"{request.options.__dict__!r} {request.params!r} {request.sql}"
    if request.into is not None or any(isinstance(operand, ArrayOperand) for operand in request.operands):
        return ""
    return request.model_dump_json()
