"""A short list of scalar operations that a kernel runs on every cell.

Every value is a float64; inputs of any type are converted as they are read. Truth is 1 and falsehood 0, and any
non-zero value counts as true. Arithmetic is IEEE, rounded after each operation, and never raises. Comparisons, MIN
and MAX use SQL's total order: NaN equals itself and is greater than everything else, and -0.0 equals 0.0.
"""

from __future__ import annotations

import math
from enum import IntEnum, auto
from typing import Literal, NamedTuple


class Op(IntEnum):
    INPUT = 0  # the input numbered `immediate`
    CONSTANT = auto()  # `immediate` itself
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    FMOD = auto()  # the sign of the dividend, as in C
    POW = auto()  # as in C
    ATAN2 = auto()
    MIN = auto()
    MAX = auto()
    EQ = auto()
    LT = auto()
    LE = auto()
    AND = auto()
    OR = auto()
    NOT = auto()
    SELECT = auto()  # (condition, if true, if false)
    NEG = auto()
    ABS = auto()
    SQRT = auto()
    EXP = auto()
    LN = auto()
    TANH = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    SINH = auto()
    COSH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    LOG2 = auto()
    LOG10 = auto()
    GAMMA = auto()
    LGAMMA = auto()
    CBRT = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()  # to the nearest integer, ties to even
    IS_FINITE = auto()
    TO_FLOAT32 = auto()  # round to the nearest float32
    ROW_SUM = auto()  # the three ROW operations reduce over a row and give each of its cells the result
    ROW_MIN = auto()
    ROW_MAX = auto()


RARE_FUNCTIONS = frozenset({Op.ATAN2, *(op for op in Op if Op.TAN <= op <= Op.CBRT)})
"""Long to compute and seldom used. On a GPU, only an interpreter of their own has them."""


class Instruction(NamedTuple):
    op: Op
    arguments: tuple[int, ...] = ()  # the numbers of earlier instructions
    immediate: float = 0


Formula = tuple[Instruction, ...]
"""The last instruction is the result."""

IDENTITY: Formula = (Instruction(Op.INPUT),)

MAX_INSTRUCTIONS = 48
MAX_INPUTS = 8

Reduction = Literal["sum", "min", "max"]

ROW_REDUCTIONS: dict[Op, Reduction] = {Op.ROW_SUM: "sum", Op.ROW_MIN: "min", Op.ROW_MAX: "max"}
EMPTY_REDUCTIONS: dict[Reduction, float] = {"sum": 0.0, "min": math.nan, "max": -math.inf}


def subformula(formula: Formula, root: int) -> Formula:
    """The instructions that the one numbered `root` needs, renumbered, each distinct one once."""
    needed = {root % len(formula)}
    for number in reversed(range(len(formula))):
        if number in needed:
            needed.update(formula[number].arguments)
    kept: list[Instruction] = []
    seen: dict[tuple[Op, tuple[int, ...], str], int] = {}
    renumbered: dict[int, int] = {}
    for number in sorted(needed):
        op, arguments, immediate = formula[number]
        arguments = tuple(renumbered[argument] for argument in arguments)
        renumbered[number] = seen.setdefault((op, arguments, float(immediate).hex()), len(kept))
        if renumbered[number] == len(kept):
            kept.append(Instruction(op, arguments, immediate))
    return tuple(kept)


def simplified(formula: Formula) -> Formula:
    """Without dead or repeated instructions, and with squares as products."""
    rewritten = list(formula)
    for number, (op, arguments, _) in enumerate(formula):
        if op == Op.POW and formula[arguments[1]] == Instruction(Op.CONSTANT, (), 2):
            rewritten[number] = Instruction(Op.MUL, (arguments[0], arguments[0]))
    return subformula(tuple(rewritten), -1)


def formula_of(tree: tuple | str | float) -> Formula:
    """From nested tuples such as `(Op.ADD, "0", 1.5)`, in which a string numbers an input."""
    instructions: list[Instruction] = []

    def visit(node: tuple | str | float) -> int:
        if isinstance(node, tuple):
            instructions.append(Instruction(node[0], tuple(map(visit, node[1:]))))
        else:
            instructions.append(Instruction(Op.INPUT if isinstance(node, str) else Op.CONSTANT, (), float(node)))
        return len(instructions) - 1

    root = visit(tree)
    return subformula(tuple(instructions), root)
