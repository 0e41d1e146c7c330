"""Upper bounds on the memory that reading a Parquet column takes, from the headers of its pages.

The sizes in the footer are those of the encoded values, which a dictionary or a run may multiply by any factor. Field
numbers are those of parquet.thrift.
"""

from __future__ import annotations

import bisect
import contextlib
import io
import itertools
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa

from einquery.loaders.parquet import thrift

_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3  # kinds of page
_FROM_DICTIONARY, _RLE, _SHARED_PREFIXES = (2, 8), 3, 7  # encodings
_CODECS = {1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4_raw"}
_LEVEL_BYTES = 8  # of a value in a list: its two levels, and an offset


@dataclass(frozen=True)
class Leaf:
    """What the schema says of a column of values."""

    width: int  # the bytes of a value, or of its offset if values vary in length
    varies: bool
    depth: int  # how many lists it lies in
    least_values: int  # in a row: a list of fixed size takes its room even when it is NULL
    stays_encoded: bool  # it is read as an Arrow dictionary, which keeps every value that it has met


@dataclass(frozen=True)
class Page:
    kind: int
    start: int  # in the file, past the header
    stored: int
    size: int  # once decompressed
    values: int
    encoding: int
    header: dict[int, Any]


class Chunk:
    """One column of one row group. If it may decode to more than `small` bytes, some pages are read to bound it better.

    `hold` is told the size of each page before that is decompressed, and may raise.
    """

    def __init__(
        self, file: IO[bytes], metadata: dict[int, Any], leaf: Leaf, rows: int, small: int, hold: Callable[[int], None]
    ) -> None:
        self._file, self._codec, self._leaf, self._hold = file, metadata[4], leaf, hold
        pages = list(_pages(file, metadata))
        data = [page for page in pages if page.kind != _DICTIONARY]
        dictionaries = [page for page in pages if page.kind == _DICTIONARY]
        values = max(sum(page.values for page in data), rows * leaf.least_values)
        self.least_bytes = max(sum(page.size for page in pages), values * leaf.width)
        self.page_bytes = max((page.stored + page.size for page in pages), default=0)
        self.page_bytes += sum(2 * page.size + max(16, leaf.width) * page.values for page in dictionaries)
        if leaf.stays_encoded:
            self.page_bytes += 2 * sum(
                self._text_bytes(page, 0) + 32 * page.values for page in data if page.encoding not in _FROM_DICTIONARY
            )

        entry = max((page.size for page in dictionaries), default=0) if leaf.varies else 0
        if entry * values > small:
            entry = max(map(self._longest_entry, dictionaries))
        longest = max([entry, *(page.size for page in data if page.encoding not in _FROM_DICTIONARY)])
        self._row_bytes = math.inf if leaf.depth else leaf.width + longest * leaf.varies

        width = leaf.width + _LEVEL_BYTES * leaf.depth
        sizes = [page.values * width + self._text_bytes(page, entry) for page in data]
        self._null_row_bytes = width * leaf.least_values if leaf.depth else 0
        if leaf.depth:
            counts = [self._rows_begun(page) if sum(sizes) > small else 0 for page in data]
        else:
            counts = [page.values for page in data]
        self._bytes_before = [0, *itertools.accumulate(sizes)]
        self._rows_before = [0, *itertools.accumulate(counts)]

    def batch_bytes(self, rows: int) -> int:
        """The most that so many consecutive rows decode to. They take no more than all of the pages that they touch."""
        if not (self._leaf.depth or self._leaf.varies):
            return rows * self._leaf.width
        before, pages = self._bytes_before, len(self._bytes_before) - 1
        ends = (min(pages, bisect.bisect_left(self._rows_before, begun + rows)) for begun in self._rows_before[1:])
        touched = max((before[max(end, first + 1)] - before[first] for first, end in enumerate(ends)), default=0)
        return int(min(max(touched, rows * self._null_row_bytes), rows * self._row_bytes))

    def _text_bytes(self, page: Page, entry: int) -> int:
        if not self._leaf.varies:
            return 0
        if page.encoding in _FROM_DICTIONARY:
            return page.values * entry
        return page.size * (page.values if page.encoding == _SHARED_PREFIXES else 1)

    def _longest_entry(self, page: Page) -> int:
        entries, at, longest = self._contents(page), 0, 0
        read_length = struct.Struct("<I").unpack_from
        try:
            for _ in range(page.values):
                (length,) = read_length(entries, at)
                at += 4 + length
                if length > longest:
                    longest = length
        except struct.error:
            return page.size
        return min(longest, page.size)

    def _rows_begun(self, page: Page) -> int:
        """A row begins at each repetition level of 0. Where the levels cannot be read, none is counted."""
        if page.kind == _DATA_V2:
            self._file.seek(page.start)
            levels = self._file.read(min(max(page.header[6], 0), page.stored))
        elif page.header[4] == _RLE and (contents := self._contents(page)):
            levels = bytes(contents[4 : 4 + int.from_bytes(contents[:4], "little")])
        else:
            return 0
        return _count_zeros(levels, self._leaf.depth.bit_length(), page.values)

    def _contents(self, page: Page) -> Any:
        """Empty if Arrow cannot decompress it by itself, as with Hadoop's LZ4."""
        self._hold(page.stored + page.size)
        self._file.seek(page.start)
        stored = self._file.read(page.stored)
        if self._codec in _CODECS:
            with contextlib.suppress(pa.ArrowException, OSError):
                return pa.decompress(stored, page.size, _CODECS[self._codec])
        return b"" if self._codec else stored


def _pages(file: IO[bytes], metadata: dict[int, Any]) -> Iterator[Page]:
    """Those that Arrow will read: from the chunk's start, until its values are all met."""
    at = metadata[11] if 0 < metadata.get(11, 0) < metadata[9] else metadata[9]
    left, end = metadata[5], at + metadata[7] + 100  # old writers left the dictionary's header out of the length
    while left > 0 and at < end:
        file.seek(at)
        fields = thrift.read_struct(file)
        kind, size, stored = fields[1], fields[2], fields[3]
        header = fields[{_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}[kind]] if kind in (_DATA, _DICTIONARY, _DATA_V2) else {}
        if min(size, stored, header.get(1, 0)) < 0:
            raise ValueError("a page has a negative size")
        at = file.tell() + stored
        if header:
            left -= header[1] * (kind != _DICTIONARY)
            yield Page(kind, at - stored, stored, size, header[1], header[4 if kind == _DATA_V2 else 2], header)


def _count_zeros(levels: bytes, bits: int, count: int) -> int:
    """Among the first `count` numbers of Parquet's mix of runs and bit-packed groups."""
    source, zeros, packed, packed_count = io.BytesIO(levels), 0, [], 0
    while count > 0 and source.tell() < len(levels):
        header = thrift.read_unsigned(source)
        if header & 1:
            packed.append(source.read(min((header >> 1) * bits, len(levels))))
            length = min(count, 8 * (len(packed[-1]) // bits))
            packed_count += length
        else:
            length = min(count, header >> 1)
            zeros += 0 if any(source.read((bits + 7) // 8)) else length
        count -= length
    groups, step = np.frombuffer(b"".join(packed), np.uint8), 1 << 20
    for first in range(0, packed_count, step):
        numbers = np.unpackbits(
            groups[first * bits // 8 :], count=min(step, packed_count - first) * bits, bitorder="little"
        )
        zeros += int(np.count_nonzero(~numbers.reshape(-1, bits).any(axis=1)))
    return zeros
