"""Attention in float64 on tensor cores.

Operands are first packed as float64 tiles of 8 by 8, padded with zeros, so that one 16-byte load gives a lane its part
of two products. A block takes 16 rows, and its warps share the keys. It goes over them twice, first for each row's
maximum. Nothing is ever rescaled, so infinities and underflow give what the plain formula gives.

Lane `4 * g + t` holds row `g`, columns `2 * t` and `2 * t + 1` of every tile. Scores come out of the first product in
that form, and so can go straight into the second.
"""

from __future__ import annotations

import functools
import math
import operator
from functools import partial
from typing import Any

from cutlass import Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute.arithmetic import across_lanes, exp, maximum, tile_product, tree
from einquery_kernels.cuda.cute.elements import by_size, load_elements, widened
from einquery_kernels.cuda.cute.terms import offset_of
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    ballot,
    branch,
    entry_of,
    load,
    loop,
    over_warp,
    select,
    shared_base,
    store,
    thread_number,
    when,
)
from einquery_kernels.ops.attention.sizes import ATTENTION_KEYS, ATTENTION_ROWS, ATTENTION_THREADS

_WARPS = ATTENTION_THREADS // 32
_ROW_TILES, _KEY_TILES = ATTENTION_ROWS // 8, ATTENTION_KEYS // 8
_TILE_BYTES = 512


