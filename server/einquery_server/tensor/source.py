"""Relations that tensors are loaded from, read one column at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import pyarrow as pa

from einquery_server import memory
from einquery_server.database import Session, TableName, quote
from einquery_server.database.failures import batches_of
from einquery_server.database.reading import start_reading
from einquery_server.tensor.host import Raw, one_array, storage_type, to_numbers
from einquery_server.tensor.pages import fresh

_READ_WHOLE = 1 << 19  # up to this many rows, one query reads all the columns wanted
_BATCH = 1 << 19
_SAMPLE = 1 << 14
_HASHED_BYTES = 176  # for each distinct value, while Arrow's hash table grows


class Source(Protocol):
    name: str

    @property
    def rows(self) -> int: ...

    @property
    def dims(self) -> tuple[str, ...]:
        """Columns declared to be keys. A hint, to be verified."""

    def element_type(self, column: str) -> str | None:
        """The narrower float type that a FLOAT column was uploaded as."""

    def expect(self, columns: Sequence[str]) -> None:
        """Say that these columns are about to be read."""

    def pieces(self, column: str) -> Iterable[pa.Array]: ...

    def stream(self, column: str) -> Iterable[pa.Array]:
        """The pieces of a column that may be large though its rows are few. None of them is kept."""


class ArrowSource:
    """Rows that DuckDB has already computed."""

    dims: tuple[str, ...] = ()

    def __init__(self, name: str, table: pa.Table) -> None:
        self.name = name
        self.rows = table.num_rows
        self._table = table

    def element_type(self, column: str) -> str | None:
        return None

    def expect(self, columns: Sequence[str]) -> None:
        pass

    def pieces(self, column: str) -> Iterable[pa.Array]:
        return self._table[column].chunks or [pa.array([], self._table[column].type)]

    stream = pieces


class TableSource:
    """A stored table, at the session's snapshot. Every scan of it gives its rows in the same order."""

    def __init__(self, session: Session, table: TableName) -> None:
        self.name = table.name
        self._session = session
        self._table = table
        self._read: dict[str, pa.ChunkedArray] = {}

    @cached_property
    def rows(self) -> int:
        return int(self._session.cursor.execute(f"SELECT count(*) FROM {self._table.sql}").fetchall()[0][0])

    @property
    def dims(self) -> tuple[str, ...]:
        meta = self._session.meta(self._table)
        return meta.dims or meta.primary_key

    def element_type(self, column: str) -> str | None:
        return self._session.meta(self._table).element_types.get(column)

    def expect(self, columns: Sequence[str]) -> None:
        missing = [column for column in columns if column not in self._read]
        if missing and self.rows <= _READ_WHOLE:
            with self._reader(missing) as reader:
                table = pa.Table.from_batches(memory.gather(batches_of(reader), f"loading {self.name}"), reader.schema)
            memory.expect(2 * table.get_total_buffer_size(), f"loading {self.name}")
            self._read.update(zip(missing, table.columns, strict=True))

    def pieces(self, column: str) -> Iterator[pa.Array]:
        self.expect([column])
        if column in self._read:
            yield one_array(self._read[column])
        else:
            yield from self.stream(column)

    def stream(self, column: str) -> Iterator[pa.Array]:
        with self._reader([column]) as reader:
            for batch in batches_of(reader):
                self._session.context.check()
                yield batch.column(0)

    def _reader(self, columns: Sequence[str]) -> pa.RecordBatchReader:
        session = self._session
        return start_reading(session.cursor, self._select(columns), session.database.batch_bytes, None, _BATCH).reader

    def _select(self, columns: Sequence[str]) -> str:
        return f"SELECT {', '.join(map(quote, columns))} FROM {self._table.sql}"


def read(source: Source, column: str, as_key: bool = False) -> Raw:
    """Read a column, holding no more than one piece of it twice. A key's integers are held as narrowly as they fit."""
    try:
        return _read_numbers(source, column, as_key) or _read_codes(source, column)
    except OverflowError:
        return _read_codes(source, column)


def _read_numbers(source: Source, column: str, as_key: bool) -> Raw | None:
    raw, start, bounds = None, 0, (0, 0)
    for piece in source.pieces(column):
        if raw is None:
            if (dtype := storage_type(piece.type)) is None:
                return None
            if len(piece) == source.rows:
                return Raw(piece.type, *to_numbers(piece))
            narrows = as_key and dtype.kind in "iu" and dtype.itemsize > 2
            widths = dtype.itemsize + 1 + 4 * narrows  # with its validity, and the narrower array that it outgrows
            memory.expect(source.rows * widths + 4 * piece.nbytes, f"loading {source.name}.{column}")
            raw = Raw(piece.type, fresh(source.rows, np.dtype(np.uint16) if narrows else dtype))
        span, (numbers, valid) = slice(start, start + len(piece)), to_numbers(piece)
        if narrows and len(piece):
            bounds = min(bounds[0], int(numbers.min())), max(bounds[1], int(numbers.max()))
            raw.data = _fitting(raw.data, start, bounds, numbers.dtype)
        raw.data[span] = numbers
        if valid is not None:
            if raw.valid is None:
                raw.valid = np.ones(source.rows, bool)
            raw.valid[span] = valid
        start = span.stop
    return raw


def _fitting(data: np.ndarray, filled: int, bounds: tuple[int, int], widest: np.dtype) -> np.ndarray:
    """The same integers, in the narrowest type that holds these bounds."""
    limits = (np.iinfo(name) for name in ("u2", "i2", "u4", "i4"))
    dtype = next((each.dtype for each in limits if each.min <= bounds[0] and bounds[1] <= each.max), widest)
    if dtype == data.dtype:
        return data
    wider = fresh(len(data), dtype)
    wider[:filled] = data[:filled]
    return wider


def _read_codes(source: Source, column: str) -> Raw:
    what = f"loading {source.name}.{column}"
    memory.expect(4 * source.rows, what)
    codes = np.empty(source.rows, np.int32)
    dictionaries, start, entries = [], 0, 0
    for piece in source.pieces(column):
        piece_codes, dictionary = encode(one_array(piece))
        codes[start : start + len(piece)] = piece_codes + entries
        dictionaries.append(dictionary)
        memory.expect(3 * piece.nbytes, what)  # for the next
        start, entries = start + len(piece), entries + len(dictionary)
    memory.expect(4 * source.rows + sum(each.nbytes for each in dictionaries), what)
    merged, dictionary = encode(pa.concat_arrays(dictionaries))
    return Raw(dictionary.type, merged[codes], dictionary=dictionary)


def encode(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Codes and their dictionary, in order of first appearance. Nested values, which Arrow cannot hash, repeat."""
    if pa.types.is_nested(array.type):
        return np.arange(len(array), dtype=np.int32), array
    hashed = as_bits(array)
    if len(array) > 4 * _SAMPLE:
        distinct = len(hashed.take(np.arange(_SAMPLE) * (len(array) // _SAMPLE)).unique()) / _SAMPLE
        table_bytes = int(distinct * (_HASHED_BYTES * len(array) + 3 * array.nbytes))
        memory.expect(8 * len(array) + table_bytes, "indexing a key")
    encoded = hashed.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary.view(array.type)


def as_bits(array: pa.Array) -> pa.Array:
    """For hashing: floats as integers, so that 0.0 is not -0.0 and NaN is NaN."""
    return array.view(f"int{array.type.bit_width}") if pa.types.is_floating(array.type) else array
