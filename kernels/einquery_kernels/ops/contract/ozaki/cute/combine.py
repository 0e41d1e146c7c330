"""Recover each sum from its residues exactly, round it once, undo the scaling, and store `alpha * sum + beta * c`.

Each count of moduli has code of its own, with the constants in it. It is nearly all integer arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from cutlass import Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute.arithmetic import fma, power_of_two
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    branch,
    entry_of,
    instruction,
    joined,
    least,
    load,
    ptx,
    select,
    store,
    switch,
    unpacked,
    when,
)
from einquery_kernels.ops.contract.cute.einfold import divide
from einquery_kernels.ops.contract.ozaki.cute.cells import entry_at, exponent_of, scaling_of
from einquery_kernels.ops.contract.ozaki.cute.residues import fragment_address, moduli_count, permute
from einquery_kernels.ops.contract.ozaki.jobs import (
    COMBINED_COLUMNS,
    COMBINED_ROWS,
    THREADS,
    TILE_M,
    TILE_N,
    Output,
    Product,
    Sizes,
)
from einquery_kernels.ops.contract.ozaki.moduli import COUNTS, LIMB_BITS, Crt, crt

_CELLS = 4  # of a thread: two columns of two rows, which is one word for each modulus


def _weighed(pairs: Sequence[Values], weights: list[int], totals: Values) -> list[Value]:
    """Add residues times 16-bit weights to each cell's total. Half a word of `pairs` is one cell under two moduli."""
    for words, low, high in zip(pairs, weights[::2], [*weights[1::2], 0], strict=False):
        both = Int32((low | high << LIMB_BITS) - (high >> 15 << 32))
        totals = [
            instruction(f"dp2a.{'hi' if n % 2 else 'lo'}.u32.u32", Int32, both, words[n // 2], total)
            for n, total in enumerate(totals)
        ]
    return list(totals)


def _integers(constants: Crt, pairs: Sequence[Values]) -> list[tuple[Values, Value]]:
    """Each cell's words in two's complement, lowest first, and -1 if it is negative or else 0."""
    halfway = [Int32(1 << LIMB_BITS - 1)] * _CELLS
    quotients = [total >> LIMB_BITS for total in _weighed(pairs, constants.fractions, halfway)]

    def limbs(n: int, carries: Values) -> Values:
        if n >= len(constants.product):
            return carries
        starts = [carry - q * constants.product[n] for q, carry in zip(quotients, carries, strict=True)]
        return _weighed(pairs, [weight[n] for weight in constants.weights], starts)

    words, carries = [], [Int32(0)] * _CELLS
    for n in range(0, max(len(constants.product), 4), 2):
        lows = limbs(n, carries)
        highs = limbs(n + 1, [low >> LIMB_BITS for low in lows])
        words.append([permute(low, high, 0x5410) for low, high in zip(lows, highs, strict=True)])
        carries = [high >> LIMB_BITS for high in highs]
    return list(zip(zip(*words, strict=True), carries, strict=True))


def _magnitude(words: Values, sign: Value) -> list[Value]:
    count = len(words)
    names = ["sub.cc", *["subc.cc"] * (count - 1)]
    text = " ".join(f"{name}.u32 ${n}, ${count + n}, ${2 * count};" for n, name in enumerate(names))
    return ptx(text, [Int32] * count, *(word ^ sign for word in words), sign)


def _rounded(words: Values, sign: Value) -> Value:
    """The nearest float64 to an integer. It takes the top 64 bits, and whether any other is set."""
    words = _magnitude(words, sign)
    window, below = [Int32(0), words[0], words[1], Int32(0)], Int32(0)
    for n in range(2, len(words)):
        higher = words[n - 2] | select(below != 0, Int32(1), 0), words[n - 1], words[n], Int32(32 * (n - 1))
        window = [select(words[n] != 0, new, old) for new, old in zip(higher, window, strict=True)]
        below |= words[n - 2]
    low, middle, high, position = window
    shift = instruction("clz.b32", Int32, high)
    rest, bottom, top = (
        instruction("shf.l.clamp.b32", Int32, under, over, shift)
        for under, over in ((Int32(0), low), (low, middle), (middle, high))
    )
    nearest = instruction("cvt.rn.f64.u64", Float64, joined(bottom | select(rest != 0, Int32(1), 0), top, Int64))
    return nearest * joined(0, ((position - shift + 1023) << 20) | (sign << 31), Float64)


def _cells(count: int, first: Value, stride: Value) -> list[Value]:
    loaded = [*(load("global", first + stride * n, Int32)[0] for n in range(count)), Int32(0)]
    pairs = [[permute(x, y, 0x5140), permute(x, y, 0x7362)] for x, y in zip(loaded[::2], loaded[1::2], strict=False)]
    return [_rounded(*integer) for integer in _integers(crt(count), pairs)]


def _write(out: Output, beta: Value, offsets: Values, cells: Values, inside: Values) -> None:
    """Two cells of one row. The offset of one that is not `inside` is that of another cell."""

    def added() -> list[Value]:
        return [fma(beta, load("global", out.c + at, Float64)[0], x) for at, x in zip(offsets, cells, strict=True)]

    def singly() -> None:
        for at, cell, wanted in zip(offsets, totals, inside, strict=True):
            store("global", out.address + at, [cell], only_if=wanted)

    totals, first = branch(out.c != 0, added, lambda: cells, cells), out.address + offsets[0]
    is_vector = inside[1] & (offsets[1] - offsets[0] == 8) & ((first & 15) == 0)
    branch(is_vector, lambda: store("global", first, totals), singly, ())


def _combine(*arguments: Value) -> None:
    product, out, a_sizes, b_sizes, alpha, beta = unpacked(arguments, Product, Output, Sizes, Sizes)
    thread = cute.arch.thread_idx()[0]
    rest, across = divide(cute.arch.block_idx()[0], (out.columns + (COMBINED_COLUMNS - 1)) // COMBINED_COLUMNS)
    batch, down = divide(rest, (out.rows + (COMBINED_ROWS - 1)) // COMBINED_ROWS)
    count = moduli_count(product)
    lane, first_row, first_column = (thread >> 2) & 31, down * COMBINED_ROWS, across * COMBINED_COLUMNS
    rows = [first_row + (lane >> 2) + 8 * n for n in range(2)]
    columns = [first_column + (thread >> 7 << 5) + (thread & 3) * 8 + (lane & 3) * 2 + n for n in range(2)]

    def lines(numbers: Values, end: Value, sizes: Sizes, table: Value) -> list[tuple[Value, Value, Value]]:
        """The exponent and the offset of some rows or columns, and whether there is such a one."""
        scaling, pairs = scaling_of(sizes), [(least(number, end - 1), number < end) for number in numbers]
        return [(exponent_of(sizes, scaling, batch, at), entry_at(table, at), inside) for at, inside in pairs]

    def work() -> None:
        first = fragment_address(product, batch, first_row, first_column) + Int64(thread * _CELLS)
        stride = Int64(product.batches * product.row_tiles) * Int64(product.column_tiles) * (TILE_M * TILE_N)
        cases = {option: partial(_cells, option, first, stride) for option in COUNTS}
        integers = iter(switch(count, cases, [Float64(0)] * _CELLS))
        exponents, offsets, inside = zip(*lines(columns, out.columns, b_sizes, out.column_table), strict=True)
        base = entry_at(out.batch_table, batch)
        for exponent, offset, is_row in lines(rows, out.rows, a_sizes, out.row_table):
            cells = [next(integers) * power_of_two(-exponent - other) * alpha for other in exponents]
            _write(out, beta, [base + offset + at for at in offsets], cells, [is_row & x for x in inside])

    when(count > 0, work)


def make() -> Any:
    return entry_of(_combine, THREADS, 5)
