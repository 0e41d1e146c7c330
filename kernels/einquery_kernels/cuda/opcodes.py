"""The numbers that the formula interpreter and its assembler agree on.

A thread holds CELLS cells of one row in an accumulator, and has private slots in shared memory for other such vectors
and for scalars, which are values that do not change along the row. An instruction is two 64-bit words: `code` and
`form` (8 bits each), `a`, `b` and `target` (16 bits each), then an immediate. Slots are named by their byte offset.
"""

from __future__ import annotations

from enum import IntEnum, auto

CELLS = 16
MAX_THREADS = 512
POINTERS = 32  # a formula's inputs, and the results of its ROW operations when those ran as separate passes
EXCHANGE_BYTES = 8 * MAX_THREADS // 32  # shared memory ahead of the slots, where warps meet
SCRATCH_BYTES = 16  # at the start of a thread's slots
IMMEDIATE = 0xFFFF  # in place of a scalar slot


class Code(IntEnum):
    SEEK = 0  # move to this step's cells. The immediate locates the terms that give their first column
    NEXT = auto()  # jump to the immediate, until every step is done
    LOAD = auto()  # from pointer `a`, converting by Read `b`. The immediate locates the access
    LOAD_SCALAR = auto()
    OUTPUT = auto()  # converting by Write `b`
    OUTPUT_SCALAR = auto()  # scalar `a`, from the row's first thread
    FETCH = auto()  # accumulator = vector `a`
    SPREAD = auto()  # accumulator = scalar `a`
    SPILL = auto()  # vector `target` = accumulator
    UNARY = auto()  # `form` is the operation, here and below
    BINARY = auto()  # with operand `a`, which is a scalar if `b` is 1
    BY_SCALAR = auto()  # ADD, SUB, MUL or DIV by scalar `a`
    SCALAR = auto()  # scalar `target` = operation(`a`, `b`)
    TEST = auto()  # note which cells are true. SELECT then has two operands, and takes its first in those
    TEST_SCALAR = auto()
    FOLD = auto()  # scalar `target` = ADD, MIN or MAX of scalar `a` and this thread's cells
    ROW = auto()  # scalar `target` = ADD, MIN or MAX of scalar `a` over the row's threads


class Read(IntEnum):
    """How stored bits become a float64 or, for the last three, an int64."""

    BITS = 0
    F32 = auto()
    F16 = auto()
    BF16 = auto()
    I8 = auto()
    I16 = auto()
    I32 = auto()
    I64 = auto()
    U32 = auto()  # and every narrower unsigned type
    U64 = auto()
    EXTEND8 = auto()
    EXTEND16 = auto()
    EXTEND32 = auto()


class Write(IntEnum):
    """How a float64 or, for the last two, a 64-bit integer becomes bits, of which the low ones are stored."""

    BITS = 0
    F32 = auto()
    F16 = auto()
    BF16 = auto()
    INTEGER = auto()
    U64 = auto()
    BOOL = auto()
    I64_TO_F32 = auto()
    U64_TO_F32 = auto()


# In the form of a BINARY: the accumulator is the second argument.
REVERSED = 64

# The form of a LOAD or an OUTPUT is the log2 of the element's size, plus these.
TABLED_COLUMNS = 4

# The flags of an index term, above its shift.
TERM_IS_TABLE = 1 << 8
TERM_HAS_NEXT = 1 << 9
TERM_DIVIDES = 1 << 10  # or else the rest of the index is known to be under the extent
