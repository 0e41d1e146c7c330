"""Whole programs for the interpreter: which axes become a thread's columns, and how the rest meet the grid.

Lists of axes here are fastest first. An axis has a step for each input, and then one for the output.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from einquery_kernels.axes import Axis, Step, coalesce, common_axes, distance, varies, with_output
from einquery_kernels.cuda.assembler import (
    COMBINING,
    Assembler,
    Line,
    conversion,
    read_as_float,
    simplified,
    write_from_float,
)
from einquery_kernels.cuda.opcodes import CELLS, EXCHANGE_BYTES, IMMEDIATE, MAX_THREADS, TABLED_COLUMNS, Code
from einquery_kernels.cuda.words import Words
from einquery_kernels.formula import EMPTY_REDUCTIONS, IDENTITY, ROW_REDUCTIONS, Formula, Op, Reduction
from einquery_kernels.layout import Mode

_THREADS = 128
_ENOUGH_COLUMNS = 128
_FEW_COLUMNS = 8
_LONGEST_TABLE = 1 << 14
_STEPS_WORTH_A_SPLIT = 8
_FLOAT64 = np.dtype(np.float64)


class Card(NamedTuple):
    sm_count: int
    shared_limit: int


class Source(NamedTuple):
    """What a plan knows of an input."""

    modes: tuple[Mode, ...]
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Program:
    words: np.ndarray
    shape: tuple[int, ...]  # of the launch: lanes, rows in a block, blocks, shared bytes
    counts: tuple[int, ...]  # program bytes, columns, rows at once, rows in all, steps, slot bytes
    splits: int = 1  # a reduction leaves so many partial results, one after another


NO_PROGRAM = Program(np.zeros(0, np.int64), (), ())


def plan_copy(card: Card, source: Source, dtype: np.dtype) -> Program:
    return _plan_pointwise(card, IDENTITY, (source,), dtype, exact=True)


def plan_map(card: Card, formula: Formula, sources: tuple[Source, ...], dtype: np.dtype, row_modes: int) -> Program:
    """NO_PROGRAM if the ROW operations are better run as passes of their own."""
    formula = simplified(formula)
    if not any(instruction.op in ROW_REDUCTIONS for instruction in formula):
        return _plan_pointwise(card, formula, sources, dtype)
    kept = len(sources[0].modes) - row_modes
    outer, row = _axes(sources, slice(kept)), _axes(sources, slice(kept, None))
    axes = with_output(outer + row)[::-1]
    outer, row = axes[len(row) :], axes[: len(row)]
    if (
        row
        and outer
        and cell_count(axes) > 1 << 16
        and fastest_axis(outer + row, _dominant(axes)) < len(outer)
        and cell_count(row) > CELLS
    ):
        return NO_PROGRAM  # a row's cells are far apart
    if cell_count(row) <= MAX_THREADS * CELLS:
        needed = -(-cell_count(row) // CELLS)
        lanes = -(-needed // 32) * 32 if needed > 32 else 1 << (needed - 1).bit_length()
        space = _Space(_merged(row, len(sources)), lanes, outer, [])
        assembler = space.assembler(formula)
        assembler.lines.append(Line(Code.SEEK))
        assembler.evaluate(len(formula) - 1)
        assembler.emit(Code.OUTPUT)
        if _shared_bytes(assembler, max(32, lanes)) <= card.shared_limit:
            return space.link(card, assembler, sources, dtype)
    if cell_count(outer) < card.sm_count // 2:
        return NO_PROGRAM
    # One block walks each row several times, in the hope that the cache still holds it.
    columns, rest = _choose_columns(row, len(sources))
    space = _Space(columns, _lanes(columns.extent, MAX_THREADS), outer, rest, chunks_are_steps=True)
    assembler = space.assembler(formula)
    for number, (op, arguments, _) in enumerate(formula):
        if op in ROW_REDUCTIONS:
            total = assembler.fold(ROW_REDUCTIONS[op], arguments[0], Line(Code.SEEK), space.steps)
            assembler.finish_row(number, total)
    start = len(assembler.lines)
    assembler.lines.append(Line(Code.SEEK))
    assembler.evaluate(len(formula) - 1)
    assembler.emit(Code.OUTPUT)
    assembler.repeat_from(start, space.steps)
    fits = _shared_bytes(assembler, max(32, space.lanes)) <= card.shared_limit
    return space.link(card, assembler, sources, dtype) if fits else NO_PROGRAM


def plan_reduce(card: Card, reduction: Reduction, formula: Formula, sources: tuple[Source, ...], kept: int) -> Program:
    formula = simplified(formula)
    outer, inner, repeats = reduction_axes(sources, kept)
    dominant = _dominant(outer + inner)
    across = bool(outer) and (fastest_axis(outer + inner, dominant) < len(outer) or cell_count(inner) < _FEW_COLUMNS)
    across = across and cell_count(outer) >= min(_FEW_COLUMNS // 2, cell_count(inner))
    columns, rest = _choose_columns(outer if across else inner, len(sources))
    wanted = 2 * card.sm_count * MAX_THREADS
    op, empty = COMBINING[reduction], EMPTY_REDUCTIONS[reduction]
    for most in (_THREADS, 32):
        if across:
            space = _Space(columns, _lanes(columns.extent, 32), rest, inner)
        else:
            most = 32 if cell_count(outer) * 32 >= wanted else most
            space = _Space(columns, _lanes(columns.extent, most), outer, rest, chunks_are_steps=True)
        space.splits = max(1, min(wanted // (space.rows * space.lanes), space.steps // _STEPS_WORTH_A_SPLIT))
        assembler = space.assembler(formula)
        if across:
            total = assembler.new_vector()
            assembler.lines.append(Line(Code.SEEK))
            assembler.emit(Code.SPREAD, a=IMMEDIATE, constant=empty)
            assembler.emit(Code.SPILL, target=total)
            start = len(assembler.lines)
            assembler.lines.append(Line(Code.SEEK))
            assembler.evaluate(len(formula) - 1)
            assembler.emit(Code.BINARY, op, total)
            assembler.emit(Code.SPILL, target=total)
            assembler.repeat_from(start, space.steps)
            assembler.lines.append(Line(Code.SEEK))
            assembler.emit(Code.FETCH, a=total)
            if reduction == "sum" and repeats > 1:
                assembler.emit(Code.BY_SCALAR, Op.MUL, IMMEDIATE, constant=repeats)
            assembler.emit(Code.OUTPUT)
        else:
            total = assembler.fold(reduction, len(formula) - 1, Line(Code.SEEK), space.steps)
            if reduction == "sum" and repeats > 1:
                assembler.emit(Code.SCALAR, Op.MUL, total, IMMEDIATE, total, repeats)
            if space.steps > 1:
                assembler.lines.append(Line(Code.SEEK))
            assembler.emit(Code.OUTPUT_SCALAR, a=total)
        if _shared_bytes(assembler, max(32, space.lanes)) <= card.shared_limit:
            break
    return space.link(card, assembler, sources, _FLOAT64, split_stride=cell_count(outer))


def reduction_axes(sources: Sequence[Source], kept: int) -> tuple[list[Axis], list[Axis], int]:
    """The kept and the reduced axes in the largest input's order, and how many times over each cell is counted."""
    outer = with_output(_axes(sources, slice(kept)))
    inner = [Axis(extent, (*steps, 0)) for extent, steps in _axes(sources, slice(kept, None))]
    repeats = cell_count([axis for axis in inner if not any(map(varies, axis.steps))])
    inner = [axis for axis in inner if any(map(varies, axis.steps))]
    dominant = _dominant(outer + inner)
    outer, inner = (
        coalesce(sorted(axes, key=lambda axis: -distance(axis.steps[dominant])))[::-1] for axes in (outer, inner)
    )
    return outer, inner, repeats


