"""Whole programs for the interpreter: which axes become a thread's columns, and how the rest meet the grid.

Lists of axes here are fastest first. An axis has a step for each input, and then one for the output.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einquery_kernels.axes import Axis, Step, cell_count, coalesce, common_axes, distance, varies, with_output
from einquery_kernels.formula import EMPTY_REDUCTIONS, IDENTITY, ROW_REDUCTIONS, Formula, Op, Reduction, simplified
from einquery_kernels.ops.interpreter.assembler import COMBINING
from einquery_kernels.ops.interpreter.linker import THREADS, Bytecode, Card, Source, ThreadSpace, shared_bytes
from einquery_kernels.ops.interpreter.opcodes import (
    CELLS,
    CLUSTER_BLOCKS,
    CLUSTER_BYTES,
    CLUSTER_FOLDS,
    IMMEDIATE,
    LEAN_THREADS,
    MAX_THREADS,
    WIDE_CELLS,
    Code,
    Tier,
)

_WIDE_ROW, _WIDE_CELLS_IN_ALL = 1024, 1 << 22  # from both of these on, the wide interpreter is faster
_CLUSTER_LANES = 256
_CLUSTER_STEPS = 8
_ENOUGH_COLUMNS = 128
_FEW_COLUMNS = 8
_LONGEST_TABLE = 1 << 14
_STEPS_WORTH_A_SPLIT = 8
_FLOAT64 = np.dtype(np.float64)


NO_BYTECODE = Bytecode(np.zeros(0, np.int64), (), ())


def plan_copy(card: Card, source: Source, dtype: np.dtype) -> Bytecode:
    return _plan_pointwise(card, IDENTITY, (source,), dtype, exact=True)


def plan_map(card: Card, formula: Formula, sources: tuple[Source, ...], dtype: np.dtype, row_modes: int) -> Bytecode:
    """NO_BYTECODE if the ROW operations are better run as passes of their own."""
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
        return NO_BYTECODE  # a row's cells are far apart
    large = cell_count(row) >= _WIDE_ROW and cell_count(axes) >= _WIDE_CELLS_IN_ALL
    wide = card.has_wide and (large or cell_count(row) > MAX_THREADS * CELLS)
    for cells in (WIDE_CELLS, CELLS) if wide else (CELLS,):
        program = _plan_held_rows(card, formula, sources, dtype, outer, row, cells)
        if program is not NO_BYTECODE:
            return program
    if cell_count(outer) < card.sm_count // 2:
        return NO_BYTECODE
    # One block walks each row several times, in the hope that the cache still holds it.
    columns, rest = _choose_columns(row, len(sources))
    space = ThreadSpace(sources, columns, _lanes(columns.extent, MAX_THREADS), outer, rest, chunks_are_steps=True)
    assembler = space.assembler(formula)
    for number, (op, arguments, _) in enumerate(formula):
        if op in ROW_REDUCTIONS:
            total = assembler.fold(ROW_REDUCTIONS[op], arguments[0], space.steps)
            assembler.finish_row(number, total)
    start = len(assembler.lines)
    assembler.evaluate(len(formula) - 1)
    assembler.emit(Code.OUTPUT)
    assembler.repeat_from(start, space.steps)
    fits = shared_bytes(assembler, max(32, space.lanes)) <= card.shared_limit
    return space.link(card, assembler, dtype) if fits else NO_BYTECODE


def plan_reduce(card: Card, reduction: Reduction, formula: Formula, sources: tuple[Source, ...], kept: int) -> Bytecode:
    formula = simplified(formula)
    outer, inner, repeats = reduction_axes(sources, kept)
    dominant = _dominant(outer + inner)
    across = bool(outer) and (fastest_axis(outer + inner, dominant) < len(outer) or cell_count(inner) < _FEW_COLUMNS)
    across = across and cell_count(outer) >= min(_FEW_COLUMNS // 2, cell_count(inner))
    columns, rest = _choose_columns(outer if across else inner, len(sources))
    wanted = 2 * card.sm_count * LEAN_THREADS
    op, empty = COMBINING[reduction], EMPTY_REDUCTIONS[reduction]
    for most in (THREADS, 32):
        if across:
            space = ThreadSpace(sources, columns, _lanes(columns.extent, 32), rest, inner)
        else:
            most = 32 if cell_count(outer) * 32 >= wanted else most
            space = ThreadSpace(sources, columns, _lanes(columns.extent, most), outer, rest, chunks_are_steps=True)
        space.splits = max(1, min(wanted // (space.rows * space.lanes), space.steps // _STEPS_WORTH_A_SPLIT))
        assembler = space.assembler(formula)
        if across:
            total = assembler.new_vector()
            assembler.emit(Code.SPREAD, a=IMMEDIATE, constant=empty)
            assembler.emit(Code.SPILL, target=total)
            start = len(assembler.lines)
            assembler.evaluate(len(formula) - 1)
            assembler.emit(Code.ACCUMULATE, op, target=total)
            assembler.repeat_from(start, space.steps)
            assembler.emit(Code.FETCH, a=total)
            if reduction == "sum" and repeats > 1:
                assembler.emit(Code.BY_SCALAR, Op.MUL, IMMEDIATE, constant=repeats)
            assembler.emit(Code.OUTPUT)
        else:
            total = assembler.fold(reduction, len(formula) - 1, space.steps)
            if reduction == "sum" and repeats > 1:
                assembler.emit(Code.SCALAR, Op.MUL, total, IMMEDIATE, total, repeats)
            assembler.emit(Code.OUTPUT_SCALAR, a=total)
        if shared_bytes(assembler, max(32, space.lanes)) <= card.shared_limit:
            break
    return space.link(card, assembler, _FLOAT64, split_stride=cell_count(outer))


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


def _plan_held_rows(
    card: Card,
    formula: Formula,
    sources: tuple[Source, ...],
    dtype: np.dtype,
    outer: list[Axis],
    row: list[Axis],
    cells: int,
) -> Bytecode:
    """Each row stays in the registers of one block or one cluster, with so many cells to a thread."""
    threads, wide = -(-cell_count(row) // cells), cells == WIDE_CELLS
    blocks = min(CLUSTER_BLOCKS, -(-threads // _CLUSTER_LANES)) if wide else 1
    lanes = -(-threads // (32 * blocks)) * 32 if threads > 32 else 1 << (threads - 1).bit_length()
    if lanes > MAX_THREADS:
        return NO_BYTECODE
    space = ThreadSpace(sources, _merged(row, len(sources)), lanes, [], outer, cells=cells)
    cluster = space.rows
    # A cluster is slow to start, so it takes several rows if there are plenty.
    steps = max(1, min(_CLUSTER_STEPS, cluster * cell_count(outer) // (16 * card.sm_count))) if cluster > 1 else 1
    space.splits = -(-cell_count(outer) // steps)
    assembler = space.assembler(formula)
    assembler.evaluate(len(formula) - 1)
    assembler.emit(Code.OUTPUT)
    assembler.repeat_from(0, space.steps)
    extra = CLUSTER_BYTES if cluster > 1 else 0
    if shared_bytes(assembler, max(32, lanes)) + extra > card.shared_limit:
        return NO_BYTECODE
    program = space.link(card, assembler, dtype)
    if (wide and program.tier > Tier.LEAN) or (cluster > 1 and assembler.row_folds > CLUSTER_FOLDS):
        return NO_BYTECODE
    return replace(program, shape=(*program.shape[:-1], program.shape[-1] + extra), cluster=cluster)


def _plan_pointwise(
    card: Card, formula: Formula, sources: tuple[Source, ...], dtype: np.dtype, exact: bool = False
) -> Bytecode:
    axes = with_output(_axes(sources, slice(None)))[::-1]
    columns, rest = _choose_columns(axes, len(sources))
    lanes, chunks_first = _lanes(columns.extent, THREADS), True
    for number in range(len(sources)):
        step = columns.steps[number]
        if rest and varies(step) and distance(step) > 4:
            nearest = fastest_axis(rest, number)
            if distance(rest[nearest].steps[number]) < distance(step) and rest[nearest].extent >= 4:
                # This input is transposed. A warp that covers 8 columns of 8 rows uses whole sectors of both kinds.
                rest.insert(0, rest.pop(nearest))
                lanes, chunks_first = min(lanes, 4), False
                break
    space = ThreadSpace(sources, columns, lanes, rest, [], chunks_first=chunks_first)
    assembler = space.assembler(formula)
    assembler.evaluate(len(formula) - 1)
    assembler.emit(Code.OUTPUT)
    if shared_bytes(assembler, max(32, lanes)) > card.shared_limit:
        space = ThreadSpace(sources, columns, 32, rest, [])
    return space.link(card, assembler, dtype, exact=exact)


def _axes(sources: Sequence[Source], part: slice) -> list[Axis]:
    return common_axes([source.modes[part] for source in sources])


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
