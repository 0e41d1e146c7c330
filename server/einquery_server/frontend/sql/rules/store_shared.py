"""Pointwise work is fused into whatever reads it. Where that would repeat much of it, it is stored once instead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from einquery_kernels.formula import Op
from einquery_server.frontend.frame import Frame, Numeric
from einquery_server.graph.nodes import Aggregate, Fallback, store
from einquery_server.graph.terms import Apply, Node, Term, is_op, spans_join

_CHEAP = 4  # operations that cost less to repeat than to store and read back


def store_normalised(frame: Frame) -> Frame:
    """A value that has been centred and scaled by its row is finished: storing it now makes that one kernel."""
    return _store(frame, lambda term: len(_row_reductions(term)) > 1)


def store_shared(frame: Frame) -> Frame:
    """For a block that is read more than once."""
    return _store(frame, lambda term: sum(isinstance(part, Apply) for part in term.parts) >= _CHEAP)


def _store(frame: Frame, wanted: Callable[[Term], bool]) -> Frame:
    def worth_storing(column: Numeric) -> bool:
        term = column.value
        # A softmax stays open to the attention rule, and a term over a join has more cells than its inputs.
        softmax = any(is_op(part, Op.EXP) for part in (*term.parts, term)) and _row_reductions(term)
        fits = any(set(source.axes) >= set(term.axes) for source in term.reads)
        return fits and not softmax and not column.is_wide and wanted(term)

    columns = (
        replace(column, value=store(column.value)) if isinstance(column, Numeric) and worth_storing(column) else column
        for column in frame.columns
    )
    return replace(frame, columns=tuple(columns))


def _row_reductions(term: Term) -> list[Term]:
    return [source for source in term.reads if _is_one_pass(source.node) and len(source.axes) < len(term.axes)]


def _is_one_pass(node: Node) -> bool:
    return isinstance(node, Fallback) or (isinstance(node, Aggregate) and not spans_join(node.term))
