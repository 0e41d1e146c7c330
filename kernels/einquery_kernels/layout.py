"""Views of flat buffers: where each cell of a tensor lives."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Buffer(Protocol):
    """Flat, immutable memory on one device. It is freed when the last reference to it goes."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def size(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class Strided:
    """One axis as a CuTe mode. A position is split over `shape`, first entry fastest.

    Strides count elements, and may be negative or zero.

    >>> Strided((2, 3), (1, 10)).offsets().tolist()
    [0, 1, 10, 11, 20, 21]
    """

    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @functools.cached_property
    def extent(self) -> int:
        return math.prod(self.shape)

    def offsets(self) -> np.ndarray:
        table = np.zeros(1, np.int64)
        for extent, stride in zip(self.shape, self.stride, strict=True):
            table = np.add.outer(np.arange(extent, dtype=np.int64) * stride, table).ravel()
        return table

    def offsets_at(self, positions: np.ndarray) -> np.ndarray:
        if len(self.stride) == 1:
            return np.asarray(np.multiply(positions, self.stride[0], dtype=np.int64))
        total, rest = np.zeros(positions.shape, np.int64), positions.astype(np.int64)
        for extent, stride in zip(self.shape, self.stride, strict=True):
            rest, digit = np.divmod(rest, max(extent, 1))
            total += digit * stride
        return total


@dataclass(frozen=True, eq=False)
class Tabled:
    """One axis whose offsets follow no stride. Hashed by identity, so a backend may cache its device copy."""

    table: np.ndarray

    @property
    def extent(self) -> int:
        return len(self.table)

    def offsets(self) -> np.ndarray:
        return self.table

    def offsets_at(self, positions: np.ndarray) -> np.ndarray:
        return self.table[positions]


Mode = Strided | Tabled


@dataclass(frozen=True)
class View:
    """The cell at positions (p, q, ...) is `buffer[offset + modes[0](p) + modes[1](q) + ...]`."""

    buffer: Buffer
    modes: tuple[Mode, ...]
    offset: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([mode.extent for mode in self.modes])

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype


def is_broadcast(mode: Mode) -> bool:
    """Whether every position is known to have the offset 0."""
    return isinstance(mode, Strided) and (mode.extent == 1 or not any(mode.stride))


def is_compact(view: View) -> bool:
    """Whether a view is one row-major run of its buffer."""
    expected = 1
    for mode in reversed(view.modes):
        if not isinstance(mode, Strided):
            return 0 in view.shape
        for extent, stride in zip(mode.shape, mode.stride, strict=True):
            if extent != 1 and stride != expected:
                return 0 in view.shape
            expected *= extent
    return True


def require_compact(view: View) -> None:
    if not is_compact(view):
        raise ValueError(f"a view with the modes {view.modes} must be copied before it can leave its device")


def row_major(shape: Sequence[int]) -> tuple[Strided, ...]:
    """The modes of a compact array whose last axis is fastest."""
    return _row_major(*map(int, shape))


@functools.lru_cache(1024)
def _row_major(*shape: int) -> tuple[Strided, ...]:
    return tuple(Strided((extent,), (math.prod(shape[axis + 1 :]),)) for axis, extent in enumerate(shape))
