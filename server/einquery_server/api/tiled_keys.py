"""A dense result as a plain Arrow stream whose key columns are not written out whole.

Keys repeat, so a column is sent as the same small tiles again and again. Those stay in the processor's cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from einquery.dense import Cells, Dense, Labels, numpy_type
from einquery_server.api import ipc_frames
from einquery_server.api.ipc_frames import Column
from einquery_server.results import Answer
from einquery_server.runtime.arrivals import Arrivals

LEAST_CELLS = 1 << 16
BATCH_CELLS = 1 << 18
TILE_CELLS = 1 << 11  # a shorter piece costs more to hand over than to write out
CYCLE_CELLS = 1 << 14  # a tile of whole cycles serves every batch, so it can be longer

_Maker = Callable[[int, int], Column]  # from a batch's first cell and the one after its last


def suits(dense: Dense) -> bool:
    if dense.present is not None or dense.num_rows < LEAST_CELLS:
        return False
    return all(map(_is_plain, dense.columns, dense.schema.types))


def length(schema: pa.Schema, dense: Dense) -> int:
    def batch_bytes(rows: int) -> int:
        sizes: list[int] = []
        for column, kind in zip(dense.columns, schema.types, strict=True):
            masked = isinstance(column, Cells) and column.valid is not None
            sizes += [-(-rows // 8) if masked else 0, rows * kind.byte_width]
        return ipc_frames.message_bytes(rows, len(schema), tuple(sizes)) if rows else 0

    cells = ipc_frames.whole_cycles(dense.shape, BATCH_CELLS)
    whole, rest = divmod(dense.num_rows, cells)
    return len(schema.serialize()) + whole * batch_bytes(cells) + batch_bytes(rest) + len(ipc_frames.END)


def stream(schema: pa.Schema, answer: Answer) -> Iterator[Any]:
    """Bytes-like pieces. A batch waits only for its own cells to arrive."""
    dense = answer.early
    makers = [
        _keys(dense, column, kind) if isinstance(column, Labels) else _values(column, kind, answer.arrivals)
        for column, kind in zip(dense.columns, schema.types, strict=True)
    ]
    cells = ipc_frames.whole_cycles(dense.shape, BATCH_CELLS)
    yield schema.serialize()
    for start in range(0, dense.num_rows, cells):
        stop = min(start + cells, dense.num_rows)
        yield from ipc_frames.message(stop - start, [make(start, stop) for make in makers])
    yield ipc_frames.END


def _is_plain(column: Labels | Cells, kind: pa.DataType) -> bool:
    if isinstance(column, Cells):
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))
    has_bytes = pa.types.is_primitive(kind) and not pa.types.is_null(kind) and not pa.types.is_boolean(kind)
    return has_bytes and not column.values.null_count


def _values(column: Cells, kind: pa.DataType, arrivals: Arrivals) -> _Maker:
    if not column.values.flags.c_contiguous:
        arrivals.wait()
    values, valid = np.ravel(column.values), None if column.valid is None else np.ravel(column.valid)

    def make(start: int, stop: int) -> Column:
        arrivals.wait_for(part := values[start:stop])
        data = [part.astype(numpy_type(kind), copy=False).view(np.uint8).data]
        if valid is None:
            return Column(0, [(), data])
        mask = valid[start:stop]
        return Column(len(mask) - int(np.count_nonzero(mask)), [[np.packbits(mask, bitorder="little").data], data])

    return make


def _keys(dense: Dense, column: Labels, kind: pa.DataType) -> _Maker:
    if column.values.type != kind:
        column = replace(column, values=column.values.cast(kind))
    run, width = math.prod(dense.shape[column.axis + 1 :]), kind.byte_width
    period = run * len(column.values)
    labels = np.frombuffer(_data(column.values), f"u{width}" if width <= 8 else f"V{width}")

    @functools.lru_cache(1)
    def by_cycles(start: int, size: int) -> Column:
        if start or size < period:
            cells = min(-(-CYCLE_CELLS // period) * period, size)
            tile = _data(dense.keys(column, slice(start, start + cells)))
        else:
            tile = memoryview(labels.repeat(run).tobytes() * -(-CYCLE_CELLS // period))
        return Column(0, [(), _repeated(tile, size * width)])

    def by_labels(start: int, stop: int) -> Column:
        runs, cells = range(start // run, (stop - 1) // run + 1), min(run // 2, 2 * TILE_CELLS)
        tiles = labels[np.arange(runs.start, runs.stop) % len(labels)].repeat(cells).view(np.uint8).data
        pieces: list[memoryview] = []
        for at, n in zip(range(0, len(tiles), cells * width), runs, strict=True):
            pieces += _repeated(
                tiles[at : at + cells * width], (min(stop, (n + 1) * run) - max(start, n * run)) * width
            )
        return Column(0, [(), pieces])

    return by_labels if run >= 2 * TILE_CELLS else lambda start, stop: by_cycles(start % period, stop - start)


def _repeated(tile: memoryview, size: int) -> list[memoryview]:
    return [tile] * (size // len(tile)) + [tile[: size % len(tile)]]


def _data(array: pa.Array) -> memoryview:
    width = array.type.byte_width
    return memoryview(array.buffers()[1]).cast("B")[array.offset * width : (array.offset + len(array)) * width]
