"""What the kernels share: where the rows are, and signed integer keys that have the order of floats."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cutlass import Float32, Float64, Int32, Int64

from einquery_kernels.cuda.cute.terms import offset_of
from einquery_kernels.cuda.cute.trace import Value, bitcast, greatest, least, load, select, switch


class Rows(NamedTuple):
    """The first arguments of each kernel."""

    words: Value
    row_terms: Value
    rank_terms: Value
    values: Value
    ranks: Value
    out: Value
    count: Value
    length: Value
    size: Value  # of a cell, in bytes

    def start(self, row: Value) -> Value:
        return self.values + offset_of(self.words, self.row_terms, row)

    def rank(self, row: Value, added: Value) -> Value:
        (given,) = load("global.nc", self.ranks + offset_of(self.words, self.rank_terms, row), Int64)
        return least(greatest(least(given, self.length) + added, Int64(0)), self.length - 1)

    def by_word(self, body: Callable[[Any], None]) -> None:
        """Run `body(the integer type as wide as a cell)`."""
        switch(self.size, {4: partial(body, Int32), 8: partial(body, Int64)})


def nan_key(word: Any) -> int:
    """The greatest key, which every NaN has."""
    return int((1 << word.width - 1) - 1)


def _flipped(bits: Value) -> Value:
    """Turns a float's bits into its key, and back."""
    return bits ^ ((bits >> type(bits).width - 1) & nan_key(type(bits)))


def key_at(address: Value, word: Any) -> Value:
    (bits,) = load("global.nc", address, word)
    infinity = 0x7F8 << 20 if word is Int32 else 0x7FF << 52
    return select(bits & nan_key(word) > infinity, nan_key(word), _flipped(bits))


def value_of(key: Value) -> Value:
    return Float64(bitcast(_flipped(key), Float32 if type(key) is Int32 else Float64))
