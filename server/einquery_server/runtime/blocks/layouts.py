"""The layouts of blocks: dividing a mode, packing a block's cells, and finding them among another step's blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensor_layouts

from einquery_kernels.layout import Mode, Strided, Tabled
from einquery_kernels.segments import Segments, flat_stride


class Cells(NamedTuple):
    """A view, less its buffer."""

    modes: tuple[Mode, ...]
    offset: int


def divide(mode: Mode, size: int) -> list[tuple[Mode, int]]:
    """A mode's blocks, each with its offset: CuTe's logical division by `size`. The last block may be shorter.

    A block that cuts across the mode's nesting has no strides, and becomes a table.

    >>> divide(Strided((2, 3), (1, 10)), 4)
    [(Strided(shape=(2, 2), stride=(1, 10)), 0), (Strided(shape=(2,), stride=(1,)), 20)]
    """
    if size >= mode.extent:
        return [(mode, 0)]
    if isinstance(mode, Strided) and (blocks := _divide_strided(mode, size)):
        return blocks
    offsets = mode.offsets()
    return [(Tabled(offsets[at : at + size] - offsets[at]), int(offsets[at])) for at in range(0, mode.extent, size)]


def divide_entries(mode: Mode, rows: Segments, size: int) -> list[tuple[Mode, int]]:
    """The blocks of a mode along entries that go with blocks of `size` rows."""
    stride, starts = flat_stride(mode), [*rows.starts[:-1:size].tolist(), rows.entries]
    return [(Strided((stop - start,), (stride,)), start * stride) for start, stop in itertools.pairwise(starts)]


def _divide_strided(mode: Strided, size: int) -> list[tuple[Mode, int]] | None:
    layout = tensor_layouts.coalesce(tensor_layouts.Layout(mode.shape, mode.stride))
    count, remainder = divmod(mode.extent, size)
    try:
        divided = tensor_layouts.logical_divide(layout, tensor_layouts.Layout(size, 1))
        last = tensor_layouts.compose(layout, tensor_layouts.Layout(remainder or size, 1))
    except tensor_layouts.LayoutError:
        return None
    tile, rest = (_strided(shape, stride) for shape, stride in zip(divided.shape, divided.stride, strict=True))
    starts = rest.offsets().tolist()
    blocks: list[tuple[Mode, int]] = [(tile, start) for start in starts[:count]]
    return [*blocks, (_strided(last.shape, last.stride), starts[count])] if remainder else blocks


def _strided(shape: int | tuple[int, ...], stride: int | tuple[int, ...]) -> Strided:
    return Strided(*(part if isinstance(part, tuple) else (part,) for part in (shape, stride)))


@dataclass(frozen=True)
class Window:
    """Some cells of a flat array, in the order that they are packed: by each table, then by each run.

    Equal windows hold the same cells, so this is the key that a resident block is found by.
    """

    offset: int
    runs: tuple[tuple[int, int], ...]  # (extent, stride), slowest first
    tables: tuple[bytes, ...] = ()  # of int64 offsets

    @property
    def size(self) -> int:
        return math.prod(len(table) // 8 for table in self.tables) * math.prod(extent for extent, _ in self.runs)

    @property
    def modes(self) -> tuple[Mode, ...]:
        tables = (Tabled(np.frombuffer(table, np.int64)) for table in self.tables)
        return (*tables, *(Strided((extent,), (stride,)) for extent, stride in self.runs))

    def of(self, data: np.ndarray) -> np.ndarray:
        """The cells, to be read in C order. Without tables, this is a view and copies nothing."""
        tables = [np.frombuffer(table, np.int64) for table in self.tables]
        runs = [*((int(np.ptp(table)) + 1, 1) for table in tables), *self.runs]
        first = data[self.offset + sum(int(table.min()) for table in tables) :]
        strides = [stride * data.itemsize for _, stride in runs]
        bits = first.view(f"u{data.itemsize}")  # the array interface has no name for bfloat16
        cells = np.lib.stride_tricks.as_strided(bits, [extent for extent, _ in runs], strides, writeable=False)
        return (cells[np.ix_(*(table - table.min() for table in tables))] if tables else cells).view(data.dtype)


def pack(cells: Cells, size: int) -> tuple[Window | None, Cells]:
    """What to copy out of a buffer of `size` elements, or None for all of it, and where the cells then lie.

    The copy keeps the buffer's order, so it never transposes, and it holds a broadcast cell once.

    >>> pack(Cells((Strided((2,), (1,)), Strided((3,), (10,))), 4), 100)[0]
    Window(offset=4, runs=((3, 10), (2, 1)), tables=())
    """
    modes, offset = cells
    if any(not mode.extent for mode in modes):
        return Window(0, ((0, 1),)), Cells(modes, 0)
    tabled = [(number, mode.table) for number, mode in enumerate(modes) if isinstance(mode, Tabled)]
    leaves = [
        (extent, stride, number, depth)
        for number, mode in enumerate(modes)
        if isinstance(mode, Strided)
        for depth, (extent, stride) in enumerate(zip(mode.shape, mode.stride, strict=True))
        if extent > 1 and stride
    ]
    leaves.sort(key=lambda leaf: -abs(leaf[1]))
    reaches = [(extent - 1) * stride for extent, stride, _, _ in leaves]
    low = offset + sum(min(0, reach) for reach in reaches) + sum(int(table.min()) for _, table in tabled)
    high = offset + sum(max(0, reach) for reach in reaches) + sum(int(table.max()) for _, table in tabled)
    span = high - low + 1
    if span <= math.prod(leaf[0] for leaf in leaves) * math.prod(len(table) for _, table in tabled):
        return None if span == size else Window(low, ((span, 1),)), Cells(modes, offset - low)
    shapes = [mode.shape if isinstance(mode, Strided) else (mode.extent,) for mode in modes]
    strides, packed = [[0] * len(shape) for shape in shapes], 1
    for _, _, number, depth in reversed([*((0, 0, number, 0) for number, _ in tabled), *leaves]):
        strides[number][depth] = packed
        packed *= shapes[number][depth]
    tables = tuple(table.astype(np.int64, copy=False).tobytes() for _, table in tabled)
    local = tuple(Strided(shape, tuple(stride)) for shape, stride in zip(shapes, strides, strict=True))
    return Window(offset, tuple(leaf[:2] for leaf in leaves), tables), Cells(local, 0)


def locate(cells: Cells, shape: Sequence[int], sizes: Sequence[int]) -> tuple[tuple[int, ...], Cells] | None:
    """The one block of a row-major array that holds all these cells, if any does, and where they lie in it.

    >>> locate(Cells((Strided((2,), (6,)),), 17), (4, 6), (2, 4))
    ((1, 1), Cells(modes=(Strided(shape=(2,), stride=(2,)),), offset=1))
    """
    if all(size >= extent for size, extent in zip(sizes, shape, strict=True)):
        return (0,) * len(shape), cells
    modes = [mode for mode in cells.modes if isinstance(mode, Strided) and mode.extent]
    if len(modes) < len(cells.modes):
        return None
    pitches = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    first = [cells.offset // pitch % extent for pitch, extent in zip(pitches, shape, strict=True)]
    block = tuple(position // size for position, size in zip(first, sizes, strict=True))
    own = [min(size, extent - at * size) for at, size, extent in zip(block, sizes, shape, strict=True)]
    own_pitches = [math.prod(own[axis + 1 :]) for axis in range(len(own))]
    low = [position % size for position, size in zip(first, sizes, strict=True)]
    high, offset = list(low), sum(position * pitch for position, pitch in zip(low, own_pitches, strict=True))
    local = []
    for mode in modes:
        strides = [0] * len(mode.shape)
        for depth, (extent, stride) in enumerate(zip(mode.shape, mode.stride, strict=True)):
            if extent > 1 and stride:
                axis = next(axis for axis, pitch in enumerate(pitches) if pitch <= abs(stride))
                steps, between = divmod(stride, pitches[axis])
                (high if steps > 0 else low)[axis] += steps * (extent - 1)
                if between or low[axis] < 0 or high[axis] >= own[axis]:
                    return None
                strides[depth] = steps * own_pitches[axis]
        local.append(Strided(mode.shape, tuple(strides)))
    return block, Cells(tuple(local), offset)
