"""ROW operations as separate passes, for rows that one block cannot hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einquery_kernels.backend import Computed
from einquery_kernels.formula import ROW_REDUCTIONS, Formula, Instruction, Op, Reduction, subformula
from einquery_kernels.layout import Strided, View


def reduce_rows_first(
    reduce: Callable[[Reduction, Formula, Sequence[View], int], Computed],
    formula: Formula,
    inputs: Sequence[View],
    row_modes: int,
) -> tuple[Formula, list[View]]:
    """Run each ROW operation as a reduction, and give the formula that reads the results as further inputs."""
    shape = inputs[0].shape
    kept = len(shape) - row_modes
    along_row = tuple(Strided((extent,), (0,)) for extent in shape[kept:])
    instructions, views = list(formula), list(inputs)
    for number, (op, arguments, _) in enumerate(formula):
        if op in ROW_REDUCTIONS:
            totals = reduce(ROW_REDUCTIONS[op], subformula(tuple(instructions), arguments[0]), views, kept).view
            instructions[number] = Instruction(Op.INPUT, (), len(views))
            views.append(View(totals.buffer, totals.modes + along_row))
    return subformula(tuple(instructions), -1), views
