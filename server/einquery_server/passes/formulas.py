"""A term as the formula that a kernel runs."""

from __future__ import annotations

from collections.abc import Sequence

from einquery_kernels.formula import Formula, Instruction, Op
from einquery_server.graph.inputs import ONE
from einquery_server.graph.terms import Apply, Const, Read, Term, apply


def formula_of(term: Term, inputs: Sequence[Read] = ()) -> tuple[Formula, list[Read]]:
    """The formula, and the read that each of its inputs stands for. Those given come first."""
    if not term.reads:
        term = apply(Op.SELECT, ONE, term, ONE)  # a kernel takes its shape from an input
    numbers: dict[Term, int] = {}
    reads = {source: number for number, source in enumerate(inputs)}
    formula: list[Instruction] = []
    for part in (*term.parts, term):
        numbers[part] = len(formula)
        if isinstance(part, Read):
            formula.append(Instruction(Op.INPUT, (), reads.setdefault(part, len(reads))))
        elif isinstance(part, Const):
            formula.append(Instruction(Op.CONSTANT, (), part.value))
        elif isinstance(part, Apply):
            formula.append(Instruction(part.op, tuple(numbers[arg] for arg in part.args)))
    return tuple(formula), list(reads)
