"""Between a row's `rowid` and its number in the order of a scan. Deletions leave gaps among the ids."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from einquery_server import memory
from einquery_server.database.failures import batches_of
from einquery_server.database.reading import start_reading
from einquery_server.database.session import Session
from einquery_server.database.sql.names import TableName, fold, quote

_LISTED = 1 << 18  # ids; so many are read about as quickly as a few more queries start
_BATCH = 1 << 19


def has_row_ids(session: Session, table: TableName) -> bool:
    """A column of that name hides them."""
    return "rowid" not in map(fold, session.cursor.sql(f"FROM {table.sql}").columns)


def numbers_of(session: Session, table: TableName, ids: np.ndarray) -> np.ndarray:
    """Of rows with ascending ids. The transaction must have written, or a checkpoint could move the ids meanwhile."""

    def count(start: int, stop: int) -> int:
        query = f"SELECT system.main.count_star() FROM {table.sql} WHERE rowid >= {start} AND rowid < {stop}"
        return int(session.cursor.execute(query).fetchall()[0][0])

    def from_first(ids: np.ndarray) -> np.ndarray:
        first, last, half = int(ids[0]), int(ids[-1]), len(ids) // 2
        if last - first < len(ids) or count(first, last) == last - first:
            return ids - first
        if last - first < _LISTED:
            between = session.cursor.sql(f"SELECT rowid FROM {table.sql} WHERE rowid BETWEEN {first} AND {last}")
            return np.asarray(np.searchsorted(np.sort(between.to_arrow_table()[0].to_numpy()), ids))
        return np.concatenate([from_first(ids[:half]), count(first, ids[half]) + from_first(ids[half:])])

    return count(0, ids[0]) + from_first(ids)


def last_rows(
    session: Session, table: TableName, columns: Sequence[str], skipped: int, count: int, guess: int
) -> tuple[pa.Table, int] | None:
    """The `count` rows that follow all the others, and the id after theirs. `guess` is at the first one's id.

    Ids ascend with the rows, so any query for those from some id on that gives so many has found the right ones.
    """
    cursor, select = session.cursor, ", ".join(["rowid", *map(quote, columns)])

    def rows_from(first: int) -> pa.Table:
        query = f"SELECT {select} FROM {table.sql} WHERE rowid >= {first}"
        with start_reading(cursor, query, session.database.batch_bytes, None, _BATCH).reader as reader:
            batches = memory.gather(_until_past(batches_of(reader), count), f"loading {table.name}")
            return pa.Table.from_batches(batches, reader.schema)

    if len(rows := rows_from(guess)) != count:
        rows = rows_from(cursor.execute(f"SELECT rowid FROM {table.sql} LIMIT 1 OFFSET {skipped}").fetchall()[0][0])
    return (rows.remove_column(0), rows[0][-1].as_py() + 1) if len(rows) == count else None


def _until_past(batches: Iterable[pa.RecordBatch], count: int) -> Iterator[pa.RecordBatch]:
    """Stops once there have been more than `count` rows."""
    for batch in batches:
        yield batch
        if (count := count - len(batch)) < 0:
            return
