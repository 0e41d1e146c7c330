"""Residues of integers, in a few instructions each, and the store that ends a tile of a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from einquery_kernels.cuda.cute.trace import Value, Values, bitcast, branch, instruction, load, store
from einquery_kernels.ops.contract.ozaki.jobs import SCALING_AT, TILE_M, TILE_N, Product
from einquery_kernels.ops.contract.ozaki.moduli import CONSTANTS_BYTES


class Modulus(NamedTuple):
    """One row of `moduli.constants_table`."""

    inverse: Value
    negative: Value
    biases: Values
    powers: Values

    @classmethod
    def read(cls, table: Value, number: Value) -> Modulus:
        address = table + Int64(number * CONSTANTS_BYTES)
        inverse, negative, *biases = load("global.nc", address, Int32, 4)
        powers = load("global.nc", address + 16, Int32, 4)
        return cls(bitcast(inverse, Float32), bitcast(negative, Float32), biases, powers)

    def residue(self, words: Values, addend: Value) -> Value:
        """Of a small `addend` plus an unsigned integer, whose words come lowest first.

        Weighing its bytes leaves a number under 2**20. Those bits are also a subnormal float32, in which the rest of
        the division is exact, and runs on units that would be idle.
        """
        for word, powers in zip(words, self.powers, strict=False):
            addend = instruction("dp4a.u32.u32", Int32, word, powers, addend)
        small = bitcast(addend, Float32)
        quotient = instruction("mul.rm.f32", Float32, small, self.inverse)
        return bitcast(instruction("fma.rn.f32", Float32, quotient, self.negative, small), Int32)


def permute(low: Value, high: Value, selector: int) -> Value:
    return instruction("prmt.b32", Int32, low, high, Int32(selector))


def packed(residues: Values) -> list[Value]:
    """Four to a word."""
    pairs = [permute(*residues[n : n + 2], 0x0040) for n in range(0, len(residues), 2)]  # type: ignore[call-arg]
    return [permute(*pairs[n : n + 2], 0x5410) for n in range(0, len(pairs), 2)]  # type: ignore[call-arg]


def moduli_count(product: Product) -> Value:
    return load("global", product.verdict + SCALING_AT[0], Int32)[0]


def fragment_address(product: Product, matrix: Value, row: Value, column: Value) -> Value:
    """Of the 16 rows and 32 columns that start at a position."""
    first_row = Int64(matrix) * Int64(product.row_tiles * TILE_M) + Int64(row)
    return product.address + first_row * Int64(product.column_tiles * TILE_N) + Int64(column * 16)


def store_sums(product: Product, matrix: Value, column: Value, strips: Sequence[tuple[Value, Values]]) -> None:
    """A strip is its first row, and a lane's sums for those 16 rows in the tensor core's order."""
    modulus = Modulus.read(product.constants, matrix // product.batches)

    def write(resumed: bool) -> None:
        for row, sums in strips:
            start = fragment_address(product, matrix, row, column) + Int64(cute.arch.lane_idx() * 16)
            for first in range(0, len(sums), 16):
                earlier = [Int32(0)] * 16
                if resumed:
                    words = load("global", start + 32 * first, Int32, 4)
                    earlier = [permute(word, Int32(0), 0x4440 + n) for word in words for n in range(4)]
                own = [modulus.residue([sums[first + n]], earlier[n]) for n in range(16)]
                store("global", start + 32 * first, packed(own))

    branch(product.resumed != 0, lambda: write(True), lambda: write(False), ())
