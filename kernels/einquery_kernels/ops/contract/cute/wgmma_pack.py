"""Repack any view as rows that run along K, in the form that a wgmma kernel reads.

A block reads a square of cells through offset tables, in whichever direction is contiguous, and turns it in shared
memory. The targets are:

- "copy": 16-bit cells as they are.
- "bf16": floats rounded to bfloat16.
- "int8": the low byte of an integer.
- "peak": nothing but each row's largest magnitude, which "split" needs first.
- "split": each row scaled by a power of two, as float16 high and low parts. Cells too small for that are counted.
"""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Float64, Int32, Int64, cute

from einquery_kernels.ops.contract.cute import hopper_ptx as hw
from einquery_kernels.ops.contract.wgmma.geometry import LOW_SHIFT, PACK_TILE, SPLIT_RUN

_THREADS = 256
_CELLS = PACK_TILE * PACK_TILE // _THREADS
_PITCH = 4 * (PACK_TILE + 1)

_PEAK_EXPONENT = 14  # a row's peak is scaled into [2**14, 2**15), the last binade that cannot round to infinity
_MAX_SCALE = 63  # so that the product of two scales is a normal float32
_TINY = 2.0**-13  # under this, the two parts hold fewer than 23 bits


class Job(NamedTuple):
    source: Any
    tables: Any  # the byte offsets of the rows, each row's place in the target, and the byte offsets along K
    target: Any
    ranges: Any  # for each row of the target, its peak's bits and its count of tiny cells
    rows: Any
    depth: Any
    padded_depth: Any  # zeros fill each row up to this, a multiple of 32
    along_k: Any  # whether the source's neighbours lie along K


def scale_exponent(peak: Any) -> Any:
    """The power of two by which a row is multiplied, from the bits of its largest magnitude."""
    return cutlass.max(cutlass.min(_PEAK_EXPONENT + 127 - (peak >> 23), _MAX_SCALE), -_MAX_SCALE)


def make(source: str, target: str) -> Any:
    @cute.jit
    def entry(
        cells: Int64,
        tables: Int64,
        packed: Int64,
        ranges: Int64,
        rows: Int32,
        depth: Int32,
        padded_depth: Int32,
        along_k: Int32,
        stream: CUstream,
    ) -> None:
        job = Job(cells, tables, packed, ranges, rows, depth, padded_depth, along_k)
        blocks = _tiles(rows) * _tiles(padded_depth)
        _pack(source, target, job).launch(
            grid=(blocks, 1, 1), block=(_THREADS, 1, 1), smem=PACK_TILE * _PITCH, min_blocks_per_mp=4, stream=stream
        )

    return entry


def _tiles(extent: Any) -> Any:
    return (extent + PACK_TILE - 1) // PACK_TILE


@cute.kernel
def _pack(source: cutlass.Constexpr, target: cutlass.Constexpr, job: Job) -> None:
    _pack_tile(source, target, job)


