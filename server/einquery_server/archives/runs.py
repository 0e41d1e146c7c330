"""A NetCDF variable that is stored with no chunks, read in runs of bytes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from einquery.variables import Block
from einquery_server.archives.files import Files, Span, Stamp, Unreadable

_CHUNK_BYTES = 4 << 20  # the most that is taken for one chunk
_GAP_BYTES = 4096  # cells with less than this between them are read together


@dataclass(frozen=True)
class Runs:
    files: Files
    path: str
    stamp: Stamp
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype
    record_bytes: int | None = None  # the step of the first dimension, if other variables lie between its positions

    @property
    def strides(self) -> list[int]:
        own = [math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(self.shape))]
        return own if self.record_bytes is None else [self.record_bytes, *own[1:]]

    @property
    def chunks(self) -> tuple[int, ...]:
        return tuple(
            max(1, min(n, _CHUNK_BYTES // max(step, 1))) for n, step in zip(self.shape, self.strides, strict=True)
        )

    def read(self, block: Block) -> np.ndarray:
        shape, strides = [span.stop - span.start for span in block], self.strides
        if 0 in shape:
            return np.empty(shape, self.dtype)
        first = self.start + sum(span.start * step for span, step in zip(block, strides, strict=True))
        reaches = [(extent - 1) * step for extent, step in zip(shape, strides, strict=True)]
        inner = sum(reaches[1:]) + self.dtype.itemsize
        if not shape or strides[0] - inner < _GAP_BYTES:
            cells = self._bytes([(first, first + sum(reaches[:1]) + inner)])
            return np.ndarray(shape, self.dtype, cells, strides=strides)
        cells = self._bytes([(start, start + inner) for start in range(first, first + reaches[0] + 1, strides[0])])
        return np.ndarray(shape, self.dtype, cells, strides=[inner, *strides[1:]])

    def _bytes(self, spans: list[Span]) -> bytes:
        found = b"".join(self.files.spans(self.path, spans, self.stamp))
        if len(found) < sum(stop - start for start, stop in spans):
            raise Unreadable("it is cut off")
        return found
