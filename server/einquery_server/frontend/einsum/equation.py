"""Einsum equations: NumPy's notation, and parentheses in the output to fold axes into one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from einquery_server.errors import RequestError

_DOTS = "..."
_INDEX = r"[0-9A-Za-z\xc0-\ud7ff\ue000-\U0010ffff]"  # opt_einsum counts on from U+00C0, through spaces and marks too
_SPACE = re.compile(r"[ \t-\r\x1c-\x1f\x85\xa0]+")
_SUBSCRIPTS = re.compile(rf"{_INDEX}*+(\.\.\.)?{_INDEX}*+")
_OUTPUT_PART = re.compile(rf"\(((?:{_INDEX}|\.\.\.)++)\)|({_INDEX}|\.\.\.)")


@dataclass(frozen=True)
class Equation:
    """The axes that an ellipsis stands for are named dim_0, dim_1 and so on."""

    inputs: tuple[tuple[str, ...], ...]
    groups: tuple[tuple[str, ...], ...]  # the indices that each axis of the result is folded from

    @property
    def output(self) -> tuple[str, ...]:
        return tuple(index for group in self.groups for index in group)


def invalid(message: str) -> RequestError:
    return RequestError("invalid_einsum", message)


def parse(text: str, ranks: Sequence[int]) -> Equation:
    """Parse an equation for operands of the given ranks.

    >>> parse("b...d,de", [3, 2]).groups
    (('dim_0',), ('b',), ('e',))
    >>> parse("bhd,hde->(bh)e", [3, 3]).groups
    (('b', 'h'), ('e',))
    """
    left, arrow, right = _SPACE.sub("", text).partition("->")
    subscripts = left.split(",")
    if len(subscripts) != len(ranks):
        raise invalid(f"the equation has {len(subscripts)} operands, but {len(ranks)} were given")
    spare = []
    for number, (subscript, rank) in enumerate(zip(subscripts, ranks, strict=True)):
        if not _SUBSCRIPTS.fullmatch(subscript):
            raise invalid(
                f"operand {number}'s subscripts {subscript[:60]!r} must be letters or digits, with at most one '...'"
            )
        spare.append(rank - len(subscript.replace(_DOTS, "")))
        if spare[-1] < 0 or (spare[-1] and _DOTS not in subscript):
            raise invalid(f"operand {number} has {rank} axes, which its subscripts {subscript[:60]!r} do not match")
    dots = tuple(f"dim_{n}" for n in range(max(spare)))
    inputs = tuple(_indices(s, dots[len(dots) - n :]) for s, n in zip(subscripts, spare, strict=True))
    counts = Counter(index for indices in inputs for index in indices)
    if not arrow:
        once = sorted(index for index, count in counts.items() if count == 1 and index not in dots)
        return Equation(inputs, tuple((index,) for index in (*dots, *once)))
    if _OUTPUT_PART.sub("", right) or right.count(_DOTS) > 1:
        raise invalid(f"the output {right[:60]!r} must be indices and at most one '...', perhaps in parentheses")
    if dots and _DOTS not in right:
        raise invalid("the operands have axes under '...', so the output needs '...' too")
    groups: list[tuple[str, ...]] = []
    for folded, single in _OUTPUT_PART.findall(right):
        groups += filter(None, [_indices(folded, dots)]) if folded else [(i,) for i in _indices(single, dots)]
    equation = Equation(inputs, tuple(groups))
    for index, count in Counter(equation.output).items():
        if count > 1 or index not in counts:
            raise invalid(f"the output index {index!r} {'is repeated' if count > 1 else 'is in no operand'}")
    return equation


def _indices(subscript: str, dots: tuple[str, ...]) -> tuple[str, ...]:
    before, found, after = subscript.partition(_DOTS)
    return (*before, *(dots if found else ()), *after)
