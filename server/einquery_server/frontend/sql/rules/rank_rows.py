"""`row_number`, `rank` and their kin, from each row's place in its line."""

from __future__ import annotations

from dataclasses import replace

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Column, Labelled, Numeric
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.lines import Line, plus
from einquery_server.graph.declined import Declined
from einquery_server.graph.nodes import fit
from einquery_server.graph.terms import TRUE, Term, apply, const, select
from einquery_server.tensor.grid import Labels

RANKS = {"row_number", "rank", "dense_rank", "percent_rank", "cume_dist", "ntile"}


def rank_rows(planner: Planner, line: Line, call: e.WindowCall) -> Column:
    """In the line's sorted order."""
    rows = line.rows
    if line.keys and rows.mask is TRUE:  # the ranks follow from labels, so they can be keys in their turn
        own = replace(call, args=tuple(map(planner.with_values, call.args)))
        ranks = planner.scratch.over_sorted(own, line.keys, planner.timezone)
        return Labelled(call.type, Labels(ranks), line.axis, call.name)
    most = line.axis.extent
    match call.name:
        case "row_number":
            value = rows.through
        case "rank":
            value = plus(rows.under(line.first_peer), 1)
        case "dense_rank":
            value = line.groups.through
        case "percent_rank":
            value = apply(Op.DIV, rows.under(line.first_peer), apply(Op.MAX, plus(rows.total, -1), TRUE))
        case "cume_dist":
            value = apply(Op.DIV, rows.under(plus(line.last_peer, 1)), rows.total)
        case _:
            tiles = planner.evaluate(call.args[0], ()).labels.values[0].as_py()
            if not tiles or tiles < 0:
                raise Declined("ntile runs in DuckDB unless it has a positive number of tiles")
            most = min(tiles, most)
            value = plus(_tile(rows.before, rows.total, const(most)), 1)
    return Numeric(call.type, fit(value), TRUE, (1, most) if call.type.is_exact else (0, 0))


def _tile(row: Term, rows: Term, tiles: Term) -> Term:
    """Counted from 0. The first few tiles each have a row more than the others."""

    def quotient(a: Term, b: Term) -> Term:
        return apply(Op.FLOOR, apply(Op.DIV, a, b))

    size, larger = quotient(rows, tiles), apply(Op.FMOD, rows, tiles)
    early = quotient(row, plus(size, 1))
    return select(apply(Op.LT, early, larger), early, quotient(apply(Op.SUB, row, larger), size))
