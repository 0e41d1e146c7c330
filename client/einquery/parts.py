"""The tables of an upload, as they are handed to the client to be sent."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from einquery.dense import Dense


@dataclass(frozen=True)
class Rows:
    schema: pa.Schema
    batches: Iterable[pa.RecordBatch]
    num_rows: int | None = None


@dataclass(frozen=True)
class Part:
    """One table of an upload. With `member`, that is its name, and the upload's name is that of its schema."""

    data: Dense | Rows
    dims: tuple[str, ...] | None
    member: str | None = None
    has_calendar: bool = False  # it holds cftime dates, so its database needs `calendars.macros`
