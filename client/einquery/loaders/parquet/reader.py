"""One Parquet file, a row group at a time, in batches of as many rows as are sure to fit a piece."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from einquery import sizes
from einquery.errors import Error
from einquery.loaders.parquet import thrift
from einquery.loaders.parquet.pages import Chunk, Leaf

Admit = Callable[[int, int], None]  # given the least that a file decodes to, and the most held at once; may raise

_BUFFER_BYTES = 1 << 16
_MOST_ROWS = 1 << 16
_MOST_BYTES = 2**31 - 1  # that Arrow's offsets reach
_FOOTER_GROWTH = 32  # parsed, a footer takes about this many times its bytes
_PHYSICAL_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12, "BYTE_ARRAY": 4}
_NANOSECOND_RANGE = (2**63 - 1) // 1000  # in microseconds from 1970
_YEAR_1, _YEAR_10000 = -62_135_596_800 * 10**6, 253_402_300_800 * 10**6


def read(
    file: IO[bytes], admit: Admit = lambda total, held: None, piece_bytes: int = sizes.PIECE_BYTES
) -> pa.RecordBatchReader:
    """`admit` is called before anything is decompressed, and again as the sizes grow, all before the first batch."""
    footer_bytes = _footer_bytes(file)
    admit(0, _FOOTER_GROWTH * footer_bytes if _FOOTER_GROWTH * footer_bytes > sizes.PIECE_BYTES else 0)
    stored = _open(file)
    try:
        batch_rows = list(_plan(file, stored, footer_bytes, admit, piece_bytes))
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise ValueError("its metadata is damaged") from None
    if _needs_microseconds(file, stored, batch_rows):
        stored = _open(file, "us")
    return pa.RecordBatchReader.from_batches(stored.schema_arrow, _batches(stored, batch_rows))


def _open(file: IO[bytes], int96_unit: str = "ns") -> pyarrow.parquet.ParquetFile:
    return pyarrow.parquet.ParquetFile(
        file,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )


def _footer_bytes(file: IO[bytes]) -> int:
    size = file.seek(0, 2)
    file.seek(max(0, size - 8))
    end = file.read(8)
    if end[4:] == b"PARE":
        raise _encrypted()
    return min(size, int.from_bytes(end[:4], "little")) if end[4:] == b"PAR1" else 0


def _encrypted() -> Error:
    return Error("the Parquet file is encrypted; decrypt it first", "invalid_upload")


def _plan(
    file: IO[bytes], stored: pyarrow.parquet.ParquetFile, footer_bytes: int, admit: Admit, piece_bytes: int
) -> Iterator[int]:
    """For each row group, the rows of a batch."""
    file.seek(-8 - footer_bytes, 2)
    footer = thrift.read_struct(io.BytesIO(file.read(footer_bytes)))
    if 8 in footer:  # FileMetaData.encryption_algorithm
        raise _encrypted()
    kinds = [leaf for kind in stored.schema_arrow.types for leaf in _leaf_types(kind)]
    leaves = [_leaf(stored.schema.column(at), *leaf) for at, leaf in enumerate(kinds)]
    total, small = 0, piece_bytes // (4 * len(leaves) or 1)
    for group in footer[4]:
        chunks = []
        for column, leaf in zip(group[1], leaves, strict=True):
            chunks.append(Chunk(file, column[3], leaf, group[3], small, lambda held: admit(0, held)))
            total += chunks[-1].least_bytes
            admit(total, 0)
        rows = max(1, min(_MOST_ROWS, group[3]))
        size = sum(chunk.batch_bytes(rows) for chunk in chunks)
        if size > piece_bytes:
            room = min(max(piece_bytes, 2 * sum(chunk.batch_bytes(1) for chunk in chunks)), _MOST_BYTES)
            while size > room and rows > 1:
                rows //= 2
                size = sum(chunk.batch_bytes(rows) for chunk in chunks)
        admit(total, sum(chunk.page_bytes for chunk in chunks) + size)
        yield rows


def _leaf_types(kind: pa.DataType, least_values: int = 1) -> Iterator[tuple[pa.DataType, int]]:
    kind = getattr(kind, "storage_type", kind)
    if not kind.num_fields:
        yield kind, least_values
    for at in range(kind.num_fields):
        yield from _leaf_types(kind.field(at).type, least_values * getattr(kind, "list_size", 1))


def _leaf(column: Any, kind: pa.DataType, least_values: int) -> Leaf:
    width = _PHYSICAL_BYTES.get(column.physical_type, column.length)
    width = max(width, kind.byte_width if pa.types.is_decimal(kind) else 1)
    varies = column.physical_type == "BYTE_ARRAY"
    return Leaf(width, varies, column.max_repetition_level, least_values, pa.types.is_dictionary(kind))


def _batches(stored: pyarrow.parquet.ParquetFile, batch_rows: list[int]) -> Iterator[pa.RecordBatch]:
    """The bound on a batch can be far above its size. Small ones are joined, since each costs its reader time."""
    for group, rows in enumerate(batch_rows):
        held, size = [], 0
        for batch in stored.iter_batches(rows, [group], use_threads=False):
            held.append(batch)
            size += batch.get_total_buffer_size() + 512 * batch.num_columns
            if size >= sizes.PIECE_BYTES // 8 or rows == _MOST_ROWS:
                yield pa.concat_batches(held) if held[1:] else batch
                held, size = [], 0
        if held:
            yield pa.concat_batches(held)


def _needs_microseconds(file: IO[bytes], stored: pyarrow.parquet.ParquetFile, batch_rows: list[int]) -> bool:
    """Spark and Impala write timestamps as INT96. Arrow reads them as nanoseconds, which wrap outside 1677 to 2262."""
    paths = [column.path for column in stored.schema if column.physical_type == "INT96"]
    if not paths:
        return False
    coarse, farthest = _open(file, "us"), 0
    for path in paths:
        for group, rows in enumerate(batch_rows):
            for batch in coarse.iter_batches(rows, [group], [path], use_threads=False):
                for times in (leaf for column in batch.columns for leaf in _timestamps(column)):
                    first, last = (end or 0 for end in pc.min_max(times.cast(pa.int64())).as_py().values())
                    if first < _YEAR_1 or last >= _YEAR_10000:
                        raise Error(
                            f"the column {path!r} has an INT96 time outside the years 1 to 9999", "invalid_upload"
                        )
                    farthest = max(farthest, -first, last)
    return farthest >= _NANOSECOND_RANGE


def _timestamps(array: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_timestamp(array.type):
        yield array
    elif pa.types.is_nested(array.type):
        for child in array.flatten() if pa.types.is_struct(array.type) else [array.values]:
            yield from _timestamps(child)
