"""An attached table as rows, made a chunk at a time as DuckDB asks for them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.dataset

from einquery import variables
from einquery.dense import Dense, Labels
from einquery_server.archives.reading import Reading
from einquery_server.archives.tables import AttachedTable, ChunkedColumn, Place

Box = Sequence[np.ndarray]
"""For each axis, which of its labels a scan wants."""

Piece = list[np.ndarray]  # along each axis, positions that lie in one chunk of every column that is read

_BATCH_CELLS = 1 << 17
_ROW_GROUP = 122_880  # DuckDB scans a stored table of up to so many rows on one thread
_MOST_JOINED = 256  # batches; a LIMIT waits for as many chunks


class LazyRows(pyarrow.dataset.Dataset):
    """DuckDB tells a Dataset which columns it needs, and leaves some filters to it. It uses nothing else of one."""

    def __init__(self, schema: pa.Schema, batches: Callable[[list[str]], Iterator[pa.RecordBatch]]) -> None:
        self._schema, self._batches = schema, batches

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def scanner(self, columns: list[str] | None = None, filter: Any = None) -> _Scanner:
        names = self._schema.names if columns is None else columns
        schema = pa.schema(map(self._schema.field, names))
        if filter is None:
            return _Scanner(schema, self._batches(names))
        tested = [name for name in self._schema.names if name not in names and self._reads(filter, name)]
        return _Scanner(schema, (batch.filter(filter).select(names) for batch in self._batches([*names, *tested])))

    def _reads(self, condition: Any, name: str) -> bool:
        try:
            self._schema.empty_table().drop_columns([name]).filter(condition)
        except pa.ArrowInvalid:
            return True
        return False


class _Scanner(NamedTuple):
    """Arrow's own would read far ahead."""

    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]

    def to_reader(self) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(self.schema, self.batches)


def scan(
    reading: Reading, title: str, table: AttachedTable, names: Sequence[str], boxes: Sequence[Box]
) -> Iterator[pa.RecordBatch]:
    """Each row in any of the boxes, once, and perhaps other rows of the same chunks.

    DuckDB gives each batch to a thread, in no fixed order. Small ones are joined, so that equal sums of a small table
    stay equal, as they do for a stored one.
    """
    held, rows = [], 0
    for batch in _batches(reading, title, table, names, boxes):
        held.append(batch)
        if (rows := rows + batch.num_rows) >= _ROW_GROUP or len(held) == _MOST_JOINED:
            yield held[0] if len(held) == 1 else pa.concat_batches(held)
            held, rows = [], 0
    if held:
        yield pa.concat_batches(held)


def _batches(
    reading: Reading, title: str, table: AttachedTable, names: Sequence[str], boxes: Sequence[Box]
) -> Iterator[pa.RecordBatch]:
    columns = {f"{title}.{name}": table.columns[name] for name in names if name in table.columns}
    for (own, column), box in itertools.product(columns.items(), boxes):
        reading.choose(
            own, column, [_reached(edges, box[axis]) for edges, axis in zip(column.edges, column.axes, strict=True)]
        )
    pieces, *copies = itertools.tee(_pieces(table, list(columns.values()), boxes), 1 + len(columns))
    readers = [_cells(reading, *named, copy) for named, copy in zip(columns.items(), copies, strict=True)]
    for piece, *cells in zip(pieces, *readers, strict=True):
        shape = list(map(len, piece))
        for block in variables.blocks(shape, [1] * len(shape), variables.BLOCK_BYTES // _BATCH_CELLS):
            arrays = _keys(table, names, [positions[span] for positions, span in zip(piece, block, strict=True)])
            for column, own_cells in zip(columns.values(), cells, strict=True):
                arrays[column.name] = column.to_arrow(_flat(own_cells, column.axes, block))
            yield pa.record_batch([arrays[name] for name in names], pa.schema(map(table.schema.field, names)))


def _reached(edges: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The spans between edges in which any position passes."""
    return np.flatnonzero(np.diff(np.append(0, mask.cumsum())[edges]))


def _pieces(table: AttachedTable, columns: Sequence[ChunkedColumn], boxes: Sequence[Box]) -> Iterator[Piece]:
    cuts = [np.arange(extent + 1) % max(extent, 1) == 0 for extent in table.shape]
    for column in columns:
        for axis, own in zip(column.axes, column.edges, strict=True):
            cuts[axis][own] = True
    edges = list(map(np.flatnonzero, cuts))
    reached = [[dict.fromkeys(_reached(*pair).tolist()) for pair in zip(edges, box, strict=True)] for box in boxes]
    for number, own_places in enumerate(reached):
        for place in itertools.product(*own_places):
            sharing = [n for n, each in enumerate(reached) if all(map(dict.__contains__, each, place))]
            if sharing[0] == number:
                spans = [slice(own[at], own[at + 1]) for own, at in zip(edges, place, strict=True)]
                yield [
                    span.start + np.logical_or.reduce([boxes[n][axis][span] for n in sharing]).nonzero()[0]
                    for axis, span in enumerate(spans)
                ]


def _cells(reading: Reading, title: str, column: ChunkedColumn, pieces: Iterator[Piece]) -> Iterator[np.ndarray]:
    """Those of each piece, over the column's own dimensions."""

    def place_of(piece: Piece) -> Place:
        return tuple(int(column.places(n, piece[axis][0])) for n, axis in enumerate(column.axes))

    ahead, pieces = itertools.tee(pieces)
    places = (place for place, _ in itertools.groupby(ahead, place_of))
    chunks = reading.chunks(title, column, places, as_floats=column.dtype.kind == "f", eager=False)
    for (place, group), chunk in zip(itertools.groupby(pieces, place_of), chunks, strict=True):
        for piece in group:
            cells = chunk.cells
            for number, (axis, span) in enumerate(zip(column.axes, column.block(place), strict=True)):
                if len(piece[axis]) < cells.shape[number]:
                    cells = cells.take(piece[axis] - span.start, number)
            yield cells


def _keys(table: AttachedTable, names: Sequence[str], piece: Piece) -> dict[str, pa.Array]:
    grid = Dense(pa.schema([]), tuple(map(len, piece)), ())
    return {
        dim: grid.keys(Labels(axis, table.labels[dim].take(piece[axis])), slice(0, grid.num_rows))
        for axis, dim in enumerate(table.dims)
        if dim in names
    }


def _flat(cells: np.ndarray, axes: Sequence[int], block: variables.Block) -> np.ndarray:
    """A block's cells in the order of its rows. A column is repeated along the axes that it lacks."""
    cells = cells[tuple(block[axis] for axis in axes)].transpose(np.argsort(axes)) if axes else cells
    for axis, span in enumerate(block):
        if axis not in axes:
            cells = np.expand_dims(cells, axis).repeat(span.stop - span.start, axis)
    return cells.reshape(-1)
