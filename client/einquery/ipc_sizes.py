"""What Arrow IPC data will decompress to, found before Arrow decompresses any of it.

Each buffer of a compressed batch starts with its true length, but pyarrow does not show where the buffers are. So the
flatbuffers are read here. Slots are numbered by the order of the fields in Arrow's Message.fbs and File.fbs.
"""

from __future__ import annotations

import collections
import contextlib
import struct
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

Admit = Callable[[int, int], None]  # given the bytes decompressed so far, and those held at once; may raise

_FILE_MAGIC = b"ARROW1"
_OLD_COMPRESSION = b"ARROW:experimental_compression"  # before Arrow 1.0, a key in the message's own metadata


def check(data: pa.Buffer, admit: Admit) -> None:
    """Measure a whole stream or file, of which only the headers are touched."""
    tally = _Tally(admit)
    is_file = data[: len(_FILE_MAGIC)].to_pybytes() == _FILE_MAGIC
    for message in _listed(data) if is_file else pa.ipc.MessageReader.open_stream(data):
        tally.add(message)


class CheckedStream:
    """A file over an IPC stream that is still arriving. It hands on each message only once that has been admitted."""

    closed = False

    def __init__(self, read: Callable[[int], bytes], admit: Admit) -> None:
        self._source = _Recorder(read, admit)
        self._tally = _Tally(admit)

    def read(self, size: int) -> bytes:
        recorded = self._source.recorded
        if size and not recorded:
            with contextlib.suppress(EOFError):  # the end marker
                self._tally.add(pa.ipc.read_message(pa.PythonFile(self._source, "r")))
        return recorded.popleft() if size and recorded else b""  # Arrow reads a message in the same steps both times


class _Recorder:
    closed = False

    def __init__(self, read: Callable[[int], bytes], admit: Admit) -> None:
        self._read, self._admit = read, admit
        self.recorded: collections.deque[bytes] = collections.deque()

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        self._admit(0, size)
        self.recorded.append(self._read(size))
        return self.recorded[-1]


class _Tally:
    """A reader holds one batch, and every dictionary until it is replaced."""

    def __init__(self, admit: Admit) -> None:
        self._admit = admit
        self._total = 0
        self._dictionaries: collections.Counter[int] = collections.Counter()

    def add(self, message: pa.ipc.Message) -> None:
        if message.type not in ("record batch", "dictionary"):
            return
        # Not a memoryview: some Pythons crash when they collect one that is still exported, as it is in a traceback.
        flat, body = message.metadata.to_pybytes(), message.body or b""
        header = _Table(flat, 0).child(2)
        size = _decompressed(header.child(1) if message.type == "dictionary" else header, body)
        self._total += size
        self._admit(self._total, size + self._dictionaries.total())
        if message.type == "dictionary":
            number, is_delta = header.number(0, "<q"), header.number(2, "<?")
            self._dictionaries[number] = size + self._dictionaries[number] * is_delta


def _decompressed(batch: _Table, body: Any) -> int:
    if batch.field(3) is None and _OLD_COMPRESSION not in batch.flat:
        return len(body)
    spans = batch.structs(2, "<qq")
    return sum(max(struct.unpack_from("<q", body, start)[0], length) for start, length in spans if length >= 8)


def _listed(file: pa.Buffer) -> Iterator[pa.ipc.Message]:
    """The messages that a file's footer names, which are those that a reader will go to."""
    end = len(file) - len(_FILE_MAGIC) - 4
    size = struct.unpack_from("<i", file, end)[0] if file[max(end + 4, 0) :].to_pybytes() == _FILE_MAGIC else 0
    if not 0 < size <= end:
        raise ValueError("the file has no footer, so it may be cut off")
    footer = _Table(file[end - size : end].to_pybytes(), 0)
    for start, _, _ in (*footer.structs(2, "<qqq"), *footer.structs(3, "<qqq")):
        yield pa.ipc.read_message(file[start:])


class _Table:
    """The flatbuffer table that the offset at `place` leads to."""

    def __init__(self, flat: bytes, place: int) -> None:
        self.flat = flat
        self._start = place + self._read("<I", place)

    def field(self, slot: int) -> int | None:
        """Where the field is, if the table has it."""
        vtable = self._start - self._read("<i", self._start)
        offset = self._read("<H", vtable + 4 + 2 * slot) if 4 + 2 * slot < self._read("<H", vtable) else 0
        return self._start + offset if offset else None

    def child(self, slot: int) -> _Table:
        if (place := self.field(slot)) is None:
            raise ValueError("a message's header is incomplete")
        return _Table(self.flat, place)

    def number(self, slot: int, form: str) -> int:
        return 0 if (place := self.field(slot)) is None else self._read(form, place)

    def structs(self, slot: int, form: str) -> list[tuple[int, ...]]:
        if (place := self.field(slot)) is None:
            return []
        start = place + self._read("<I", place)
        stop = start + 4 + struct.calcsize(form) * self._read("<I", start)
        return list(struct.iter_unpack(form, self.flat[start + 4 : stop]))

    def _read(self, form: str, place: int) -> int:
        return int(struct.unpack_from(form, self.flat, place)[0])
