"""Sizes and records on which the launch code and the kernels must agree.

The fields of a record are ints on the host, and the DSL's integers in a kernel. A row is a line of either operand
along K. Its *size* is the logarithm of its Euclidean norm, rounded up, in units of `moduli.BIT`.

An operand's residues lie as `[modulus][batch][step][row][STEP]` bytes. A product's lie as
`[modulus][batch][rows / 16][columns / 32][lane][16]`, which is how a warp holds them: a lane's byte i is in row
`lane // 4 + 8 * (i // 2 % 2)` and column `8 * (i // 4) + 2 * (lane % 4) + i % 2`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

THREADS = 256
STEP = 128  # terms
STRIP_ROWS = 32  # that a block surveys or splits
TILE_M, TILE_N = 128, 256
MOST_TERMS = 1 << 15  # in one launch of a product, whose sums must fit int32
COMBINED_ROWS, COMBINED_COLUMNS = 16, 64  # of a block
SURVEY_BYTES = 24  # of one row's record for one run of steps
SURVEY_SHARED_BYTES = THREADS * SURVEY_BYTES
MMA_SHARED_BYTES = 2 * (TILE_M + TILE_N) * STEP
SIZE_BIAS = 1 << 20  # makes any size positive

# A verdict is int32 words: a flag that is set if the data is refused, and at these bytes a `Scaling` for each operand.
SCALING_AT = (16, 32)
VERDICT_WORDS = 12
SUMMARY_WORDS = 8


class Summary(NamedTuple):
    """The maxima over an operand's rows, but for rows of zeros. They are int32 words that start at 0."""

    unfit: Any  # 1 if a norm is not finite, or too large or small to scale
    exact_bits: Any  # the size at which a row is whole numbers
    zeros: Any
    deficit: Any  # the mean over K of log2(root mean square / |cell|), to which zeros add nothing
    largest: Any  # SIZE_BIAS + size
    smallest: Any  # SIZE_BIAS - size


class Scaling(NamedTuple):
    """A row is multiplied by 2 to the power `(bits - max(size, least_size)) // BIT`."""

    count: Any  # of moduli, or 0 if the data is refused
    bits: Any
    least_size: Any
    unused: Any = 0


class Cells(NamedTuple):
    """Part of an operand. A cell is at `source` plus its entry in each of three tables of byte offsets."""

    source: Any
    batch_table: Any
    row_table: Any
    term_table: Any
    batches: Any
    rows: Any
    terms: Any
    along_k: Any  # whether neighbours in memory lie along K


class Residues(NamedTuple):
    """Where an operand's residues start, and their strides in bytes."""

    address: Any
    step: Any
    matrix: Any


class Product(NamedTuple):
    """The residues of one panel of the result."""

    address: Any
    verdict: Any
    constants: Any
    batches: Any
    row_tiles: Any
    column_tiles: Any
    resumed: Any  # whether it already holds the sums of earlier terms


class Output(NamedTuple):
    """Where one panel of the result goes. The tables hold byte offsets from `address`, and from `c` if that is set."""

    address: Any
    c: Any
    batch_table: Any
    row_table: Any
    column_table: Any
    rows: Any
    columns: Any


class Sizes(NamedTuple):
    """The int32 sizes of a panel's rows, and how they are to be scaled."""

    address: Any
    batch_bytes: Any
    scaling: Any
