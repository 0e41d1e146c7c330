"""A result that is small enough to be sent in one piece."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import pyarrow as pa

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
