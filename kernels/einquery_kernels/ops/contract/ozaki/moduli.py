"""The moduli, and the constants that take an integer to its residues and back."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193, 191, 181, 179, 173)
COUNTS = (2, 4, 6, 8, 10, 12, 14, 15, 16, 18, 20)  # a product uses one of these many, from the first on
USUAL_COUNT = 14  # the fewest for data that is rounded. Its error is then about that of a native product
BIT = 64  # logarithms to base 2 are whole numbers of sixty-fourths
LIMB_BITS = 16
CONSTANTS_BYTES = 32  # of one modulus in `constants_table`

_USABLE_SHARE = 0.45  # of the moduli's product, on each side of zero. The rest absorbs the error of `Crt.fractions`


def capacity(count: int) -> int:
    """The logarithm of the greatest sum that so many moduli recover."""
    return math.floor(BIT * math.log2(math.prod(MODULI[:count]) * _USABLE_SHARE))


class Crt(NamedTuple):
    """An integer is `sum(residue * weight) - q * product`, where `q` is `sum(residue * fraction)`, rounded.

    The weights and the product are in limbs, lowest first. A fraction is a weight over the product, in one limb.
    """

    weights: list[list[int]]
    fractions: list[int]
    product: list[int]


def crt(count: int) -> Crt:
    product = math.prod(MODULI[:count])
    weights = [product // modulus * pow(product // modulus, -1, modulus) for modulus in MODULI[:count]]

    def limbs(value: int) -> list[int]:
        return [value >> shift & (1 << LIMB_BITS) - 1 for shift in range(0, product.bit_length(), LIMB_BITS)]

    fractions = [((weight << LIMB_BITS) + product // 2) // product for weight in weights]
    return Crt([limbs(weight) for weight in weights], fractions, limbs(product))


def constants_table() -> np.ndarray:
    """Eight words for each modulus.

    They are its reciprocal rounded up and its negative, as float32; the residues of -2**63 and -2**95; and those of
    the first sixteen powers of 256, a byte each.
    """
    rows = []
    for modulus in MODULI:
        inverse = np.float32(1 / modulus)
        inverse = inverse if float(inverse) * modulus >= 1 else np.nextafter(inverse, np.float32(1))
        floats = np.array([inverse, -modulus], np.float32)
        biases = np.array([-(2**63) % modulus, -(2**95) % modulus], np.int32)
        powers = np.array([pow(256, n, modulus) for n in range(16)], np.uint8)
        rows += [floats.view(np.int32), biases, powers.view(np.int32)]
    return np.concatenate(rows)
