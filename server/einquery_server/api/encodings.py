"""A result as the body of an HTTP response, in the format that `Accept` asks for."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from einquery import text, wire
from einquery_server import memory
from einquery_server.api.admission import Job
from einquery_server.api.json_rows import RAW_TYPES, column_values, dumps, row_chunks, small_grid
from einquery_server.api.service import too_large
from einquery_server.api.small_results import peek
from einquery_server.errors import RequestError
from einquery_server.results import Result
from einquery_server.settings import Settings

JSON = "application/json"
ARROW = "application/vnd.apache.arrow.stream"
ARROW_LZ4 = f"{ARROW}; codecs=lz4"
CSV = "text/csv"

_OFFERS = {JSON: JSON, ARROW: ARROW, CSV: CSV, "text/*": CSV, "application/*": JSON, "*/*": JSON}
_ITEM = re.compile(r'(?:"[^"]*"|[^,])+')  # a quoted parameter may hold commas
_JSON_STEP_BYTES = 8 << 20
_LZ4 = re.compile(r"codecs=.*\blz4\b")


@functools.lru_cache(64)
def negotiate(accept: str) -> str:
    choices = []
    for at, item in enumerate(_ITEM.findall(accept.lower()) if accept.strip() else ["*/*"]):
        kind, *parameters = (part.strip() for part in item.split(";"))
        try:
            quality = next((float(p[2:]) for p in parameters if p.startswith("q=")), 1.0)
        except ValueError:
            continue
        if kind in _OFFERS and quality > 0:
            offer = ARROW_LZ4 if kind == ARROW and any(map(_LZ4.match, parameters)) else _OFFERS[kind]
            choices.append((-quality, "*" in kind, at, offer))
    if not choices:
        raise RequestError("not_acceptable", f"Accept must allow {JSON}, {ARROW} or {CSV}", 406)
    return min(choices)[-1]


def schema_with_stats(result: Result) -> pa.Schema:
    return result.schema.with_metadata({wire.STATS: dumps(result.stats.to_json())})


class Body(NamedTuple):
    """Bytes-like pieces, and their total length if it is known beforehand."""

    pieces: Iterable[Any]
    length: int | None = None


def encode(result: Result, media_type: str, job: Job, settings: Settings, spreadsheet_safe: bool) -> Body:
    if media_type == CSV:
        return Body(text.csv_chunks(*spelled_out(result), spreadsheet_safe))
    if media_type == JSON:
        pieces = _json(result, job, settings)
        return Body(pieces, sum(map(len, pieces)))
    compression = "lz4" if media_type == ARROW_LZ4 else None
    return Body(arrow_stream(schema_with_stats(result), peek(result), compression))


def arrow_stream(schema: pa.Schema, batches: Iterable[pa.RecordBatch], compression: str | None = None) -> Iterator[Any]:
    return (buffer for buffers, _ in wire.ipc_stream(schema, batches, compression) for buffer in buffers)


def spelled_out(result: Result) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """The rows, with text in place of the columns that reach Arrow as raw bits and would be taken for other values."""
    raw = {at: sql_type for at, sql_type in enumerate(result.types or []) if sql_type in RAW_TYPES}
    schema = pa.schema(field.with_type(pa.string()) if at in raw else field for at, field in enumerate(result.schema))

    def spell(batch: pa.RecordBatch) -> pa.RecordBatch:
        for at, sql_type in raw.items():
            texts = [None if value is None else str(value) for value in column_values(batch.column(at), sql_type)]
            batch = batch.set_column(at, schema.field(at), pa.array(texts, pa.string()))
        return batch

    return schema, map(spell, result.batches())


def _json(result: Result, job: Job, settings: Settings) -> list[bytes]:
    """Made whole before any of it is sent, so that a late failure or the size limit is still a proper error."""
    types = _sql_types(tuple(result.schema.types)) if result.types is None else result.types
    columns = [{"name": name, "type": kind} for name, kind in zip(result.schema.names, types, strict=True)]
    pieces = [b'{"columns":' + dumps(columns) + b',"rows":[']
    size, room = 0, _JSON_STEP_BYTES // 8
    whole = None if result.answer is None else small_grid(result.answer, types)
    for piece in row_chunks(result.batches(), types) if whole is None else [whole]:
        if size:  # not at the first piece, which may be the count of a write that has committed
            job.check()
        size += len(piece)
        if size > settings.max_json_bytes:
            error = too_large("the result as JSON", settings, "max_json_bytes")
            raise RequestError(error.code, f"{error.message}; Arrow and CSV have no limit", error.status)
        pieces.append(piece)
        if size > room:
            memory.expect(_JSON_STEP_BYTES, "the result as JSON, which unlike Arrow and CSV is not streamed,")
            room = size + _JSON_STEP_BYTES
    return [*pieces, b'],"stats":' + dumps(result.stats.to_json()) + b"}"]


@functools.lru_cache(256)
def _sql_types(kinds: tuple[pa.DataType, ...]) -> list[str]:
    """For a result that DuckDB never saw. Its widest whole decimals are sums of integers."""
    return ["HUGEINT" if kind == pa.decimal128(38, 0) else text.sql_type(kind) for kind in kinds]