def _plan_pointwise(
    card: Card, formula: Formula, sources: tuple[Source, ...], dtype: np.dtype, exact: bool = False
) -> Program:
    axes = with_output(_axes(sources, slice(None)))[::-1]
    columns, rest = _choose_columns(axes, len(sources))
    lanes, chunks_first = _lanes(columns.extent, _THREADS), True
    for number in range(len(sources)):
        step = columns.steps[number]
        if rest and varies(step) and distance(step) > 4:
            nearest = fastest_axis(rest, number)
            if distance(rest[nearest].steps[number]) < distance(step) and rest[nearest].extent >= 4:
                # This input is transposed. A warp that covers 8 columns of 8 rows uses whole sectors of both kinds.
                rest.insert(0, rest.pop(nearest))
                lanes, chunks_first = min(lanes, 4), False
                break
    space = _Space(columns, lanes, rest, [], chunks_first=chunks_first)
    assembler = space.assembler(formula)
    assembler.lines.append(Line(Code.SEEK))
    assembler.evaluate(len(formula) - 1)
    assembler.emit(Code.OUTPUT)
    if _shared_bytes(assembler, max(32, lanes)) > card.shared_limit:
        space = _Space(columns, 32, rest, [])
    return space.link(card, assembler, sources, dtype, exact=exact)


