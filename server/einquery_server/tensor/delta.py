"""All that differs between two versions of a table, in terms of the earlier one's rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from einquery_server.database.catalog.lineage import Edit
from einquery_server.database.sql.names import fold
from einquery_server.tensor.host import one_array
from einquery_server.tensor.placement import skipping


class DoesNotFit(Exception):
    """A grid cannot follow a change, so its table must be loaded again."""


class Delta:
    def __init__(self, rows: int, edits: Sequence[Edit]) -> None:
        """Edits to rows that were appended meanwhile are left out: those rows are read as they are now."""
        self.deleted: np.ndarray = np.empty(0, np.int64)
        self.appended = pa.table({})  # to be set, with each column that is resident
        self.count = 0  # of those rows
        self._updates: list[tuple[np.ndarray, Edit]] = []
        for edit in edits:
            own = skipping(edit.rows[edit.rows < rows - len(self.deleted)], self.deleted)
            if not edit.assigned:
                self.deleted = np.union1d(self.deleted, own)
            elif len(own):
                self._updates.append((own, edit))

    @property
    def updated(self) -> int:
        return sum(len(rows) for rows, _ in self._updates)

    def new_values(self, column: str, kind: pa.DataType | None = None) -> pa.Array:
        if self.count and column not in self.appended.column_names:  # another request has just loaded it
            raise DoesNotFit
        return _typed(self.appended[column], kind) if self.count else pa.array([], kind)

    def updates(self, column: str, kind: pa.DataType | None = None) -> tuple[np.ndarray, pa.Array]:
        """The rows in which a column was set, each once, and its last values there."""
        rows, values = [], []
        for own, edit in (update for update in self._updates if fold(column) in update[1].assigned):
            if edit.values is None or column not in edit.values.column_names:
                raise DoesNotFit
            rows.append(own)
            values.append(_typed(edit.values[column][: len(own)], kind))
        if not rows:
            return np.empty(0, np.int64), pa.array([], kind)
        distinct, from_end = np.unique(np.concatenate(rows)[::-1], return_index=True)
        last = pa.concat_arrays([each.cast(values[0].type) for each in values])
        return distinct, last.take(len(last) - 1 - from_end)


def _typed(column: pa.ChunkedArray, kind: pa.DataType | None) -> pa.Array:
    """A TIMESTAMPTZ comes in the zone of whichever session reads it."""
    array = one_array(column)
    if kind is None or array.type == kind:
        return array
    if pa.types.is_timestamp(kind) and pa.types.is_timestamp(array.type) and kind.unit == array.type.unit:
        return array.view(kind)
    raise DoesNotFit
