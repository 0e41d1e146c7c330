"""Joining assembled instructions to the layouts that they read, and to a grid.

Lists of axes here are fastest first. An axis has a step for each input, and then one for the output.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from einquery_kernels.axes import Axis, cell_count, varies
from einquery_kernels.backend import OutOfMemory
from einquery_kernels.cuda.encoding import conversion, read_as_float, write_from_float
from einquery_kernels.cuda.words import Words
from einquery_kernels.formula import Formula
from einquery_kernels.layout import Mode
from einquery_kernels.ops.interpreter.assembler import Assembler, Line
from einquery_kernels.ops.interpreter.opcodes import (
    CELLS,
    CONVERSION_SHIFT,
    DENSE_READS,
    DENSE_WRITES,
    EXCHANGE_BYTES,
    LEAN_POINTERS,
    TABLED_COLUMNS,
    Code,
    Tier,
    tier_of,
)

THREADS = 128  # in a block, unless a row needs more

_OUT = -1
_READING = (Code.LOAD, Code.LOAD_SCALAR, Code.BY_FLOAT64, Code.BY_FLOAT32, Code.TEST_MASK)


class Card(NamedTuple):
    sm_count: int
    shared_limit: int
    has_wide: bool = False


class Source(NamedTuple):
    """What a plan knows of an input."""

    modes: tuple[Mode, ...]
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Bytecode:
    words: np.ndarray
    shape: tuple[int, ...]  # of the launch: lanes, rows in a block, blocks, shared bytes
    counts: tuple[int, ...]  # program bytes, columns, rows at once, rows in all, steps, slot bytes
    tier: Tier = Tier.FULL
    cells: int = CELLS
    cluster: int = 1  # blocks that share a row
    splits: int = 1  # a reduction leaves so many partial results, one after another


class ThreadSpace:
    """Columns are cut into chunks that a row's threads cover. Rows that run at once are `fixed`, times the splits."""

    def __init__(
        self,
        sources: Sequence[Source],
        columns: Axis,
        lanes: int,
        fixed: list[Axis],
        stepped: list[Axis],
        chunks_are_steps: bool = False,
        chunks_first: bool = True,
        cells: int = CELLS,
    ) -> None:
        self.sources, self.columns, self.lanes, self.splits = sources, columns, lanes, 1
        self._cells, self._width = cells, lanes * cells
        steps = tuple(0 if isinstance(step, np.ndarray) else step * self._width for step in columns.steps)
        self._chunk_axis = len(fixed) if chunks_are_steps else 0 if chunks_first else 1
        self._axes = [*fixed, *stepped]
        self._axes.insert(self._chunk_axis, Axis(-(-columns.extent // self._width), steps))
        self._fixed = len(fixed) + (not chunks_are_steps)
        self.rows = cell_count(self._axes[: self._fixed])

    @property
    def steps(self) -> int:
        return -(-cell_count(self._axes[self._fixed :]) // self.splits)

    def assembler(self, formula: Formula) -> Assembler:
        scalar = {number for number, step in enumerate(self.columns.steps) if not varies(step)}
        dense = {number: source.dtype for number, source in enumerate(self.sources) if self._is_dense(number)}
        return Assembler(formula, scalar, dense, self._cells)

    def link(
        self, card: Card, assembler: Assembler, dtype: np.dtype, split_stride: int = 0, exact: bool = False
    ) -> Bytecode:
        """`exact` converts as a copy does. `split_stride` parts the partial results of a reduction."""
        words = Words(reserved=16 * len(assembler.lines))
        # The kernel finds these terms, of a row's first column, just after the instructions.
        words.add_terms((axis.extent, self._width * (n == self._chunk_axis)) for n, axis in enumerate(self._axes))
        first_column, accesses, lines = 16 * len(assembler.lines), dict[int, int](), []
        for line in assembler.lines:
            if line.code in (*_READING, Code.OUTPUT, Code.OUTPUT_SCALAR):
                view = line.a if line.code in _READING else _OUT
                own = dtype if view == _OUT else self.sources[view].dtype
                if view not in accesses:
                    accesses[view] = self._access(words, view, own.itemsize, first_column, split_stride)
                floating = write_from_float(own) if view == _OUT else read_as_float(own)
                kind = conversion(self.sources[0].dtype, dtype)[view == _OUT] if exact else floating
                line = self._typed(line, view, kind, own.itemsize)._replace(immediate=accesses[view])
            lines.append(line)
        array = words.array()
        array[: 2 * len(lines)] = [word for line in lines for word in line.encoded()]

        threads = THREADS
        while threads > 32 and shared_bytes(assembler, threads) > card.shared_limit // 2:
            threads //= 2
        if shared_bytes(assembler, threads) > card.shared_limit:
            raise OutOfMemory("the formula holds more values at once than this card's shared memory has room for")
        rows, block_rows = self.rows * self.splits, max(1, threads // self.lanes)
        shape = self.lanes, block_rows, -(-rows // block_rows), shared_bytes(assembler, self.lanes * block_rows)
        counts = first_column, self.columns.extent, rows, cell_count(self._axes), self.steps, _slot_bytes(assembler)
        least = Tier.LEAN if max(accesses) < LEAN_POINTERS else Tier.FULL
        tier = max(least, *(tier_of(line.code, line.form) for line in lines))
        return Bytecode(array, shape, counts, tier, self._cells, splits=self.splits)

    def _is_dense(self, view: int) -> bool:
        step = self.columns.steps[view]
        return not isinstance(step, np.ndarray) and step == 1

    def _access(self, words: Words, view: int, size: int, first_column: int, split_stride: int) -> int:
        """Adds a column's stride, or where its table and the terms that index that are, then the terms of a row."""
        terms = [(axis.extent, axis.steps[view]) for axis in self._axes]
        if view == _OUT and split_stride:
            terms[self._fixed :] = [(self.splits, split_stride)]
        step = self.columns.steps[view]
        if isinstance(step, np.ndarray):
            return words.add_terms(terms, size, (words.add(step.astype(np.int64) * size), first_column))
        return words.add_terms(terms, size, (step * size, 0))

    def _typed(self, line: Line, view: int, kind: int, size: int) -> Line:
        code, forms = (Code.OUTPUT_DENSE, DENSE_WRITES) if view == _OUT else (Code.LOAD_DENSE, DENSE_READS)
        if line.code in (Code.LOAD, Code.OUTPUT) and self._is_dense(view) and (kind, size) in forms:
            return line._replace(code=code, form=forms.index((kind, size)))
        tabled = isinstance(self.columns.steps[view], np.ndarray)
        return line._replace(b=size.bit_length() - 1 | TABLED_COLUMNS * tabled | kind << CONVERSION_SHIFT)


def shared_bytes(assembler: Assembler, threads: int) -> int:
    return EXCHANGE_BYTES + threads * _slot_bytes(assembler)


def _slot_bytes(assembler: Assembler) -> int:
    return 16 * (-(-assembler.slot_bytes // 16) | 1)
