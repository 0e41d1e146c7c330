"""The layout of a table that is too sparse for a grid: one compressed axis of entries, and perhaps dense axes after it.

Each sparse key is a column of 32-bit codes along the compressed axis, as in the COO format. The entries stay in the
order of the rows, so a value column is read as it is stored. Plans sort them as they need, in `graph/structure.py`.
"""

from __future__ import annotations

from collections.abc import Mapping, Set

import numpy as np
import pyarrow as pa

from einquery_kernels.layout import row_major
from einquery_kernels.segments import MOST_ENTRIES
from einquery_server import memory
from einquery_server.tensor.grid import Grid, Key, TooLarge, Values
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.placement import Placement
from einquery_server.tensor.scatter import Coded, cell_count, cell_offsets, place, scattered_grid
from einquery_server.tensor.source import encode

_SMALL_GRID = 1 << 16  # cells; any table may have so many
_CELL_COST = 1 / 32  # of a grid's cell beside an entry, in a product. Entries are gathered, and use no tensor cores
_PADDING = 1.5  # rows that share their keys unevenly are padded to at most this many times their number
_MOST_DENSE_LABELS = 1 << 14
_LEAST_FILL = 0.75  # of the dense axes


def most_cells(rows: int) -> int:
    """The largest grid that costs less than a compressed axis would."""
    return max(_SMALL_GRID, int(rows / _CELL_COST))


def cheaper_grid(
    name: str, rows: int, wanted: Mapping[str, Coded], optional: Mapping[str, Coded], max_cells: int, floats: Set[str]
) -> Grid:
    """A dense grid, or else a compressed one. Optional keys that are `floats` stay values in that."""
    try:
        most_padded = max(_SMALL_GRID, int(rows * _PADDING))
        return scattered_grid(name, rows, wanted, optional, min(max_cells, most_cells(rows)), False, most_padded)
    except TooLarge:
        return _compressed_grid(name, rows, {**wanted, **{key: optional[key] for key in optional if key not in floats}})


def _compressed_grid(name: str, rows: int, keys: Mapping[str, Coded]) -> Grid:
    if rows > MOST_ENTRIES:
        raise TooLarge(name, list(keys), rows, cell_count(list(keys.values())))
    dense = {key: coded for key, coded in keys.items() if len(keys) > 2 and _is_dense(key, keys)}
    sparse = {key: coded for key, coded in keys.items() if key not in dense}
    found = _with_dense_axes(name, rows, sparse, dense) if dense and sparse else None
    grid, firsts = found or (Grid(rows, row_major([rows]), {}, in_row_order=True), slice(None))
    grid.is_compressed = True
    for key, coded in keys.items():
        if key not in grid.keys:
            memory.expect(4 * grid.shape[0], f"loading {name}.{key}")
            codes = Tensor(coded.codes[firsts].astype(np.int32) if found else _int32(coded), row_major(grid.shape[:1]))
            grid.values[key] = Values(codes, dictionary=coded.labels, is_key=True)
    return grid


def _int32(coded: Coded) -> np.ndarray:
    return coded.codes.view(np.int32) if coded.codes.dtype == np.uint32 else coded.codes.astype(np.int32, copy=False)


def _is_dense(key: str, keys: Mapping[str, Coded]) -> bool:
    """Whether the rows with a key's first label have much the same other keys as those with its last."""
    codes, count = keys[key].codes, len(keys[key].labels)
    if not 1 < count <= _MOST_DENSE_LABELS:
        return False
    memory.expect(len(codes) + 64 * len(codes) // count, "comparing keys")
    hashes = []
    for label in (0, count - 1):
        rows = np.flatnonzero(codes == label)
        if len(rows) * count < _LEAST_FILL * len(codes) or len(rows) * count * _LEAST_FILL > len(codes):
            return False
        hashes.append(np.zeros(len(rows), np.int64))
        for other in (coded for name, coded in keys.items() if name != key):
            hashes[-1] = hashes[-1] * (len(other.labels) | 1) + other.codes[rows]
    return bool(np.isin(hashes[0], hashes[1], kind="sort").mean() >= _LEAST_FILL)


def _with_dense_axes(
    name: str, rows: int, sparse: Mapping[str, Coded], dense: Mapping[str, Coded]
) -> tuple[Grid, np.ndarray] | None:
    """The grid and a row of each entry, unless rows repeat or leave too many of its cells empty."""
    memory.expect(32 * rows, "placing rows in a grid")
    entries, count = np.zeros(rows, np.int32), 1
    for coded in sparse.values():
        entries, distinct = encode(pa.array(np.multiply(entries, len(coded.labels), dtype=np.int64) + coded.codes))
        count = len(distinct)
    axes = list(dense.values())
    if not rows <= (cells := count * cell_count(axes)) <= rows / _LEAST_FILL:
        return None
    offsets = np.multiply(entries, cell_count(axes), dtype=np.int64) + cell_offsets(axes, rows)
    present = place(np.broadcast_to(True, rows), offsets, cells)
    if np.count_nonzero(present) < rows:
        return None
    modes, ascending = row_major([count, *(len(axis.labels) for axis in axes)]), bool((np.diff(offsets) > 0).all())
    keys = {key: Key(number, coded.labels) for number, (key, coded) in enumerate(dense.items(), 1)}
    mask = None if cells == rows else Tensor(present, modes, name)
    grid = Grid(rows, modes, keys, None if ascending and mask is None else Placement(offsets), mask, ascending)
    return grid, place(np.arange(rows), entries, count)
