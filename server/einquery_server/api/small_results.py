"""A result that is small enough to be sent in one piece."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from einquery import wire
from einquery_server.api import ipc_frames
from einquery_server.results import Result

WHOLE_BYTES = 256 << 10


def peek(result: Result) -> list[pa.RecordBatch] | Iterator[pa.RecordBatch]:
    """The batches: as a list if that is all of a small result, and otherwise as a stream.

    A small result's job can end before it is sent, so a timeout never hides the count of a write that has committed.
    """
    rest = result.batches()
    head = list(itertools.islice(rest, 1))
    if not head:
        return head
    if head[0].get_total_buffer_size() <= WHOLE_BYTES:
        head += itertools.islice(rest, 1)
        if len(head) == 1:
            return head
    return itertools.chain(head, rest)


def as_stream(schema: pa.Schema, batches: list[pa.RecordBatch]) -> list[Any]:
    """Bytes-like pieces. Arrow's writer takes longer to set up than to run, and only dictionaries need it."""
    if any(map(_may_hold_a_dictionary, schema.types)):
        return [buffer for buffers, _ in wire.ipc_stream(schema, batches) for buffer in buffers]
    return [schema.serialize(), *(batch.serialize() for batch in batches), ipc_frames.END]


def _may_hold_a_dictionary(kind: pa.DataType) -> bool:
    return kind.num_fields > 0 or isinstance(kind, pa.DictionaryType | pa.BaseExtensionType)
