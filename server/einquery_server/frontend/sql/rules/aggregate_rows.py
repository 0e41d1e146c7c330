"""Aggregates: grouped, or as windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Frame, Labelled, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.aggregate_entries import aggregate_entries, window_entries
from einquery_server.frontend.sql.rules.computed_keys import Grouping, group_by, without_bins
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.rules.group_entries import sparse_axes
from einquery_server.frontend.sql.rules.join_entries import listed_rows
from einquery_server.frontend.sql.rules.make_lists import make_list, makes_list, nearest_for
from einquery_server.frontend.sql.rules.quantiles import QUANTILES, check_quantile
from einquery_server.frontend.sql.rules.reduce_groups import AGGREGATES, EXTREMES, FROM_SUMS, PAIRED, PICKS, Groups
from einquery_server.frontend.sql.rules.search_vectors import listed_matches
from einquery_server.frontend.sql.rules.slide_windows import ORDERED, check_sliding, slide_window
from einquery_server.graph.axes import cells
from einquery_server.graph.declined import Declined
from einquery_server.graph.terms import conjuncts

ROUTED_CALLS = {*AGGREGATES, *ORDERED}
_COMPENSATED = {"fsum", "kahan_sum", "sumkahan", "favg"}


def check_call(call: e.AggregateCall) -> None:
    """Decline what no data would make routable, before any is loaded."""
    if makes_list(call):
        return
    if call.name in _COMPENSATED:
        raise Declined(f"{call.name} compensates for rounding, and kernels do not; write SUM or AVG")
    if call.name not in ROUTED_CALLS:
        raise Declined(f"{call.name} runs in DuckDB; kernels do sums, counts, extremes, moments, quantiles and ranks")
    if call.distinct and call.name not in EXTREMES and (call.name != "count" or _slides(call)):
        raise Declined(f"{call.name}(DISTINCT ...) runs in DuckDB; drop DISTINCT if the values do not repeat")
    if call.order and call.name in PICKS:
        if len(call.order) > 1 or isinstance(call, e.WindowCall) or call.type.element:
            raise Declined(f"{call.name}(... ORDER BY ...) runs in DuckDB unless a group picks a scalar by one key")
    elif call.order:
        raise Declined(f"{call.name}(... ORDER BY ...) runs in DuckDB; drop the order if rounding may differ")
    if len(call.args) > 1 + (call.name in PAIRED) and call.name not in (*ORDERED, *QUANTILES):
        raise Declined(f"{call.name} with a count runs in DuckDB")
    if isinstance(call, e.WindowCall) and _slides(call):
        check_sliding(call)
    if call.name in QUANTILES:
        check_quantile(call, _slides(call))


def aggregate_rows(planner: Planner, frame: Frame, keys: Sequence[e.Expr], calls: Sequence[e.AggregateCall]) -> Frame:
    if sparse := aggregate_entries(planner, frame, keys, calls) or _distinct_entries(planner, frame, keys, calls):
        return sparse
    frame = listed_rows(planner, frame)
    grouped, columns, kept, _ = _group(planner, frame, keys, calls)
    if found := nearest_for(planner, grouped, kept, calls):
        grouped, calls = found
    elif (matches := listed_matches(planner, frame, summed=True)) is not frame:
        grouped, columns, kept, _ = _group(planner, matches, keys, calls)
    frame, lists = grouped, {}
    for call in filter(makes_list, calls):
        lists[call], frame = make_list(planner, frame, kept, call)
    groups = Groups(planner, frame, kept, may_be_empty=not keys)
    results = tuple(lists.get(call) or groups.aggregate(call) for call in calls)
    masks = tuple(conjuncts(groups.exists)) if keys else ()
    density = min(1, frame.rows / cells(kept)) if masks else 1
    return Frame(kept, (*columns, *results), masks, RowOrder.FREE, density, groups.frame.guards, True)


def window_rows(planner: Planner, frame: Frame, calls: Sequence[e.WindowCall]) -> Frame:
    frame = listed_matches(planner, listed_rows(planner, frame), summed=True)
    for call in calls:
        if not _slides(call) and (sparse := window_entries(planner, frame, call)):
            frame = replace(sparse, order=RowOrder.FREE, computed=True)
            continue
        frame, _, kept, bins = _group(planner, frame, call.partition, [call])
        if _slides(call):
            frame, result = slide_window(planner, frame, kept, call)
        else:
            groups = Groups(planner, frame, kept, may_be_empty=not call.partition)
            result, frame = groups.aggregate(call), groups.frame
        frame = without_bins(replace(frame, columns=(*frame.columns, result), order=RowOrder.FREE, computed=True), bins)
    return frame


def _distinct_entries(
    planner: Planner, frame: Frame, keys: Sequence[e.Expr], calls: Sequence[e.AggregateCall]
) -> Frame | None:
    """COUNT(DISTINCT key) over a sparse table groups by that key too, and then counts the groups."""
    if not (len(calls) == 1 and (call := calls[0]).name == "count" and call.distinct and not call.filter):
        return None
    if not (sparse_axes(frame) and all(isinstance(frame.columns[n], Labelled) for n in e.refs(call))):
        return None
    finer = aggregate_rows(planner, frame, (*keys, *call.args), ())
    *outer, counted = e.columns(column.type for column in finer.columns)
    return aggregate_rows(planner, finer, outer, [replace(call, args=(counted,), distinct=False)])


def _slides(call: e.AggregateCall) -> bool:
    return isinstance(call, e.WindowCall) and (call.name in ORDERED or not call.covers_partition)


def _group(planner: Planner, frame: Frame, keys: Sequence[e.Expr], calls: Sequence[e.AggregateCall]) -> Grouping:
    evaluator = Evaluator(planner, frame)
    columns = [evaluator.column(key) for key in keys]
    in_one_pass = all(call.name in FROM_SUMS and not (call.distinct or _slides(call)) for call in calls)
    return group_by(planner, evaluator.frame, columns, in_one_pass)
