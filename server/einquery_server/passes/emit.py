"""Give each node of an optimised graph to a step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from einquery_kernels.formula import Formula
from einquery_server.graph import nodes
from einquery_server.graph.axes import Axis, extents, union
from einquery_server.graph.bins import Binned
from einquery_server.graph.carried import Carried
from einquery_server.graph.inputs import ONE, Given, Input
from einquery_server.graph.ordering import Inverse, NthLeast, Ranges
from einquery_server.graph.rewrite import Graph, read_by
from einquery_server.graph.searches import Search, Within
from einquery_server.graph.sparse import Sparse
from einquery_server.graph.terms import Node, Read, Term
from einquery_server.passes.emit_sparse import sparse_step
from einquery_server.passes.formulas import formula_of
from einquery_server.passes.views import folded_view, view
from einquery_server.runtime import steps
from einquery_server.runtime.steps import Operand, Step
from einquery_server.runtime.steps.reductions import Part, Reductions


def emit(graph: Graph) -> list[Step]:
    """A step for each result, which must be a read of a whole node. A slot's `source` is the variable that fills it."""
    emitter = _Emitter()
    return [emitter.result(result) for result in graph.results]


class _Emitter:
    def __init__(self) -> None:
        self._steps: dict[Node, Step] = {}

    def result(self, term: Term) -> Step:
        assert isinstance(term, Read)
        stack = [term.node, ONE.node]
        while stack:
            node = stack[-1]
            needed = (node.fast, node.doubt) if isinstance(node, nodes.Fallback) else node.terms
            if missing := [source for source in read_by(needed) if source not in self._steps]:
                stack += reversed(missing)
            elif stack.pop() not in self._steps:
                self._steps[node] = self._step(node)
        return self._steps[term.node]

    def _step(self, node: Node) -> Step:
        shape, dtype, axes = extents(node.axes), node.dtype, node.axes
        match node:
            case Input():
                load = partial(steps.Load, layout=node.layout, size=node.size, most_bytes=node.cells.most_bytes)
                return load(shape, dtype, (), name=node.name, source=node.cells)
            case Carried():
                return steps.Load(shape, dtype, (), layout=node.modes, size=math.prod(shape), source=node.value)
            case Given():
                return steps.Argument(shape, dtype, (), source=node.value)
            case nodes.Stored(term=Read()):
                operand = self._view(node.term, axes)
                as_it_lies = operand.modes == operand.step.modes == node.modes and not operand.offset
                if as_it_lies and operand.step.dtype == dtype and not isinstance(operand.step, steps.Argument):
                    return operand.step
                return steps.Copy(shape, dtype, (operand,))
            case nodes.Stored():
                formula, operands = self._formula(node.term, axes)
                return steps.Map(shape, dtype, operands, formula, node.row_axes)
            case nodes.Reduction():
                formula, operands = self._formula(node.term, (*axes, *node.over))
                return steps.Reduce(shape, dtype, operands, node.op, formula)
            case nodes.Reductions():
                return self._reductions(node)
            case nodes.Contraction():
                return self._contraction(node)
            case nodes.Attention():
                outputs = axes[len(node.batch) + len(node.rows) :]
                operands = (
                    self._folded(node.query, (node.batch, node.rows, node.features)),
                    self._folded(node.key, (node.batch, node.over, node.features)),
                    self._folded(node.value, (node.batch, node.over, outputs)),
                )
                return steps.Attention(shape, dtype, operands, node.scale, node.limits, node.precision)
            case nodes.TopK():
                scores = self._folded(node.scores, [*([axis] for axis in axes[:-1]), node.over])
                return steps.TopK(shape, dtype, (scores,), node.largest)
            case Search():
                return self._search(node)
            case nodes.Gather():
                source = self._folded(node.source, [*([axis] for axis in axes), node.over])
                return steps.Gather(shape, dtype, (source, self._view(node.positions, axes)))
            case NthLeast():
                values = self._folded(node.values, [*([axis] for axis in axes[:-1]), node.over])
                return steps.NthLeast(shape, dtype, (values, self._view(node.rank, axes[:-1])))
            case Ranges() | Inverse():
                lines = (*axes[: node.along], node.over, *axes[node.along + 1 :])
                if isinstance(node, Inverse):
                    return steps.Invert(shape, dtype, (self._view(node.permutation, lines),), node.along)
                inputs, ends = (
                    (self._view(t, lines) for t in node.inputs),
                    (self._view(t, axes) for t in node.terms[-2:]),
                )
                return steps.Ranges(shape, dtype, (*inputs, *ends), node.kind, node.along)
            case Binned():
                operands = tuple(self._view(term, (*axes[:-1], *node.over)) for term in (node.values, node.bins))
                return steps.Bins(shape, dtype, operands, node.op)
            case Sparse():
                return sparse_step(node, self._steps)
            case nodes.Fallback():
                operands = self._view(node.fast, axes), self._view(node.doubt, ())
                return steps.Fallback(shape, dtype, operands, plan_fallback=partial(self.result, node.careful))
        raise TypeError(f"no step computes a {type(node).__name__}")

    def _reductions(self, node: nodes.Reductions) -> Step:
        axes, parts, numbers = (*node.axes[1:], *node.over), [], dict[Read, int]()
        for op, term in zip(node.ops, node.parts, strict=True):
            own = tuple(numbers.setdefault(source, len(numbers)) for source in term.reads)
            parts.append(Part(op, self._formula(term, axes)[0], own))
        operands = tuple(self._view(source, axes) for source in numbers)
        return Reductions(extents(node.axes), node.dtype, operands, tuple(parts))

    def _contraction(self, node: nodes.Contraction) -> Step:
        (a, b), out = node.operands, node.axes
        number = {axis: n for n, axis in enumerate(union([out, a.axes, b.axes]))}
        a_axes = union([a.axes, (axis for axis in number if axis not in b.axes or axis not in out)])
        b_axes = union([b.axes, (axis for axis in number if axis not in out)])
        a_indices, b_indices, out_indices = (tuple(number[axis] for axis in axes) for axes in (a_axes, b_axes, out))
        operands = (
            self._view(a, a_axes),
            self._view(b, b_axes),
            *([self._view(node.addend, out)] if node.addend else ()),
        )
        return steps.Contract(
            *(extents(out), node.dtype, operands, a_indices, b_indices, out_indices),
            *(node.precision, node.magnitudes, node.alpha, node.beta),
        )

    def _search(self, node: Search) -> Step:
        across, over = [node.across] if isinstance(node, Within) else node.axes[:-2], [node.over]
        operands = (
            self._view(node.probes, (*across, node.along)),
            self._view(node.rows, (*over, node.along)),
            *(self._view(term, over) for term in (node.present, node.numbers)),
            *(self._view(key, over if number % 2 else across) for number, key in enumerate(node.keys)),
        )
        if not isinstance(node, Within):
            return steps.Nearest(extents(node.axes), node.dtype, operands, node.ranking, node.passes)
        operands += self._view(node.limits, across), self._view(node.probe_numbers, across)
        return steps.Within(extents(node.axes), node.dtype, operands, node.ranking, node.passes, node.reach)

    def _formula(self, term: Term, axes: Sequence[Axis]) -> tuple[Formula, tuple[Operand, ...]]:
        formula, reads = formula_of(term)
        return formula, tuple(self._view(source, axes) for source in reads)

    def _view(self, source: Term, axes: Sequence[Axis]) -> Operand:
        assert isinstance(source, Read)
        return view(self._steps[source.node], source.at, axes)

    def _folded(self, source: Term, groups: Sequence[Sequence[Axis]]) -> Operand:
        return folded_view(self._view(source, [axis for group in groups for axis in group]), groups)
