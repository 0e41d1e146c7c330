"""A UNION ALL inside a round: its arms are laid over one grid of their keys, and stacked along a new axis."""

from __future__ import annotations

from collections.abc import Sequence

from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.loops.keys import Misaligned, StateGrid, distinct_labels
from einquery_server.frontend.sql.rules.compute_numbers import hull, narrow
from einquery_server.graph.axes import Axis, cells, union
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import constant
from einquery_server.graph.nodes import fit
from einquery_server.graph.terms import Term, all_of, conjuncts, select


def stack_arms(planner: Planner, arms: Sequence[Frame]) -> Frame:
    keys = {
        number: distinct_labels(planner, list(map(planner.labelled, own)), own[0].type, own[0].name)
        for number, own in enumerate(zip(*(arm.columns for arm in arms), strict=True))
        if not own[0].type.is_numeric or any(isinstance(c, Labelled) and c.is_key and c.axes for c in own)
    }
    grid, along = StateGrid(union(key.axes for key in keys.values()), keys, True), Axis("arm", len(arms))
    planner.require_room(cells((*grid.axes, along)), "a UNION ALL")
    try:
        arms = [grid.aligned(planner, arm) for arm in arms]
    except Misaligned:
        raise Declined("an arm of a UNION ALL may give several rows with the same keys; group each arm") from None

    def stacked(terms: Sequence[Term]) -> Term:
        chosen = terms[0]
        for number, term in enumerate(terms[1:], 1):
            chosen = chosen if term is chosen else fit(select(constant(along.table == number, [along]), term, chosen))
        return chosen

    def column(number: int) -> Column:
        own = [narrow(planner.numeric(arm.columns[number])) for arm in arms]
        return Numeric(own[0].type, stacked([c.value for c in own]), stacked([c.valid for c in own]), hull(own))

    masks = [conjuncts(all_of(arm.masks)) for arm in arms]
    shared = [mask for mask in masks[0] if all(mask in own for own in masks)]  # such as the bound on a counter
    present = stacked([all_of(mask for mask in own if mask not in shared) for own in masks])
    columns = tuple(keys.get(number) or column(number) for number in range(len(arms[0].columns)))
    guards = tuple(guard for arm in arms for guard in arm.guards)
    return Frame((*grid.axes, along), columns, (*shared, *conjuncts(present)), guards=guards, computed=True)
