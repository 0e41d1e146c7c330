"""The order of an upload's ordered categories, which SQL keeps as an ENUM."""

from __future__ import annotations

import graphlib
import itertools

import pyarrow as pa

from einquery.plain import plain_column
from einquery.text import is_text
from einquery_server.database.sql.names import literal
from einquery_server.errors import RequestError


class Categories:
    """Each batch brings a dictionary of its own, which may list only some of its column's categories."""

    def __init__(self) -> None:
        self._latest: dict[str, pa.Array] = {}
        self._earlier: dict[str, dict[str, dict[str, None]]] = {}  # by column and category, those just before it
        self._types: dict[str, str] = {}

    def observe(self, name: str, column: pa.Array) -> None:
        kind = column.type
        if not (pa.types.is_dictionary(kind) and kind.ordered and is_text(kind.value_type) and len(column.dictionary)):
            return
        if name not in self._latest or not self._latest[name].equals(column.dictionary):
            self._latest[name] = column.dictionary
            listed = plain_column(name, column.dictionary).drop_null().unique().to_pylist()
            earlier = self._earlier.setdefault(name, {})
            for category in listed:
                earlier.setdefault(category, {})
            for before, after in itertools.pairwise(listed):
                earlier[after][before] = None

    def changed_types(self) -> list[tuple[str, str]]:
        """The columns whose SQL type is not what it was at the last call, each with that type."""
        now = {name: _enum(name, earlier) for name, earlier in self._earlier.items() if earlier}
        changed = [(name, kind) for name, kind in now.items() if self._types.get(name) != kind]
        self._types = now
        return changed


def _enum(name: str, earlier: dict[str, dict[str, None]]) -> str:
    if any("\0" in category for category in earlier):
        raise RequestError("invalid_upload", f"a category of the column {name!r} holds a NUL, which an ENUM cannot")
    try:
        return f"ENUM({', '.join(map(literal, graphlib.TopologicalSorter(earlier).static_order()))})"
    except graphlib.CycleError as error:
        some = ", ".join(repr(category[:50]) for category in error.args[1][1:6])
        message = f"the column {name!r} has ordered categories, but its batches disagree on the order of {some}"
        raise RequestError("invalid_upload", message) from None
