"""The numbers that the formula interpreter and its assembler agree on.

A thread holds CELLS cells of one row in an accumulator, and has private slots in shared memory for other such vectors
and for scalars, which are values that do not change along the row. An instruction is two 64-bit words: its opcode, `a`,
`b` and `target` (16 bits each), then an immediate. An opcode stands for a code and a form. Slots are named by their
byte offset. An instruction that reads or writes a view has the position of its access as the immediate.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum, auto

from einquery_kernels.cuda.encoding import Read, Write
from einquery_kernels.formula import RARE_FUNCTIONS, Op

CELLS = 16
MAX_THREADS = 512
POINTERS = 32  # a formula's inputs, and the results of its ROW operations when those ran as separate passes
EXCHANGE_BYTES = 8 * MAX_THREADS // 32  # shared memory ahead of the slots, where warps meet
SCRATCH_BYTES = 16  # at the start of a thread's slots
IMMEDIATE = 0xFFFF  # in place of a scalar slot


class Code(IntEnum):
    NEXT = 0  # move to the next step and jump to the immediate. After the last, move to the first and go on
    LOAD = auto()  # from pointer `a`. `b` is an element word
    LOAD_DENSE = auto()  # the same where columns are neighbours. The form numbers one of DENSE_READS
    LOAD_SCALAR = auto()
    OUTPUT = auto()
    OUTPUT_DENSE = auto()
    OUTPUT_SCALAR = auto()  # scalar `a`, from the row's first thread
    FETCH = auto()  # accumulator = vector `a`
    SPREAD = auto()  # accumulator = scalar `a`
    SPILL = auto()  # vector `target` = accumulator
    UNARY = auto()  # the form is the operation, here and below. MUL squares
    BINARY = auto()  # with operand `a`, which is a scalar if `b` is 1
    BY_SCALAR = auto()
    BY_FLOAT64 = auto()  # with the dense input at pointer `a`
    BY_FLOAT32 = auto()
    SCALAR = auto()  # scalar `target` = operation(`a`, `b`). CONSTANT copies `a`
    TEST = auto()  # note which cells are true. SELECT then has two operands, and takes its first in those
    TEST_SCALAR = auto()
    TEST_MASK = auto()  # the dense bytes at pointer `a`
    FOLD = auto()  # scalar `target` = scalar `a` with this thread's cells or, if `b`, the row's. MUL sums squares
    ACCUMULATE = auto()  # vector `target` = operation(vector `target`, accumulator)


# With the bytes in an element.
DENSE_READS = ((Read.BITS, 8), (Read.F32, 4), (Read.F16, 2), (Read.BF16, 2), (Read.I32, 4), (Read.U32, 1))
DENSE_WRITES = ((Write.BITS, 8), (Write.F32, 4), (Write.F16, 2), (Write.BF16, 2), (Write.BOOL, 1))

# An element word is the log2 of the element's size, plus this flag, plus its Read or Write shifted left.
TABLED_COLUMNS = 4
CONVERSION_SHIFT = 3

# In the form of a BINARY: the accumulator is the second argument.
REVERSED = 64

COMMUTING = (Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.EQ, Op.AND, Op.OR)
BY_SCALAR_OPS = (Op.ADD, Op.SUB, Op.MUL, Op.DIV)
BY_INPUT_OPS = (Op.ADD, Op.SUB, Op.MUL)
_ORDERED = (Op.SUB, Op.DIV, Op.LT, Op.LE, Op.SELECT, Op.FMOD, Op.POW, Op.ATAN2)
_UNARY = (Op.NOT, *(op for op in Op if Op.NEG <= op <= Op.TO_FLOAT32))
_FORMS: dict[Code, Sequence[int]] = {
    Code.LOAD_DENSE: range(len(DENSE_READS)),
    Code.OUTPUT_DENSE: range(len(DENSE_WRITES)),
    Code.UNARY: (*_UNARY, Op.MUL),
    Code.BINARY: (*COMMUTING, *_ORDERED, *(op + REVERSED for op in _ORDERED)),
    Code.BY_SCALAR: BY_SCALAR_OPS,
    Code.BY_FLOAT64: BY_INPUT_OPS,
    Code.BY_FLOAT32: BY_INPUT_OPS,
    Code.SCALAR: (*_UNARY, *COMMUTING, *_ORDERED, Op.CONSTANT),
    Code.FOLD: (Op.ADD, Op.MIN, Op.MAX, Op.MUL),
    Code.ACCUMULATE: (Op.ADD, Op.MIN, Op.MAX),
}


class Tier(IntEnum):
    """An interpreter has the opcodes of one tier and of those before it. Fewer opcodes need fewer registers."""

    LEAN = 0
    FULL = auto()
    RARE = auto()


def tier_of(code: Code, form: int) -> Tier:
    op = form % REVERSED if code in (Code.UNARY, Code.BINARY, Code.SCALAR) else None
    if op in RARE_FUNCTIONS:
        return Tier.RARE
    return Tier.FULL if code in (Code.LOAD, Code.OUTPUT) or op in (Op.FMOD, Op.POW, Op.SIN, Op.COS) else Tier.LEAN


_INSTRUCTIONS = sorted(((code, form) for code in Code for form in _FORMS.get(code, (0,))), key=lambda i: tier_of(*i))
OPCODES = {instruction: opcode for opcode, instruction in enumerate(_INSTRUCTIONS)}

LEAN_THREADS = 768
LEAN_POINTERS = 8

# The wide interpreter is the lean one with more cells to a thread, and rows that may be spread over a cluster of
# blocks. A FOLD's `b` then counts the folds over a row from 1.
WIDE_CELLS = 32
CLUSTER_BLOCKS = 8
CLUSTER_FOLDS = 4
CLUSTER_WARPS = CLUSTER_BLOCKS * MAX_THREADS // 32
CLUSTER_BYTES = 16 * CLUSTER_FOLDS * (1 + CLUSTER_WARPS)  # of shared memory, after the slots
