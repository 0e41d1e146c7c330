"""Reductions over segments on a GPU, in rounds. No thread takes more than one piece, however long a row is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.cuda.words import on_device
from einquery_kernels.formula import IDENTITY, Formula, Reduction
from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.sample.program import COMBINING, Family, launch_over
from einquery_kernels.ops.sample.sizes import THREADS
from einquery_kernels.ops.segment_reduce.sizes import PIECE, TILE, TILE_BYTES
from einquery_kernels.segments import Indexed, Level, Segments

_SIGNATURE = "i64 " * 9 + "i32"
TILES = Family.of("segment_tiles", "segment_reduce.cute.pieces", _SIGNATURE, tiled=True)
COLUMNS = Family.of("segment_columns", "segment_reduce.cute.pieces", _SIGNATURE, tiled=False)
VARIANTS = (*TILES, *COLUMNS)

_ENOUGH_COLUMNS = 4  # float64 cells, which fill a sector of memory


@dataclass(frozen=True, eq=False)
class Round:
    """A level's arrays in one table: its tiles, its starts, and its targets if it has any."""

    words: np.ndarray
    tiles: int
    pieces: int
    has_targets: bool
    unfinished: int

    @classmethod
    def of(cls, level: Level) -> Round:
        """A tile has the pieces that start in a window of entries, and no more pieces than entries fit in it."""
        starts, pieces = level.starts, len(level.starts) - 1
        windows = starts[:-1] // (TILE - PIECE)
        opens = np.ones(pieces + 1, bool)
        opens[1:-1] = windows[1:] != windows[:-1]
        opens[::TILE] = True
        firsts = np.flatnonzero(opens)
        tiles = np.stack([firsts, starts[firsts]], 1).ravel()
        words = np.concatenate([tiles, starts, *([] if level.targets is None else [level.targets])], dtype=np.int32)
        return cls(words, len(firsts) - 1, pieces, level.targets is not None, level.unfinished)


def segment_reduce(
    device: CudaDevice, reduction: Reduction, formula: Formula, inputs: Sequence[Indexed], axis: int, segments: Segments
) -> Computed:
    own = inputs[0].view.shape
    shape = (*own[:axis], segments.rows, *own[axis + 1 :])
    out = device.empty(math.prod(shape), np.float64)
    if not out.size:
        return Computed(View(out, row_major(shape)), "empty")
    if Round not in segments.derived:
        segments.derived[Round] = [Round.of(level) for level in segments.levels(PIECE)]
    kernel = run_rounds(device, segments.derived[Round], reduction, formula, inputs, axis, out, shape)
    return Computed(View(out, row_major(shape)), kernel)


def run_rounds(
    device: CudaDevice,
    rounds: Sequence[Round],
    reduction: Reduction,
    formula: Formula,
    inputs: Sequence[Indexed],
    axis: int,
    out: DeviceBuffer,
    shape: tuple[int, ...],
) -> str:
    """Gives the name of the first round's kernel."""
    rows, trailing, kernels = shape[axis], math.prod(shape[axis + 1 :]), list[str]()
    columns = out.size // rows
    for each in rounds:
        words, partials = on_device(device, each), device.empty(each.unfinished * columns, np.float64)
        starts = words.pointer + 8 * (each.tiles + 1)
        targets = starts + 4 * (each.pieces + 1) if each.has_targets else 0
        if (columns if kernels else trailing) < _ENOUGH_COLUMNS:
            family, threads, shared = TILES, 32 * each.tiles * columns, THREADS // 32 * TILE_BYTES
        else:
            family, threads, shared = COLUMNS, each.pieces * columns, 0
        pointers = out.pointer, partials.pointer, starts, targets, words.pointer
        arguments = *pointers, threads, columns, trailing, rows, COMBINING[reduction]
        kernels.append(launch_over(device, family, threads, arguments, formula, inputs, axis, shared=shared))
        formula, inputs, axis = IDENTITY, [Indexed(View(partials, row_major((each.unfinished, columns))))], 0
    return kernels[0] if kernels else ""
