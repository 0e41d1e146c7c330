"""Reductions of a function of two operands that each vary along axes of their own, such as distances.

An operand is any subformula. It is computed once for each of its own cells, while it is packed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.axes import Axis, cell_count, varies
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.cuda.words import Words, on_device
from einquery_kernels.formula import Formula, Op, Reduction, subformula
from einquery_kernels.layout import Strided, Tabled, View
from einquery_kernels.ops.interpreter import launch as interpreter
from einquery_kernels.ops.interpreter.assembler import COMBINING
from einquery_kernels.ops.interpreter.linker import Bytecode, Card, Source
from einquery_kernels.ops.interpreter.programs import plan_map, reduction_axes
from einquery_kernels.ops.reduce import pair_functions
from einquery_kernels.ops.reduce.sizes import PAIRS_CHUNK, PAIRS_THREADS, PAIRS_TILE

_SIGNATURE = "i32 i32 i64 i64 i64 i64 i32 i64 i64 i64 i64" + " i32" * 7
DOUBLE = Variant("pairs_f64", "reduce.cute.pairs", _SIGNATURE, {"single": False})
SINGLE = Variant("pairs_f32", "reduce.cute.pairs", _SIGNATURE, {"single": True})
VARIANTS = (DOUBLE, SINGLE)

_LEAST_SIDE = 8  # below this the work is bound by memory, and packing would only add to it
_LEAST_SPAN = 128
_BLOCKS_PER_SM = 6
_MOST_PACKED_CELLS = 1 << 29
_OUT = -1


@dataclass(frozen=True, eq=False)
class PairsPlan:
    variant: Variant
    words: np.ndarray
    blocks: int
    packing: tuple[tuple[Bytecode, int], ...]  # and the cells of each operand
    arguments: tuple[int, ...]
    splits: int
    strides: tuple[int, int]

    def run(self, device: CudaDevice, inputs: Sequence[View], out: DeviceBuffer) -> None:
        dtype = np.dtype(np.float32 if self.variant is SINGLE else np.float64)
        a, b = (device.empty(cells, dtype) for _, cells in self.packing)
        for (program, _), operand in zip(self.packing, (a, b), strict=True):
            interpreter.run(device, program, inputs, operand)
        words, shared = on_device(device, self), 2 * PAIRS_CHUNK * PAIRS_THREADS * dtype.itemsize
        pointers = (buffer.pointer for buffer in (words, a, b, out))
        device.launch(self.variant, self.blocks, shared, *pointers, *self.arguments)


def plan(card: Card, reduction: Reduction, formula: Formula, sources: Sequence[Source], kept: int) -> PairsPlan | None:
    """None unless the formula is one of `pair_functions` over operands that both repeat."""
    function, operands = _peeled(reduction, formula)
    single = function in pair_functions.SINGLE and all(_is_float32(operand, sources) for operand in operands)
    functions = pair_functions.SINGLE if single else pair_functions.DOUBLE
    if function not in functions:
        return None
    outer, inner, repeats = reduction_axes(sources, kept)
    outer.sort(key=lambda axis: axis.steps[_OUT])
    if outer and not _moves(operands[1], outer[0]):
        operands.reverse()  # columns run along the result's fastest axis
    rows = [axis for axis in outer if not _moves(operands[1], axis)]
    columns = [axis for axis in outer if _moves(operands[1], axis) and not _moves(operands[0], axis)]
    batch = [axis for axis in outer if _moves(operands[0], axis) and _moves(operands[1], axis)]
    (m, n), depth = (cell_count(rows), cell_count(columns)), cell_count(inner)
    if repeats > 1 or min(m, n) < _LEAST_SIDE or cell_count(batch) * depth * (m + n) > _MOST_PACKED_CELLS:
        return None

    packing = []
    for operand, own in zip(operands, (rows, columns), strict=True):
        axes = (own + inner + batch)[::-1]
        seen = tuple(Source(tuple(_mode(axis, number) for axis in axes), s.dtype) for number, s in enumerate(sources))
        packing.append((plan_map(card, operand, seen, np.dtype("f4" if single else "f8"), 0), cell_count(axes)))
    tiles = -(-m // PAIRS_TILE), -(-n // PAIRS_TILE)
    count = tiles[0] * tiles[1] * cell_count(batch)
    span = max(_LEAST_SPAN, -(-depth // max(1, card.sm_count * _BLOCKS_PER_SM // count)))
    splits, size, words = -(-depth // span), cell_count(outer), Words()

    def by_block(row: int = 0, column: int = 0, split: int = 0, batches: Sequence[tuple[int, int]] = ()) -> int:
        # The shorter side is fastest, so that a tile of the longer operand is fetched once.
        sides = [(tiles[0], row), (tiles[1], column)][:: 1 if m < n else -1]
        return words.add_terms([*sides, (splits, split), *(batches or [(cell_count(batch), 0)])])

    def in_output(axes: Sequence[Axis]) -> list[tuple[int, int]]:
        return [(axis.extent, 8 * int(axis.steps[_OUT])) for axis in axes]

    terms = (
        *(by_block(row=PAIRS_TILE), by_block(column=PAIRS_TILE), by_block(split=span)),
        *(by_block(batches=[(cell_count(batch), 1)]), by_block(split=8 * size, batches=in_output(batch))),
        *(words.add_terms(in_output(rows)), words.add_terms(in_output(columns))),
    )
    arguments = (functions.index(function), m, n, depth, span, *terms)
    return PairsPlan(
        SINGLE if single else DOUBLE, words.array(), count * splits, tuple(packing), arguments, splits, (1, size)
    )


def _peeled(reduction: Reduction, formula: Formula) -> tuple[tuple[Op, ...], list[Formula]]:
    """The chain of operations down to the first with two different arguments, and those arguments."""
    chain: list[Op] = []
    op, arguments, _ = formula[-1]
    while len(arguments) == 1 or (op == Op.MUL and arguments[0] == arguments[1]):
        # The absolute value of a float32 is one already.
        chain = [op] if op == Op.ABS and chain == [Op.TO_FLOAT32] and _rounds(formula, arguments[0]) else [op, *chain]
        op, arguments, _ = formula[arguments[0]]
    return (COMBINING[reduction], op, *chain), [subformula(formula, argument) for argument in arguments]


def _rounds(formula: Formula, number: int) -> bool:
    return formula[number].op == Op.TO_FLOAT32


def _is_float32(operand: Formula, sources: Sequence[Source]) -> bool:
    op, _, immediate = operand[-1]
    return op == Op.TO_FLOAT32 or (op == Op.INPUT and np.can_cast(sources[int(immediate)].dtype, np.float32))


def _moves(operand: Formula, axis: Axis) -> bool:
    return any(op == Op.INPUT and varies(axis.steps[int(immediate)]) for op, _, immediate in operand)


def _mode(axis: Axis, number: int) -> Strided | Tabled:
    step = axis.steps[number]
    return Tabled(step) if isinstance(step, np.ndarray) else Strided((axis.extent,), (step,))