def _pack_tile(source: str, target: str, job: Job) -> None:
    shared = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 16).toint())
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    if target == "peak":  # run backwards, so that what the split reads first is still in L2
        block = cute.arch.grid_dim()[0] - 1 - block
    along_k = job.along_k != 0
    row_tiles, k_tiles = _tiles(job.rows), _tiles(job.padded_depth)
    first_row = hw.choose(along_k, block // k_tiles, block % row_tiles) * PACK_TILE
    first_k = hw.choose(along_k, block % k_tiles, block // row_tiles) * PACK_TILE
    table_bytes = Int64(row_tiles) * (PACK_TILE * 8)
    row_table, k_table = job.tables + Int64(first_row) * 8, job.tables + 2 * table_bytes + Int64(first_k) * 8
    row, quarter = thread // 4, thread % 4
    place = hw.load("global.nc", row_table + table_bytes + row * 8, Int64)

    fast, slow = thread % PACK_TILE, thread // PACK_TILE * _CELLS
    line = job.source + hw.load("global.nc", hw.choose(along_k, k_table, row_table) + fast * 8, Int64)
    slow_table = hw.choose(along_k, row_table, k_table) + slow * 8
    offsets = [x for i in range(0, _CELLS, 2) for x in hw.load("global.nc", slow_table + i * 8, Int64, 2)]
    loaded = [_read(source, line + offset) for offset in offsets]
    peak = hw.load("global", job.ranges + place * 8, Int32) if target == "split" else None
    fast_step, slow_step = hw.choose(along_k, Int32(4), _PITCH), hw.choose(along_k, Int32(_PITCH), 4)
    for i, cell in enumerate(loaded):
        hw.store("shared", shared + fast * fast_step + (slow + i) * slow_step, _word(source, target, cell))
    cute.arch.sync_threads()

    inside = first_row + row < job.rows
    runs = [(16 * quarter, 16)] if target == "int8" else [(8 * quarter, 8), (32 + 8 * quarter, 8)]
    summary = Int32(0)
    for start, length in runs:
        k = first_k + start
        words = [hw.load("shared", shared + row * _PITCH + (start + i) * 4, Int32) for i in range(length)]
        words = [hw.choose(job.depth - k > i, word, 0) for i, word in enumerate(words)]
        cell, wanted = place * job.padded_depth + k, inside & (k < job.padded_depth)
        if target == "peak":
            for word in words:
                summary = cutlass.max(summary, word & 0x7FFFFFFF)
        elif target == "split":
            summary += _write_split(job.target + 4 * cell - 2 * (k % SPLIT_RUN), words, peak, wanted)
        else:
            hw.store("global", job.target + cell * (16 // length), *_narrowed(target, words), when=wanted)
    if target == "peak":
        for distance in (1, 2):
            summary = cutlass.max(summary, cute.arch.shuffle_sync_bfly(summary, distance))
        hw.ptx("@$2 red.global.max.s32 [$0], $1;", job.ranges + place * 8, summary, inside & (quarter == 0))
    elif target == "split":
        hw.ptx("@$2 red.global.add.s32 [$0], $1;", job.ranges + place * 8 + 4, summary, inside & (summary > 0))


def _read(source: str, address: Any) -> Any:
    if source == "f64":
        return hw.load("global.nc", address, Float64)
    width = {"int": "u8", "f16": "u16", "bf16": "u16", "f32": "b32"}[source]
    return hw.ptx(f"ld.global.nc.{width} $0, [$1];", address, returns=[Int32])


def _word(source: str, target: str, cell: Any) -> Any:
    """A cell as 32 bits: those of a float32, unless it is only to be moved."""
    if target in ("copy", "int8") or source == "f32":
        return cell
    if source == "f64":
        bits = Float32(cell).bitcast(Int32)
        # A value that underflows float32 must still count as tiny, not as an exact zero.
        return hw.choose(((bits << 1) == 0) & (cell != 0.0), bits | 1, bits)
    return cell << 16 if source == "bf16" else _halves(cell)[0].bitcast(Int32)


def _halves(word: Any) -> Any:
    text = "{ .reg .b16 x, y; mov.b32 {x, y}, $2; cvt.f32.f16 $0, x; cvt.f32.f16 $1, y; }"
    return hw.ptx(text, word, returns=[Float32, Float32], pure=True)


def _narrowed(target: str, words: list[Any]) -> list[Any]:
    if target == "int8":
        words = [low | (high << 8) for low, high in zip(words[::2], words[1::2], strict=True)]
    pairs = zip(words[::2], words[1::2], strict=True)
    if target == "bf16":
        return [hw.pair("bf16", hw.as_float(first), hw.as_float(second)) for first, second in pairs]
    return [low | (high << 16) for low, high in pairs]


def _write_split(address: Any, words: list[Any], peak: Any, wanted: Any) -> Any:
    """Returns how many of the cells were tiny."""
    exponent = scale_exponent(peak)
    scale, least = hw.power_of_two(exponent), hw.power_of_two(-exponent) * _TINY
    cells = [hw.as_float(word) for word in words]
    highs, lows = [], []
    for first, second in zip(cells[::2], cells[1::2], strict=True):
        scaled = (first * scale, second * scale)
        highs.append(hw.pair("f16", *scaled))
        rests = [(x - high) * 2.0**LOW_SHIFT for x, high in zip(scaled, _halves(highs[-1]), strict=True)]
        lows.append(hw.pair("f16", *rests))
    hw.store("global", address, *highs, when=wanted)
    hw.store("global", address + 2 * SPLIT_RUN, *lows, when=wanted)
    return sum(Int32((cell != 0.0) & (hw.magnitude(cell) < least)) for cell in cells)
