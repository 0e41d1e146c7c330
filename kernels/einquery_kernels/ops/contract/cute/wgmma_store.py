"""How a warp writes its 16 rows of a wgmma tile.

Register i of a lane holds row `lane // 4 + 8 * (i // 2 % 2)` and column `8 * (i // 4) + 2 * (lane % 4) + i % 2`.
Both ways pass through `STAGING_BYTES` of shared memory that belong to the warp alone.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Float64, Int16, Int32, Int64, cute

from einquery_kernels.ops.contract.cute import hopper_ptx as hw
from einquery_kernels.ops.contract.cute.wgmma_pack import scale_exponent
from einquery_kernels.ops.contract.wgmma.geometry import BOX_BYTES, STORE_16, STORE_32, STORE_ROWS

STAGING_BYTES = 2 * STORE_ROWS * BOX_BYTES

_PITCH = 160  # bytes in a staged row of 32 values, padded so that eight-byte writes meet no bank twice
_ROW_RECORDS = STORE_ROWS * _PITCH

# In scaled units, an element too small for float16 moves a sum by at most 2**-20. That is within float32's
# rounding of any sum that is at least this large.
_SAFE_SUM = 8.0


class Line(NamedTuple):
    """A row or a column of the result."""

    offset: Any  # in elements, and negative for padding
    scale: Any  # split only: undoes the scaling of the operand's row
    floor: Any  # split only: this line's share of the least sum that can be trusted


def read_line(offsets: Any, position: Any, ranges: Any = None, row: Any = None) -> Line:
    """`ranges` holds the (peak, count of tiny elements) of each row of a split operand."""
    offset = hw.load("global.nc", offsets + Int64(position) * 8, Int64)
    if ranges is None:
        return Line(offset, Float32(1), Float32(0))
    peak, tiny = hw.load("global", ranges + row * 8, Int32, 2)
    return Line(offset, hw.power_of_two(-scale_exponent(peak)), Float32(tiny) * _SAFE_SUM)


def round_to_pairs(total: Any, element: str, pairs: Any) -> None:
    for i in range(cute.size(pairs)):
        pairs[i] = hw.pair(element, total[2 * i], total[2 * i + 1])


@cute.jit
def store_by_tma(pairs: Any, box: cutlass.Constexpr, staging: Any, out_map: Any, position: Any) -> None:
    """Hand one box of rounded values to TMA, which clips it to the result."""
    lane = cute.arch.lane_idx()
    buffer = staging + box % 2 * (STAGING_BYTES // 2)
    cute.arch.cp_async_bulk_wait_group(1, read=True)
    cute.arch.sync_warp()
    for quarter in cutlass.range_constexpr(4):
        swizzled = (2 * quarter + lane // 16) ^ (lane % 8)
        registers = [pairs[16 * box + 4 * quarter + i] for i in (0, 1, 2, 3)]
        hw.store_matrices(buffer + lane % 16 * BOX_BYTES + swizzled * 16, registers)
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()
    if lane == 0:
        hw.store_box(out_map, position, buffer)


@cute.jit
def store_by_table(
    total: Any, arithmetic: cutlass.Constexpr, staging: Any, out: Any, base: Any, row: Line, columns: Any, store: Any
) -> Any:
    """Write to `out[base + row + column]`, 32 columns of a row at a time. Returns whether every sum can be trusted.

    A lane brings row `lane % 16`, and in `columns[j]` column `32 * j + lane`.
    """
    lane = cute.arch.lane_idx()
    trusted = Boolean(True)
    record = (Int32(row.offset), Int32(row.offset >> 32), row.scale.bitcast(Int32), row.floor.bitcast(Int32))
    hw.store("shared", staging + _ROW_RECORDS + lane % 16 * 16, *record, when=lane < 16)
    corner = staging + lane // 4 * _PITCH + lane % 4 * 8
    for run in cutlass.range_constexpr(len(columns)):
        for i in cutlass.range_constexpr(8):
            first = 16 * run + 2 * i
            hw.store("shared", corner + i % 2 * 8 * _PITCH + i // 2 * 32, total[first], total[first + 1])
        cute.arch.sync_warp()
        column = columns[run]
        if cutlass.const_expr(arithmetic == "int8"):
            _store_run(arithmetic, 8, staging, out, base, column)
        elif store == STORE_32:
            trusted &= _store_run(arithmetic, 4, staging, out, base, column)
        elif cutlass.const_expr(arithmetic == "split"):
            trusted &= _store_run(arithmetic, 8, staging, out, base, column)
        elif store == STORE_16:
            _store_run(arithmetic, 2, staging, out, base, column)
        else:
            _store_run(arithmetic, 8, staging, out, base, column)
        cute.arch.sync_warp()
    return trusted


@cute.jit
def _store_run(
    arithmetic: cutlass.Constexpr, itemsize: cutlass.Constexpr, staging: Any, out: Any, base: Any, column: Line
) -> Any:
    trusted = Boolean(True)
    for first in cutlass.range(0, STORE_ROWS, 8, unroll=1):
        trusted &= _store_rows(arithmetic, itemsize, staging, out + (base + column.offset) * itemsize, column, first)
    return trusted


def _store_rows(arithmetic: str, itemsize: int, staging: Any, target: Any, column: Line, first: Any) -> Any:
    kind = Int32 if arithmetic == "int8" else Float32
    source = staging + first * _PITCH + cute.arch.lane_idx() * 4
    values = [hw.load("shared", source + i * _PITCH, kind) for i in range(8)]
    records = [hw.load("shared", staging + _ROW_RECORDS + (first + i) * 16, Int64, 2) for i in range(8)]
    trusted = Boolean(True)
    for value, (offset, factors) in zip(values, records, strict=True):
        inside = (offset >= 0) & (column.offset >= 0)
        if arithmetic == "split":
            large_enough = hw.magnitude(value) >= hw.as_float(factors >> 32) + column.floor
            value = value * (hw.as_float(factors) * column.scale)
            trusted &= (large_enough & (hw.magnitude(value) < float("inf"))) | ~inside
        if itemsize == 8:
            value = Int64(value) if arithmetic == "int8" else Float64(value)
        elif itemsize == 2:
            value = Int16(hw.pair(arithmetic, value, value))
        hw.store("global", target + offset * itemsize, value, when=inside)
    return trusted
