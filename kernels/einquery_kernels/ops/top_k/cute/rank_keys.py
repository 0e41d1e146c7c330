"""A cell's key for top-k: a signed integer that is least for the best cell."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cutlass import Int32, Int64

from einquery_kernels.cuda.cute.trace import Value, load, select

WORST = (1 << 63) - 1


def word_of(size: int) -> Any:
    return Int64 if size == 8 else Int32


def top_bits(address: Value, size: int) -> Value:
    return load("global.nc", address, word_of(size), bits=8 * size)[0] << (word_of(size).width - 8 * size)


def keying(size: int, *patterns: Value) -> Callable[[Value], Value]:
    """The patterns are 64 bits, for an element at the top: infinity (0 for integers), a sign flip and an order flip."""
    word = word_of(size)
    top = (1 << word.width - 1) - 1
    infinity, sign_flip, order_flip = (word(pattern >> 64 - word.width) for pattern in patterns)

    def key_of(bits: Value) -> Value:
        magnitude = bits & top
        as_float = select(magnitude > infinity, top, select(bits < 0, -magnitude, magnitude))
        return select(infinity != 0, as_float, bits ^ sign_flip) ^ order_flip

    return key_of


def wide_key(address: Value, size: int, *patterns: Value) -> Value:
    """The key of the cell at an address, at the top of 64 bits."""
    return Int64(keying(size, *patterns)(top_bits(address, size))) << 64 - word_of(size).width