def _pack(
    words: Value,
    batch_terms: Value,
    row_terms: Value,
    column_terms: Value,
    x: Value,
    out: Value,
    cells: Value,
    rows: Value,
    columns: Value,
    row_tiles: Value,
    column_tiles: Value,
    log_size: Value,
    read: Value,
) -> None:
    cell = thread_number(ATTENTION_THREADS)
    strip = (cell >> 6) // column_tiles
    row, column = strip % row_tiles * 8 + ((cell >> 3) & 7), (cell >> 6) % column_tiles * 8 + (cell & 7)

    def fetch() -> list[Value]:
        places = (batch_terms, strip // row_tiles), (row_terms, row), (column_terms, column)
        address = x + tree(operator.add, [offset_of(words, terms, index) for terms, index in places])
        return widened(read, by_size(log_size, lambda size: load_elements(address, size, 1), [cell]))

    def write() -> None:
        store("global", out + cell * 8, branch((row < rows) & (column < columns), fetch, lambda: [0], [cell]))

    when(cell < cells, write)


def _tiles(flat: Values, across: int) -> list[list[Values]]:
    pairs = [flat[n : n + 2] for n in range(0, len(flat), 2)]
    return [pairs[n : n + across] for n in range(0, len(pairs), across)]


def _flat(tiles: Values) -> list[Value]:
    return [cell for row in tiles for tile in row for cell in tile]


class _Block:
    """`value_tiles` is how many tiles of the result's columns one block makes."""

    def __init__(self, value_tiles: int, *arguments: Value) -> None:
        q, k, v, limits, self.out, self.scale, self.rows, self.width, self.depth, self.key_tiles = arguments[:10]
        strips, slabs = arguments[10:]
        self.value_tiles = value_tiles
        thread, number = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        self.warp, self.lane = thread >> 5, thread & 31
        strip = strips - 1 - number % strips  # under a causal mask the last rows take longest, so they start first
        slab, self.batch = number // strips % slabs, Int64(number // (strips * slabs))
        self.first_row, self.first_column = strip * ATTENTION_ROWS, slab * 8 * value_tiles
        own = Int64(self.lane) * 16
        self.q = q + own + (self.batch * strips + strip) * self.depth * (_ROW_TILES * _TILE_BYTES)
        self.k = k + own + self.batch * self.key_tiles * self.depth * _TILE_BYTES
        self.v = v + own + (self.batch * slabs + slab) * self.key_tiles * (value_tiles * _TILE_BYTES)
        self.row_limits = limits + Int64(self.first_row) * 4
        self.limits = [self._limit(8 * m + (self.lane >> 2)) for m in range(_ROW_TILES)]
        one = self._limit(self.lane % ATTENTION_ROWS)
        self.low, self.high = (over_warp(f"{op}.s32", one) for op in ("min", "max"))

    def run(self) -> None:
        keys = self.warp * ATTENTION_KEYS, self.high, _WARPS * ATTENTION_KEYS
        peaks = loop(*keys, self._raise_peaks, [Float64(-math.inf)] * _ROW_TILES)
        peaks = self._over_block(maximum, peaks, shared_base())
        zeros = [Float64(0)] * (_ROW_TILES * (1 + 2 * self.value_tiles))
        state = loop(*keys, partial(self._accumulate, peaks), zeros)
        table = _WARPS * ATTENTION_ROWS * 8
        sums = self._over_block(operator.add, state[:_ROW_TILES], shared_base() + table)
        self._write(_tiles(state[_ROW_TILES:], self.value_tiles), sums, shared_base() + 2 * table)

    def _limit(self, row: Value) -> Value:
        return load("global.nc", self.row_limits + Int64(row) * 4, Int32)[0]

    def _sees(self, limit: Value, key: Value, tile: int, half: int) -> Value:
        return key + 8 * tile + 2 * (self.lane & 3) + half < limit

    def _scores(self, key: Value) -> list[list[Values]]:
        """Scaled, and minus infinity where a row does not see the key."""
        pitch = Int64(self.depth) * _TILE_BYTES
        k = self.k + Int64(key >> 3) * pitch

        def step(offset: Value, *flat: Value) -> list[Value]:
            a = [load("global.nc", self.q + offset + m * pitch, Float64, 2) for m in range(_ROW_TILES)]
            b = [load("global.nc", k + offset + n * pitch, Float64, 2) for n in range(_KEY_TILES)]
            return _flat(
                [list(map(partial(tile_product, a[m]), b, row)) for m, row in enumerate(_tiles(flat, _KEY_TILES))]
            )

        dots = loop(Int64(0), pitch, _TILE_BYTES, step, [Float64(0)] * (2 * _ROW_TILES * _KEY_TILES))
        return [
            [
                [select(self._sees(limit, key, n, half), tile[half] * self.scale, -math.inf) for half in range(2)]
                for n, tile in enumerate(row)
            ]
            for limit, row in zip(self.limits, _tiles(dots, _KEY_TILES), strict=True)
        ]

    def _raise_peaks(self, key: Value, *peaks: Value) -> list[Value]:
        return [tree(maximum, [peak, *_flat([row])]) for peak, row in zip(peaks, self._scores(key), strict=True)]

    def _accumulate(self, peaks: Values, key: Value, *state: Value) -> list[Value]:
        weights = [
            [[exp(score - peak) for score in tile] for tile in row]
            for peak, row in zip(peaks, self._scores(key), strict=True)
        ]
        sums = [tree(operator.add, [total, *_flat([row])]) for total, row in zip(state, weights, strict=False)]
        totals, columns = state[_ROW_TILES:], range(self.value_tiles)

        def values(n: int, column: int) -> Values:
            return load(
                "global.nc", self.v + (Int64(self.key_tiles) * column + Int64(key >> 3) + n) * _TILE_BYTES, Float64, 2
            )

        def together() -> list[Value]:
            tiles = _tiles(totals, self.value_tiles)
            for n in range(_KEY_TILES):
                for column, b in [(column, values(n, column)) for column in columns]:
                    for m in range(_ROW_TILES):
                        tiles[m][column] = tile_product(weights[m][n], b, tiles[m][column])
            return _flat(tiles)

        def one_row(row: Value, *flat: Value) -> list[Value]:
            """A weight of 0 does not keep out a NaN, so each row gets a product with only the values that it sees."""
            tiles = _tiles(flat, self.value_tiles)
            for m in range(_ROW_TILES):
                limit = self._limit(8 * m + row)
                for column in columns:
                    tile = tiles[m][column]
                    for n in range(_KEY_TILES):
                        seen = [
                            select(self._sees(limit, key, n, half), b, 0.0) for half, b in enumerate(values(n, column))
                        ]
                        tile = tile_product(weights[m][n], seen, tile)
                    tiles[m][column] = list(map(partial(select, (self.lane >> 2) == row), tile, tiles[m][column]))
            return _flat(tiles)

        def has_non_finite(column: Value, found: Value) -> list[Value]:
            finite = [cute.math.abs(b) < math.inf for n in range(_KEY_TILES) for b in values(n, column)]
            return [found | ballot(~functools.reduce(operator.and_, finite))]

        (found,) = loop(
            Int32(0), select(key + ATTENTION_KEYS > self.low, Int32(self.value_tiles), 0), 1, has_non_finite, [Int32(0)]
        )
        return sums + branch(found == 0, together, lambda: loop(Int32(0), 8, 1, one_row, totals), totals)

    def _over_block(self, combine: Any, values: Values, table: Value) -> list[Value]:
        cells = [table + (8 * m + (self.lane >> 2)) * 8 for m in range(_ROW_TILES)]
        for cell, value in zip(cells, values, strict=True):
            own = cell + self.warp * (ATTENTION_ROWS * 8)
            store("shared", own, [across_lanes(combine, value, 4)], only_if=(self.lane & 3) == 0)
        cute.arch.barrier()
        return [
            tree(combine, [load("shared", cell + warp * ATTENTION_ROWS * 8, Float64)[0] for warp in range(_WARPS)])
            for cell in cells
        ]

    def _write(self, tiles: list[list[Values]], sums: Values, table: Value) -> None:
        """Warp `w` adds up every warp's part of column tile `w`."""
        own, part = table + self.lane * 16, _ROW_TILES * self.value_tiles * _TILE_BYTES
        for number, tile in enumerate(tile for row in tiles for tile in row):
            store("shared", own + self.warp * part + number * _TILE_BYTES, tile)
        cute.arch.barrier()

        def finish(m: int) -> None:
            first = own + (m * self.value_tiles + self.warp) * _TILE_BYTES
            parts = [load("shared", first + warp * part, Float64, 2) for warp in range(_WARPS)]
            row = self.first_row + 8 * m + (self.lane >> 2)
            for half, cells in enumerate(zip(*parts, strict=True)):
                column = self.first_column + 8 * self.warp + 2 * (self.lane & 3) + half
                address = self.out + ((self.batch * self.rows + row) * self.width + column) * 8
                store(
                    "global",
                    address,
                    [tree(operator.add, cells) / sums[m]],
                    only_if=(row < self.rows) & (column < self.width),
                )

        when(self.warp < self.value_tiles, lambda: list(map(finish, range(_ROW_TILES))))


def make(value_tiles: int | None = None) -> Any:
    """The packing kernel, or else attention."""
    if value_tiles is None:
        return entry_of(_pack, ATTENTION_THREADS)
    return entry_of(lambda *arguments: _Block(value_tiles, *arguments).run(), ATTENTION_THREADS)
