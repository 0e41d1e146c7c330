"""What a database keeps of an attached table: enough to list it and bind queries with no store in reach."""

from __future__ import annotations

import base64
import dataclasses
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from einquery.loaders import cf


@dataclass(frozen=True)
class Source:
    """A store, and how to decode it."""

    location: str
    group: str | None = None
    options: cf.Options = cf.Options()  # noqa: RUF009, it is frozen


@dataclass(frozen=True)
class Attachment:
    source: Source
    dims: tuple[str, ...]
    schema: pa.Schema
    rows: int  # when it was attached
    member: str | None  # which of the store's tables it is, if there were several
    scan: str  # the name under which a request shows DuckDB its rows

    def to_json(self) -> dict[str, Any]:
        schema = base64.b64encode(self.schema.serialize()).decode()
        return {**vars(self), "source": dataclasses.asdict(self.source), "schema": schema}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Attachment:
        given = stored["source"]
        source = Source(given["location"], given["group"], cf.Options(**given["options"]))
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored["schema"])))
        return cls(source, tuple(stored["dims"]), schema, stored["rows"], stored["member"], stored["scan"])
