"""Choose each operand's `Scaling` and the number of moduli, so that every cell keeps a native product's error bound.

That bound is `t * 2**-53 * S`, for a sum of `t` products other than zero whose magnitudes add up to `S`. Take each
row in units of its root mean square, with `k` terms.

- Rounding both rows to `b` bits of their norms moves a sum by at most `2 * k**1.5 * 2**-b`.
- Two rows share at least `t = k - (the most zeros of one operand) - (those of the other)` terms.
- A mean is at least the geometric mean, so `S >= t * 2**(-E / t)`, where `-E` is the sum of the logarithms of those
  terms. The summaries' deficits bound that over all of a row's cells. Leaving out the `r` that meet a zero takes away
  at most `r / 2 * log2(k / r)` more, since their squares add up to at most `k`.

That gives `b`. An operand that is whole numbers at fewer bits is not rounded at all, and needs no such bound.

Rows that differ only opposite zeros give sums of the same terms. So if one operand has zeros, and the other is
rounded, all the other's rows get the scale of its largest, and that is at least 1, which keeps whole numbers.
"""

from __future__ import annotations

import math
from typing import Any

from cutlass import Float64, Int32

from einquery_kernels.cuda.cute.trace import Value, branch, entry_of, greatest, least, load, select, store
from einquery_kernels.ops.contract.ozaki.cute.summarise import log2, rounded_up
from einquery_kernels.ops.contract.ozaki.jobs import SCALING_AT, SIZE_BIAS, Scaling, Summary
from einquery_kernels.ops.contract.ozaki.moduli import BIT, COUNTS, USUAL_COUNT, capacity

_SIGNIFICAND = 53
_MOST_BITS = 95 * BIT - 1  # `split` has three words for a cell
_TOO_MANY = 1 << 24


def _bits_for_bound(terms: Value, a: Summary, b: Summary) -> Value:
    k, shared = Float64(terms), terms - a.zeros - b.zeros
    t = Float64(greatest(shared, Int32(2)))

    def deficit(own: Summary, other: Summary) -> Value:
        share = least(Float64(other.zeros) / k, Float64(1 / math.e))
        return Float64(own.deficit) / Float64(BIT) + select(other.zeros > 0, share * log2(share) * -0.5, 0.0)

    # The result's own rounding takes one of the `t` units.
    bits = log2(k) * 1.5 - log2(t * (t - 1.0)) + (deficit(a, b) + deficit(b, a)) * k / t + (_SIGNIFICAND + 1.0)
    bits = rounded_up(least(bits, Float64(_TOO_MANY // BIT)))
    return select(shared >= 2, greatest(bits, Int32(_SIGNIFICAND * BIT)), _TOO_MANY)


def _scaling(bound_bits: Value, own: Summary, other: Summary) -> tuple[Value, Value]:
    """Rounded rows take half of what some count holds, so that most partners give an operand the same residues."""
    largest, smallest, alike = own.largest - SIZE_BIAS, SIZE_BIAS - own.smallest, other.zeros > 0
    wanted = select(alike, greatest(bound_bits + largest - smallest, largest), bound_bits)
    rounded = Int32(_TOO_MANY)
    for count in reversed(COUNTS[COUNTS.index(USUAL_COUNT) :]):
        rounded = select(wanted <= capacity(count) // 2, capacity(count) // 2, rounded)
    is_exact = own.exact_bits <= least(rounded, Int32(_MOST_BITS))
    return select(is_exact, own.exact_bits, rounded), select(alike & ~is_exact, largest, -SIZE_BIAS)


def _suits(kept: Value, scaling: Scaling) -> Value:
    """Whether residues that were taken under another `Scaling` are those that this one gives."""

    def compare() -> list[Value]:
        old = Scaling(*load("global", kept, Int32, 4))
        same = (old.count >= scaling.count) & (old.bits == scaling.bits) & (old.least_size == scaling.least_size)
        return [select(same, Int32(1), 0)]

    return branch(kept != 0, compare, lambda: [1], [Int32(0)])[0] != 0


def _decide(verdict: Value, terms: Value, a_summary: Value, b_summary: Value, a_kept: Value, b_kept: Value) -> None:
    a, b = (Summary(*(load("global", at + 4 * n, Int32)[0] for n in range(6))) for at in (a_summary, b_summary))
    bound_bits = _bits_for_bound(terms, a, b)
    sides = _scaling(bound_bits, a, b), _scaling(bound_bits, b, a)
    count = Int32(0)
    for option in reversed(COUNTS):
        count = select(sides[0][0] + sides[1][0] <= capacity(option), option, count)
    accepted = (count > 0) & ((a.unfit | b.unfit) == 0)
    for kept, side in zip((a_kept, b_kept), sides, strict=True):
        accepted &= _suits(kept, Scaling(count, *side))
    store("global", verdict, [select(accepted, Int32(0), 1)])
    for at, side in zip(SCALING_AT, sides, strict=True):
        store("global", verdict + at, Scaling(select(accepted, count, 0), *side, Int32(0)))


def make() -> Any:
    return entry_of(_decide, 1)
