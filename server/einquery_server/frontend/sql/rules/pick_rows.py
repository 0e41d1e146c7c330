"""`arg_min`, `arg_max` and their kin: a top-1 of each group, and a read of the other argument where it lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.frontend.frame import Column, Numeric
from einquery_server.frontend.narrow import Narrowing
from einquery_server.frontend.sql.rules.picked_labels import movable
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.graph.axes import FIRST, Axis, cells
from einquery_server.graph.nodes import TopK, fallback, store
from einquery_server.graph.positions import looked_up
from einquery_server.graph.terms import INT64, TRUE, Term, all_of, apply, const, read, select

ARG_MAX = {"arg_max", "argmax", "max_by", "arg_max_null"}
ARG_EXTREMES = {*ARG_MAX, "arg_min", "argmin", "min_by", "arg_min_null"}


def pick_row(sums: Sums, picked: Column, score: Term, masks: Sequence[Term], largest: bool) -> Numeric:
    """A column at each group's best row among those that pass the masks. Of equal rows, the grid's first is taken."""
    number = movable(sums.planner, picked)
    narrowing = Narrowing(sums.planner, sums.split(masks)[1], sums.summed, cells((*sums.kept, *sums.summed)))
    usable, ranked = all_of(narrowing.masks), narrowing.axes
    scores = store(select(usable, narrowing(score), const(-np.inf if largest else np.nan)))
    kept = [axis for axis in sums.kept if axis in scores.axes]

    def first_best(term: Term, largest: bool) -> Term:
        return read(TopK((*kept, Axis("rank", 1)), INT64, term, ranked, largest), (*kept, FIRST))

    place = first_best(scores, largest)
    if usable is not TRUE:  # a row that is left out ties with one that holds the worst value, and may come before it
        found = looked_up(store(usable), ranked, place)
        missed = all_of([sums.any(masks), apply(Op.NOT, found)])
        place = fallback(place, missed, select(found, place, first_best(usable, True)))
    value, valid = (looked_up(narrowing(term), ranked, place) for term in (number.value, number.valid))
    return replace(number, value=value, valid=valid, origin=None)
