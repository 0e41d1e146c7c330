"""Place rows that follow no pattern into a row-major grid, with a mask for the cells that no row reaches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from einquery_kernels.layout import row_major
from einquery_server import memory
from einquery_server.tensor.grid import Grid, Key, Labels, TooLarge
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.host import Raw, blocks, from_numbers
from einquery_server.tensor.placement import Placement
from einquery_server.tensor.source import encode

_SAMPLE = 1 << 16  # rows
_MOST_KEYS_SEARCHED = 8
_OPTIONAL_GROWTH = 2  # a key that nothing asks for may make the grid this much larger


@dataclass(frozen=True)
class Coded:
    """A column as positions among its distinct labels."""

    codes: np.ndarray
    labels: Labels


def code(raw: Raw) -> Coded:
    if raw.dictionary is not None:
        return Coded(raw.data, Labels(raw.dictionary))
    rows = len(raw.data)
    if raw.valid is None and raw.data.dtype.kind in "iu" and rows:
        least, span = raw.data.min(), int(raw.data.max()) - int(raw.data.min()) + 1
        if span <= max(rows, 1024):
            memory.expect(4 * rows + 32 * span, "indexing a key")
            unsigned = f"u{raw.data.itemsize}"  # a difference may wrap, and is then right in this type
            seen = np.zeros(span, bool)
            for block in blocks(rows):
                seen[(raw.data[block] - least).view(unsigned)] = True
            labels = np.flatnonzero(seen).astype(raw.data.dtype) + least
            rank = (np.cumsum(seen) - 1).astype(np.min_scalar_type(len(labels)))
            codes = np.empty(rows, rank.dtype)
            for block in blocks(rows):
                steps = (raw.data[block] - least).view(unsigned)
                codes[block] = steps if len(labels) == span else rank.take(steps)
            return Coded(codes, Labels(from_numbers(labels, None, raw.type)))
    codes, dictionary = encode(from_numbers(raw.data, raw.valid, raw.type))
    return Coded(codes.astype(np.min_scalar_type(len(dictionary))), Labels(dictionary))


def scattered_grid(
    name: str,
    rows: int,
    wanted: Mapping[str, Coded],
    optional: Mapping[str, Coded],
    max_cells: int,
    every_key: bool,
    max_padded: int,
) -> Grid:
    """A grid over the wanted keys, and the optional ones that cost little.

    A key that an axis already determines becomes a second set of labels for it, and one that is not needed to tell
    rows apart stays a value, unless `every_key` asks for an axis for each. `max_padded` bounds a grid in which rows
    share their keys.
    """
    if not every_key and (enough := _dense_subset(rows, wanted)):
        wanted, optional = enough, {**{n: coded for n, coded in wanted.items() if n not in enough}, **optional}
    axes: list[Coded] = []
    follows: dict[str, tuple[Coded | None, Labels]] = {}
    depths = {0: rows}  # the most rows that share a cell, by the number of axes

    def measured() -> int:
        """It takes a pass over the rows, and memory, which a table that proves too sparse is often spared."""
        if len(axes) not in depths:
            depths[len(axes)] = _depth(axes, rows)
        return depths[len(axes)]

    for column, coded in [*sorted(wanted.items(), key=lambda item: -len(item[1].labels)), *optional.items()]:
        if len(coded.labels) == 1:
            follows[column] = None, coded.labels
        elif not every_key and (leader := _determined_by(axes, coded)):
            follows[column] = leader
        elif every_key or _plainly_repeat(axes, rows) or measured() > 1:
            cells = cell_count([*axes, coded])
            if cells > max_cells:
                if column in wanted:
                    raise TooLarge(name, [*follows, column], rows, cells)
                continue
            if column not in wanted:
                depth = _depth([*axes, coded], rows)
                if len(coded.labels) * depth > _OPTIONAL_GROWTH * measured():
                    continue
                depths[len(axes) + 1] = depth
            axes.append(coded)
            follows[column] = coded, coded.labels
    depth = measured()
    if cell_count(axes) * depth > (min(max_cells, max_padded) if depth > 1 else max_cells):
        raise TooLarge(name, list(follows), rows, cell_count(axes) * depth)
    axes.sort(key=_changes)
    keys = {
        column: Key(next((n for n, axis in enumerate(axes) if axis is leader), None), labels)
        for column, (leader, labels) in follows.items()
    }
    shape = [len(axis.labels) for axis in axes]
    offsets = cell_offsets(axes, rows)
    if depth > 1:
        offsets = offsets.astype(np.int64) * depth + occurrences(offsets)
        shape.append(depth)
    modes, cells = row_major(shape), math.prod(shape)
    ascending = bool((offsets[1:] > offsets[:-1]).all())
    present = None if cells == rows else Tensor(place(np.broadcast_to(True, rows), offsets, cells), modes, name)
    return Grid(rows, modes, keys, None if ascending and cells == rows else Placement(offsets), present, ascending)


def _dense_subset(rows: int, keys: Mapping[str, Coded]) -> dict[str, Coded] | None:
    """Some of the keys that tell the rows apart in a nearly full grid, as (output, tap) does in a table of taps."""
    if not 2 < len(keys) <= _MOST_KEYS_SEARCHED or cell_count(list(keys.values())) <= 2 * rows:
        return None
    slowest_first = sorted(keys, key=lambda name: _changes(keys[name]))
    subsets = [names for count in range(2, len(keys)) for names in combinations(slowest_first, count)]
    sizes = {names: cell_count([keys[name] for name in names]) for names in subsets}

    def disorder(names: tuple[str, ...]) -> tuple[int, int]:
        sample = [Coded(keys[name].codes[:_SAMPLE], keys[name].labels) for name in names]
        return sizes[names], int(np.count_nonzero(np.diff(cell_offsets(sample, min(rows, _SAMPLE))) <= 0))

    for names in sorted((names for names in subsets if rows <= sizes[names] <= 2 * rows), key=disorder)[:8]:
        axes = [keys[name] for name in names]
        if not _plainly_repeat(axes, rows) and _depth(axes, rows) == 1:
            return {name: keys[name] for name in names}
    return None


def place(column: np.ndarray, offsets: np.ndarray, cells: int) -> np.ndarray:
    memory.expect(cells * column.itemsize, f"a grid of {cells:,} cells")
    buffer = np.zeros(cells, column.dtype)
    for block in blocks(len(offsets)):
        buffer[offsets[block]] = column[block]
    return buffer


def occurrences(codes: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier ones equal it.

    >>> occurrences(np.array([5, 3, 5, 5])).tolist()
    [0, 0, 1, 2]
    """
    memory.expect(64 * len(codes), "ordering rows that share their keys")
    order = np.argsort(codes, kind="stable")
    ordered, steps = codes[order], np.arange(len(codes))
    starts = np.ones(len(codes), bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    counts = np.empty(len(codes), np.int64)
    counts[order] = steps - np.maximum.accumulate(steps * starts)
    return counts


def _changes(coded: Coded) -> int:
    return int(np.count_nonzero(np.diff(coded.codes[:_SAMPLE])))


def cell_count(axes: list[Coded]) -> int:
    return math.prod(len(axis.labels) for axis in axes)


def cell_offsets(axes: list[Coded], rows: int) -> np.ndarray:
    memory.expect(10 * rows, "placing rows in a grid")
    offsets: np.ndarray = np.zeros(rows, np.int32 if cell_count(axes) < 2**31 else np.int64)
    for axis in axes:
        offsets *= len(axis.labels)
        np.add(offsets, axis.codes, out=offsets, casting="unsafe")
    return offsets


def _plainly_repeat(axes: list[Coded], rows: int) -> bool:
    """Whether the grid's size, or a sample of a large table, shows that some rows share a cell."""
    if cell_count(axes) < rows:
        return True
    if rows < 16 * _SAMPLE:
        return False
    some = np.random.default_rng(0).choice(rows, _SAMPLE, replace=False, shuffle=False)
    cells = np.sort(cell_offsets([Coded(axis.codes[some], axis.labels) for axis in axes], _SAMPLE))
    return bool((cells[1:] == cells[:-1]).any())


def _depth(axes: list[Coded], rows: int) -> int:
    offsets, cells = cell_offsets(axes, rows), cell_count(axes)
    if cells >= rows and np.count_nonzero(place(np.broadcast_to(True, rows), offsets, cells)) == rows:
        return 1
    if 4 * cells > rows:  # a count for each cell would take more memory than sorting does
        memory.expect(12 * rows + 16 * min(rows, cells), "placing rows in a grid")
        ordered = np.sort(offsets)
        return int(np.diff(np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1], True])).max())
    memory.expect(32 * cells, "placing rows in a grid")
    return int(np.max(sum(np.bincount(offsets[b], minlength=cells) for b in blocks(rows, max(cells, 1 << 20)))))


def _determined_by(axes: list[Coded], coded: Coded) -> tuple[Coded, Labels] | None:
    for axis in axes:
        if len(axis.labels) < len(coded.labels):
            continue
        memory.expect(16 * len(coded.codes), "comparing two keys")
        table = np.zeros(len(axis.labels), coded.codes.dtype)
        for part in (slice(0, _SAMPLE), slice(None)):  # most columns fail on the first few rows
            table[axis.codes[part]] = coded.codes[part]
            if not (table[axis.codes[part]] == coded.codes[part]).all():
                break
        else:
            return axis, Labels(coded.labels.values.take(table))
    return None
