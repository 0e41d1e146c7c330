"""An estimate of the values that a term can have, by interval arithmetic. Whoever relies on it must check it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from einquery_kernels.formula import Op
from einquery_kernels.ops.interpreter.reference import ARITHMETIC
from einquery_server.graph.axes import cells
from einquery_server.graph.inputs import Cells, Given, Input, is_on_host
from einquery_server.graph.nodes import Aggregate, Fallback, Gather, Stored
from einquery_server.graph.ordering import NthLeast, Ranges
from einquery_server.graph.terms import Apply, Const, Node, Read, Term
from einquery_server.graph.variables import Environment, Unmet, Variable

_ROUNDING = {Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT}
_KEEP_WHOLE = {Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS, Op.MIN, Op.MAX, Op.FMOD, Op.TO_FLOAT32, Op.SELECT}
_DEEPEST = 12  # nodes


class Span(NamedTuple):
    """Bounds on the finite values."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False


class Spans:
    """`assume` is given what is learnt of a float input or an argument, and makes the plan depend on it."""

    def __init__(self, assume: Callable[[Variable[Any]], Any], generic: bool) -> None:
        self._assume, self._generic = assume, generic
        self._found: dict[Term, Span] = {}
        self.finite = True  # whether every input met so far is

    def of(self, term: Term, depth: int = 0) -> Span:
        if term not in self._found:
            self._found[term] = Span(0, 1, True) if term.is_truth and term.axes else self._span(term, depth)
        return self._found[term]

    def _span(self, term: Term, depth: int) -> Span:
        if isinstance(term, Const):
            return Span(term.value, term.value, term.value.is_integer()) if term.value == term.value else Span()
        if isinstance(term, Read):
            is_hidden = depth >= _DEEPEST or (isinstance(term.node, Input) and not is_on_host(term))
            return Span(whole=term.node.dtype.kind in "iu") if is_hidden else self._of_node(term.node, depth + 1)
        assert isinstance(term, Apply)
        if term.is_truth:
            return Span(0, 1, True)
        if term.op == Op.DIV and term.args[1].axes and (averaged := _summand(term.args[0])):  # most likely a mean
            return self.of(averaged, depth + 1)._replace(whole=False) if self.of(term.args[1], depth).whole else Span()
        args = [arg for arg in term.args[term.op == Op.SELECT :] if term.op != Op.SELECT or not _is_filler(arg)]
        spans = [self.of(arg, depth) for arg in args] or [Span()]
        whole = term.op in _ROUNDING or (term.op in _KEEP_WHOLE and all(span.whole for span in spans))
        return Span(*_bounds(term.op, spans, len(set(args)) < len(args)), whole)

    def _of_node(self, node: Node, depth: int) -> Span:
        match node:
            case Input() if node.dtype.kind in "iub":
                return Span(*node.cells.bounds(), True)
            case Input():
                self.finite &= node.cells.finite()
                least, greatest = self._assume(node.cells).extremes
                spare = (greatest / 4 - least / 4) * self._generic
                span = Span(max(least - spare, 0 if least >= 0 else -math.inf), greatest + spare)
                self._assume(_Within(node.cells, span))
                return span
            case Given() if not node.axes:
                value = float(self._assume(node.value))
                self._assume(_Unchanged(node.value, value))
                return self.of(Const(value))
            case Stored(term=inner) | Gather(source=inner) | Fallback(fast=inner) | NthLeast(values=inner):
                return self.of(inner, depth)
            case Aggregate(op="min" | "max", term=inner) | Ranges(kind="min" | "max", inputs=[inner]):
                return self.of(inner, depth)
            case Aggregate(term=inner) | Ranges(kind="sum", inputs=[inner]):
                count = cells(node.over) if isinstance(node, Aggregate) else node.over.extent
                low, high, whole = self.of(inner, depth)
                return Span(min(low, 0) * count, max(high, 0) * count, whole)
        return Span(whole=node.dtype.kind in "iu")


@dataclass(frozen=True, eq=False)
class _Within(Variable[None]):
    reads_tables = True
    cells: Cells
    span: Span

    def evaluate(self, env: Environment) -> None:
        least, greatest = env[self.cells].extremes
        if least < self.span.low or greatest > self.span.high:
            raise Unmet


@dataclass(frozen=True, eq=False)
class _Unchanged(Variable[None]):
    """The assumption that an argument, such as the width of a bin, keeps its value."""

    argument: Variable[np.ndarray]
    value: float

    def evaluate(self, env: Environment) -> None:
        if env[self.argument] != self.value:
            raise Unmet


def _summand(term: Term) -> Term | None:
    node = term.node if isinstance(term, Read) else None
    if isinstance(node, Aggregate) and node.op == "sum":
        return node.term
    return node.inputs[0] if isinstance(node, Ranges) and node.kind == "sum" else None


def _is_filler(term: Term) -> bool:
    """Whether it is what a cell holds that an extreme or a quantile leaves out."""
    return isinstance(term, Const) and not math.isfinite(term.value)


def _bounds(op: Op, args: list[Span], is_square: bool) -> tuple[float, float]:
    first, last = args[0], args[-1]
    if op in (Op.SELECT, Op.TO_FLOAT32):
        return min(first.low, last.low), max(first.high, last.high)
    if op in (Op.SIN, Op.COS):
        return -1, 1
    if op == Op.FMOD:
        most = max(-last.low, last.high)
        return -most * (first.low < 0), most
    if op == Op.TAN or op not in ARITHMETIC or (op == Op.DIV and last.low <= 0 <= last.high):
        return Span()[:2]
    # Every other function is monotonic between the ends of an interval and these points.
    points = [[low, high, *(x for x in (-1.0, 0.0, 1.0) if low < x < high)] for low, high, _ in args]
    corners = [(x, x) for x in points[0]] if is_square else list(itertools.product(*points))
    with np.errstate(all="ignore"):
        values = ARITHMETIC[op](*np.array(corners, np.float64).T)
    values = values[~np.isnan(values)]
    return (float(values.min()), float(values.max())) if len(values) else Span()[:2]
