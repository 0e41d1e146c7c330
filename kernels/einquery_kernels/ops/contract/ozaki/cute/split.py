"""Scale and round part of an operand, and write its residues for each modulus in use.

Within a step, the terms come in the order in which the threads hold them, which is the same for both operands.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cutlass import Float64, Int32, Int64

from einquery_kernels.cuda.cute.arithmetic import fma, power_of_two
from einquery_kernels.cuda.cute.trace import (
    Value,
    branch,
    entry_of,
    halves,
    instruction,
    least,
    loop,
    store,
    unpacked,
    when,
)
from einquery_kernels.ops.contract.ozaki.cute import cells as strip
from einquery_kernels.ops.contract.ozaki.cute.residues import Modulus, packed
from einquery_kernels.ops.contract.ozaki.jobs import STEP, THREADS, Cells, Residues, Sizes
from einquery_kernels.ops.contract.ozaki.moduli import BIT

_SIGN = -(1 << 31)


def _two_words(value: Value) -> list[Value]:
    """The nearest integer, plus 2**63."""
    low, high = halves(instruction("cvt.rni.s64.f64", Int64, value))
    return [low, high ^ _SIGN]


def _three_words(value: Value) -> list[Value]:
    """The nearest integer, plus 2**95."""
    upper = instruction("cvt.rzi.s64.f64", Int64, value * Float64(2.0**-32))
    lower = instruction("cvt.rni.s64.f64", Int64, fma(Float64(upper), -(2.0**32), value))
    middle, high = halves(upper + (lower >> 32))
    return [halves(lower)[0], middle, high ^ _SIGN]


def _split(*arguments: Value) -> None:
    cells, sizes, target, constants = unpacked(arguments, Cells, Sizes, Residues)
    place, scaling = strip.place_of(cells, (cells.terms + (STEP - 1)) // STEP), strip.scaling_of(sizes)
    row = strip.row_address(cells, place)

    def write(values: list[Value], words_of: Callable[[Value], list[Value]]) -> None:
        numbers = [words_of(value) for value in values]

        def one(number: Value, address: Value) -> list[Value]:
            modulus = Modulus.read(constants, number)
            store("global", address, packed([modulus.residue(x, modulus.biases[len(x) - 2]) for x in numbers]))
            return [address + target.matrix * Int64(cells.batches)]

        start = target.address + target.matrix * Int64(place.batch) + target.step * Int64(place.run)
        loop(Int32(0), scaling.count, 1, one, [start + Int64(place.row) * STEP + Int64(place.part * strip.CELLS)])

    def work() -> None:
        scale = power_of_two(strip.exponent_of(sizes, scaling, place.batch, least(place.row, cells.rows - 1)))
        values = [value * scale for value in strip.read_step(cells, row, place.part, place.run)]
        branch(scaling.bits < 63 * BIT, lambda: write(values, _two_words), lambda: write(values, _three_words), ())

    when(scaling.count > 0, work)


def make() -> Any:
    return entry_of(_split, THREADS, 3)
