"""The answer to a request, whatever the protocol."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import pyarrow as pa

from einquery.dense import BATCH_CELLS, Dense, Labels
from einquery_server import memory
from einquery_server.stats import Stats

_BATCH_BYTES = 8 << 20

Rows = TypeVar("Rows", bound=Iterable[pa.RecordBatch])


class Result:
    """Rows that can be read once. It holds its snapshot until they have all been read, or it is closed."""

    def __init__(
        self,
        schema: pa.Schema,
        batches: Iterable[pa.RecordBatch],
        stats: Stats,
        *,
        answer: Dense | None = None,
        types: list[str] | None = None,
    ) -> None:
        self.schema = schema
        self.stats = stats
        self.answer = answer  # set when kernels made all of it
        self.types = types  # DuckDB's name for each column's type, when DuckDB made the rows
        self.sources: list[dict[str, Any]] = []  # the dims and attrs of the uploaded tables that the query names
        self.rows_changed = 0  # by all the request's statements
        self._batches = batches
        self._release: Callable[[], None] | None = None

    @classmethod
    def of_table(cls, table: pa.Table, stats: Stats, types: list[str] | None = None) -> Self:
        return cls(table.schema, table.to_batches(), stats, types=types)

    @classmethod
    def of_dense(cls, dense: Dense, stats: Stats) -> Self:
        return cls(dense.schema, _batches(dense), stats, answer=dense)

    @classmethod
    def of_answer(cls, answer: Dense | pa.Table, stats: Stats) -> Self:
        """Kernels give rows where a column of theirs holds text or lists."""
        return cls.of_dense(answer, stats) if isinstance(answer, Dense) else cls.of_table(answer, stats)

    @classmethod
    def of_count(cls, count: int, stats: Stats) -> Self:
        return cls.of_table(pa.table({"Count": pa.array([count], pa.int64())}), stats, ["BIGINT"])

    @classmethod
    def empty(cls, stats: Stats) -> Self:
        return cls(pa.schema([]), [], stats, types=[])

    def on_close(self, release: Callable[[], None]) -> None:
        self._release = release

    def read_through(self, wrap: Callable[[Iterable[pa.RecordBatch]], Rows]) -> Rows:
        """From now on, take the rows from a wrapper around them, which is returned."""
        self._batches = wrapper = wrap(self._batches)
        return wrapper

    def batches(self) -> Iterator[pa.RecordBatch]:
        """May raise RequestError part of the way through."""
        try:
            yield from self._batches
        finally:
            self.close()

    def to_table(self) -> pa.Table:
        return pa.Table.from_batches(list(self.batches()), self.schema)

    def close(self) -> None:
        release, self._release, self._batches = self._release, None, ()
        if release is not None:
            release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def rows_of(dense: Dense) -> pa.Table:
    """All of its rows at once, within the budget: every key is repeated for each cell."""
    return pa.Table.from_batches(memory.gather(_batches(dense), "handing the kernels' result to DuckDB"), dense.schema)


def _batches(dense: Dense) -> Iterator[pa.RecordBatch]:
    """Short ones where the rows are wide."""
    widths = (c.values.nbytes // len(c.values) if isinstance(c, Labels) and len(c.values) else 8 for c in dense.columns)
    yield from dense.batches(max(1, min(BATCH_CELLS, _BATCH_BYTES // max(1, sum(widths)))))