class _Space:
    """Columns are cut into chunks that a row's threads cover. Rows that run at once are `fixed`, times the splits."""

    def __init__(
        self,
        columns: Axis,
        lanes: int,
        fixed: list[Axis],
        stepped: list[Axis],
        chunks_are_steps: bool = False,
        chunks_first: bool = True,
    ) -> None:
        self.columns, self.lanes, self.splits = columns, lanes, 1
        self._width = lanes * CELLS
        steps = tuple(0 if isinstance(step, np.ndarray) else step * self._width for step in columns.steps)
        chunks = Axis(-(-columns.extent // self._width), steps)
        self._chunk_axis = len(fixed) if chunks_are_steps else 0 if chunks_first else 1
        self._axes = [*fixed, *stepped]
        self._axes.insert(self._chunk_axis, chunks)
        self._fixed = len(fixed) + (not chunks_are_steps)
        self.rows = cell_count(self._axes[: self._fixed])

    @property
    def steps(self) -> int:
        return -(-cell_count(self._axes[self._fixed :]) // self.splits)

    def assembler(self, formula: Formula) -> Assembler:
        return Assembler(formula, {number for number, step in enumerate(self.columns.steps) if not varies(step)})

    def link(
        self,
        card: Card,
        assembler: Assembler,
        sources: Sequence[Source],
        dtype: np.dtype,
        split_stride: int = 0,
        exact: bool = False,
    ) -> Program:
        words = Words(reserved=16 * len(assembler.lines))
        first_column = words.add_terms(
            (axis.extent, self._width * (number == self._chunk_axis)) for number, axis in enumerate(self._axes)
        )
        accesses: dict[int, tuple[int, int]] = {}

        def access(view: int, size: int) -> tuple[int, int]:
            """An instruction's form, and the position of a stride followed by the terms of a row."""
            if view not in accesses:
                terms = [(axis.extent, axis.steps[view]) for axis in self._axes]
                if view == -1 and split_stride:
                    terms[self._fixed :] = [(self.splits, split_stride)]
                step, form = self.columns.steps[view], size.bit_length() - 1
                if isinstance(step, np.ndarray):
                    form, header = form | TABLED_COLUMNS, (words.add(step.astype(np.int64) * size), first_column)
                else:
                    header = (step * size, 0)
                accesses[view] = form, words.add_terms(terms, size, header)
            return accesses[view]

        encoded = []
        for line in assembler.lines:
            if line.code == Code.SEEK:
                line = line._replace(immediate=first_column)
            elif line.code in (Code.LOAD, Code.LOAD_SCALAR):
                source = sources[line.a].dtype
                form, position = access(line.a, source.itemsize)
                read = conversion(source, dtype)[0] if exact else read_as_float(source)
                line = line._replace(form=form, b=read, immediate=position)
            elif line.code in (Code.OUTPUT, Code.OUTPUT_SCALAR):
                form, position = access(-1, dtype.itemsize)
                write = conversion(sources[0].dtype, dtype)[1] if exact else write_from_float(dtype)
                line = line._replace(form=form, b=write, immediate=position)
            encoded += line.encoded()
        array = words.array()
        array[: len(encoded)] = encoded

        threads = _THREADS
        while threads > 32 and _shared_bytes(assembler, threads) > card.shared_limit // 2:
            threads //= 2
        rows, block_rows = self.rows * self.splits, max(1, threads // self.lanes)
        shape = self.lanes, block_rows, -(-rows // block_rows), _shared_bytes(assembler, self.lanes * block_rows)
        counts = 8 * len(encoded), self.columns.extent, rows, cell_count(self._axes), self.steps, _slot_bytes(assembler)
        return Program(array, shape, counts, self.splits)


def _slot_bytes(assembler: Assembler) -> int:
    return 16 * (-(-assembler.slot_bytes // 16) | 1)


def _shared_bytes(assembler: Assembler, threads: int) -> int:
    return EXCHANGE_BYTES + threads * _slot_bytes(assembler)


def _axes(sources: Sequence[Source], part: slice) -> list[Axis]:
    return common_axes([source.modes[part] for source in sources])


def cell_count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def _dominant(axes: Sequence[Axis]) -> int:
    """The input with the most distinct cells."""
    inputs = range(len(axes[0].steps) - 1) if axes else range(1)
    return max(inputs, key=lambda number: cell_count([axis for axis in axes if varies(axis.steps[number])]))


def fastest_axis(axes: Sequence[Axis], view: int) -> int:
    return min(range(len(axes)), key=lambda number: distance(axes[number].steps[view]))


def _choose_columns(axes: list[Axis], inputs: int) -> tuple[Axis, list[Axis]]:
    """The first axis, joined to the next ones while it is short, and the others."""
    taken, rest = axes[:1], axes[1:]
    while rest and cell_count(taken) < _ENOUGH_COLUMNS:
        room, (extent, steps) = _LONGEST_TABLE // cell_count(taken), rest[0]
        if extent <= room:
            taken.append(rest.pop(0))
            continue
        part = next(part for part in range(min(room, 512), 0, -1) if extent % part == 0)
        if part > 1 and not any(isinstance(step, np.ndarray) for step in steps):
            taken.append(Axis(part, steps))
            rest[0] = Axis(extent // part, tuple(step * part for step in steps))
        elif cell_count(taken) < _FEW_COLUMNS:
            return rest[0], taken + rest[1:]
        break
    return _merged(taken, inputs), rest


def _merged(axes: Sequence[Axis], inputs: int) -> Axis:
    """One axis, with a table for each view that has no single stride along it."""

    def step(view: int) -> Step:
        own = coalesce(Axis(axis.extent, (axis.steps[view],)) for axis in reversed(axes))
        if len(own) <= 1:
            return own[0].steps[0] if own else 0
        table = np.zeros(1, np.int64)
        for extent, (move,) in own:
            table = np.add.outer(table, move if isinstance(move, np.ndarray) else np.arange(extent) * move).ravel()
        return table

    return Axis(cell_count(axes), tuple(step(view) for view in range(inputs + 1)))


def _lanes(columns: int, most: int) -> int:
    """As many threads to a row as can be kept busy."""
    lanes = most
    while lanes > 1:
        width = lanes * CELLS
        if columns >= (0.8 if lanes > 8 else 0.51) * width * -(-columns // width):
            break
        lanes //= 2
    return lanes
