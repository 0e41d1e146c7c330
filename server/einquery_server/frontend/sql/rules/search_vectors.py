"""A top-k by a distance, or a threshold on one, as a search that stores no scores.

Either way the axis of the rows that are searched gives way to a short one of the rows that are found, and every column
is read just there. What the search cannot do is left to ordinary sums.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from einquery_kernels.formula import Op
from einquery_kernels.ops.search.problem import MOST_NEAREST, Metric, Ranking
from einquery_server.frontend.frame import Frame, RowOrder
from einquery_server.frontend.narrow import Narrowing
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.rooms import Counted, Demand, Room
from einquery_server.frontend.sql.rules.filter_rows import passing_share
from einquery_server.frontend.sql.rules.move_columns import moved
from einquery_server.frontend.sql.rules.search_masks import SortedMasks, bound_in, sort_masks
from einquery_server.graph.axes import FIRST, Axis, Index, cells, union
from einquery_server.graph.distances import Measure, measured, unstored
from einquery_server.graph.inputs import Input, constant, prefix_lengths
from einquery_server.graph.nodes import Aggregate, TopK, anywhere, fallback, laid_out, reduce
from einquery_server.graph.positions import Positions, looked_up, positions
from einquery_server.graph.searches import PROBE, ROW, SCORE, Nearest, Rescored, Within
from einquery_server.graph.terms import (
    FALSE,
    FLOAT32,
    FLOAT64,
    INT64,
    TRUE,
    Apply,
    Read,
    Term,
    all_of,
    apply,
    conjuncts,
    const,
    map_reads,
    opened,
    read,
    select,
    total,
    unrounded,
)

_FEWEST_ROWS, _SHORTEST_VECTOR = 256, 16  # with fewer of both, ordinary sums are as quick
_FEWEST_PROBES = 16  # that repay sketching the rows on every run
_FEWEST_PAIRS = 1 << 14, 1 << 24
_LEAST_ROOM = 1024
_MATCH_CELLS = 16  # of memory, for each match on its way to becoming a row


def nearest_rows(
    planner: Planner,
    frame: Frame,
    ranked: Sequence[Axis],
    score: tuple[Term, Term],
    largest: bool,
    count: int,
    ties: bool,
) -> Frame | None:
    """The best `count` rows along one of the ranked axes, in order on a last axis, for each cell of all the others.

    `score` is a value and its validity. With `ties`, equal scores are in the order of the ranked axes' cells.
    """
    scores = _Scores()
    measure = measured(scores.unstored(score[0]))
    if measure is None or (ties and (measure := measure.exact()) is None):
        return None
    choices = [axis for axis in ranked[-1 if ties else 0 :] if _sides(measure, axis)]
    if not choices or (over := max(choices, key=lambda axis: _expected(planner, frame, axis))).extent <= count:
        return None
    known = [mask for mask in conjuncts(score[1]) if mask not in frame.masks]
    masks = sort_masks([*map(scores.unstored, frame.masks), *(m for m in known if over in m.axes)], over)
    ranking = Ranking(measure.metric, measure.rounded, largest == measure.rises, largest)
    bounds = [bound_in(mask, measure.score) for mask in masks.others]
    if count > MOST_NEAREST or not all(bound and bound.wants_largest == ranking.largest for bound in bounds):
        return None
    across = union(term.axes for term in (_sides(measure, over)[0], *masks.keys[::2]))
    across = tuple(axis for axis in frame.axes if axis in across)
    if not _is_worthwhile(measure, over, cells(across)):
        return None
    # A filter on the probes is a window that later readers push into the search. It is sized here, for that work.
    narrowing = Narrowing(planner, masks.outside, across, cells((*across, over, measure.along)))
    rank, parts = Axis("rank", count), _operands(planner, measure, over, masks)
    node = Nearest((*across, rank, Axis("field", 2)), FLOAT64, ranking, **parts)
    axes = node.axes[:-1]
    place = laid_out(read(node, (*axes, ROW)), axes, INT64)
    pick = _Picker(scores, {over: place}, measure, read(node, (*axes, SCORE)))
    found = apply(Op.LE, FALSE, place) if masks.present or masks.keys else TRUE
    passes, guards = all_of(map(pick, masks.others)), list[Term]()

    def for_some_probe(*conditions: Term) -> Term:
        return narrowing(all_of([*conditions, *masks.outside]))

    if of_rows := [
        mask for mask in known if over in mask.axes
    ]:  # rows whose score is NULL come last, and were left out
        others = replace(masks, present=[mask for mask in masks.present if mask not in of_rows])
        left_out = anywhere(all_of([others.on_device(planner), apply(Op.NOT, all_of(of_rows))]))
        guards.append(fallback(FALSE, for_some_probe(apply(Op.NOT, found)), left_out))
    if ties and (of_probes := [mask for mask in known if over not in mask.axes]):
        guards.append(anywhere(for_some_probe(apply(Op.NOT, all_of(of_probes)))))
    if any(bound and bound.passes_nan != ranking.nan_first for bound in bounds):  # a NaN may pass and yet rank last
        irregular = total(anywhere(_irregular(measure, side)) for side in measure.sides)
        guards.append(fallback(FALSE, for_some_probe(found, apply(Op.NOT, passes)), irregular))
    return Frame(
        (*(axis for axis in frame.axes if axis is not over), rank),
        tuple(moved(column, [over], pick) for column in frame.columns),
        (*masks.outside, *conjuncts(all_of([found, passes]))),
        RowOrder.FREE,
        frame.density if masks.outside else 1,
        (*frame.guards, *guards),
        True,
    )


def listed_matches(planner: Planner, frame: Frame, summed: bool = False) -> Frame:
    """The same rows. If they are the pairs that pass a threshold, they lie along one axis in place of the pairs' two.

    `summed` says that an aggregate follows, which has no rows to hand over, and so suits larger grids.
    """
    scores = _Scores()
    opened_masks = [scores.unstored(mask) for mask in frame.masks]
    bound = next(filter(None, map(bound_in, opened_masks)), None)
    if bound is None:
        return frame
    measure = bound.measure
    choices = [axis for axis in frame.axes if _sides(measure, axis)]
    if not choices or cells(measure.score.axes) < _FEWEST_PAIRS[summed] or len(measure.score.axes) > 2:
        return frame
    over = max(choices, key=lambda axis: (_expected(planner, frame, axis), _reach(opened_masks, axis) is not None))
    own = tuple(axis for axis in measure.score.axes if axis is not over)
    is_ordered = frame.order == RowOrder.GRID
    if not set(bound.limit.axes) <= set(own) or (is_ordered and len(frame.axes) > 1 + len(own)):
        return frame
    if not _is_worthwhile(measure, over, cells(own)):
        return frame
    masks = sort_masks([mask for mask in opened_masks if set(mask.axes) <= {over, *own}], over)
    pairs = cells(measure.score.axes)
    most = min(pairs, planner.max_cells // _MATCH_CELLS)
    demand = Demand((over.extent, pairs, measure.metric), max(_LEAST_ROOM, cells(own)), most)
    planner.assume(room := Room.of(planner.env, demand))
    narrowing = Narrowing(planner, masks.outside, own, pairs * measure.along.extent)
    parts = _operands(planner, measure, over, masks)
    parts |= {"probes": narrowing(parts["probes"]), "keys": tuple(map(narrowing, parts["keys"]))}
    numbers = select(all_of(narrowing.masks), narrowing(positions(own[0])) if own else FALSE, const(-1))
    node = Within(
        *((Axis("line", 1 + room.size), Axis("field", 3)), FLOAT64),
        Ranking(measure.metric, False, bound.wants_largest, bound.passes_nan),
        **parts,
        across=narrowing.axes[0] if own else Axis("probe", 1),
        limits=narrowing(bound.limit),
        probe_numbers=numbers if isinstance(numbers, Read) else laid_out(numbers, numbers.axes, INT64),
        reach=None if narrowing.shortens(own) else _reach(masks.compared, over),
    )
    pair, count = Axis("pair", room.size), read(node, (FIRST, FIRST))
    found: list[Term] = [read(node, (Index((pair,), pair.table + 1), field)) for field in (SCORE, ROW, PROBE)]
    filled = apply(Op.LT, positions(pair), count)
    if is_ordered:
        number = _cell_number(dict(zip((over, *own), found[1:], strict=False)), frame.axes)
        order = TopK((Axis("pair", room.size),), INT64, select(filled, number, const(math.inf)), (pair,), False)
        found = [looked_up(term, [pair], read(order, [pair])) for term in found]
    places = {axis: laid_out(at, [pair], INT64) for axis, at in zip((over, *own), found[1:], strict=False)}
    pick = _Picker(scores, places, measure, found[0])
    done = {*masks.outside, *masks.present, *masks.compared}
    return Frame(
        (*(axis for axis in frame.axes if axis not in places), pair),
        tuple(moved(column, places, pick) for column in frame.columns),
        (filled, *(pick(mask) for mask in opened_masks if mask not in done)),
        frame.order,
        1,
        (*frame.guards, read(Counted((), FLOAT64, count, room=room), ())),
        True,
    )


def _cell_number(places: Mapping[Axis, Term], axes: Sequence[Axis]) -> Term:
    """Row-major, from a position along each axis."""
    return total(apply(Op.MUL, places[axis], const(cells(axes[n + 1 :]))) for n, axis in enumerate(axes))


def _sides(measure: Measure, over: Axis) -> tuple[Term, ...]:
    """The probes and the rows, if one side of the measure is rows along this axis, and the other does not have it."""
    orders = (measure.sides, measure.sides[::-1])
    return next(((a, b) for a, b in orders if over not in a.axes and set(b.axes) == {over, measure.along}), ())


def _expected(planner: Planner, frame: Frame, axis: Axis) -> float:
    """How many positions of an axis pass its own masks."""
    return axis.extent * math.prod(passing_share(planner, mask) for mask in frame.masks if mask.axes == (axis,))


def _is_worthwhile(measure: Measure, over: Axis, probes: int) -> bool:
    rows = _sides(measure, over)[1]
    is_stored = isinstance(rows, Read) and isinstance(rows.node, Input) and rows.node.dtype in (FLOAT32, FLOAT64)
    keeps_sketch = (
        is_stored
        and isinstance(rows, Read)
        and rows.node.modes[-1].stride == (1,)
        and measure.along in rows.at[-1].axes
    )
    is_large = over.extent >= _FEWEST_ROWS or measure.along.extent >= _SHORTEST_VECTOR
    return is_large and (keeps_sketch or probes >= _FEWEST_PROBES)


def _operands(planner: Planner, measure: Measure, over: Axis, masks: SortedMasks) -> dict[str, Any]:
    """The fields that every `Search` has."""

    def as_vectors(term: Term) -> Term:
        axes = (*(axis for axis in term.axes if axis is not measure.along), measure.along)
        return term if isinstance(term, Read) else laid_out(term, axes, FLOAT64 if unrounded(term) is term else FLOAT32)

    probes, rows = map(as_vectors, _sides(measure, over))
    present = masks.on_device(planner) if masks.present else constant(np.ones((), bool), ())
    vectors = {"probes": probes, "rows": rows, "over": over, "along": measure.along}
    return vectors | {"present": present, "numbers": positions(over), "keys": masks.keys, "passes": masks.passes}


def _reach(masks: Sequence[Term], over: Axis) -> np.ndarray | None:
    """How many leading rows each probe is compared with, if a mask such as `a.id < b.id` says."""
    pairs = (mask for mask in masks if isinstance(mask, Apply) and len(mask.axes) == 2 and over in mask.axes)
    return next((found[1] for mask in pairs if (found := prefix_lengths(mask, over))), None)


def _irregular(measure: Measure, vectors: Term) -> Term:
    """Where a vector could make a score NaN."""
    size = reduce("max", apply(Op.ABS, vectors), [axis for axis in vectors.axes if axis is not measure.along])
    usual = apply(Op.LT, size, const(1e150))
    return apply(Op.NOT, all_of([usual, apply(Op.LT, FALSE, size)]) if measure.metric.base == Metric.COSINE else usual)


class _Scores:
    """Opens each stored score once, so that all of its readers get the same term."""

    def __init__(self) -> None:
        self._opened: dict[Read, Term] = {}

    def unstored(self, term: Term) -> Term:
        def once(source: Read) -> Term:
            if source not in self._opened:
                self._opened[source] = unstored(source)
            return self._opened[source]

        return map_reads(term, once)


class _Picker:
    """Called with a term, it gives that at the positions found. A sum along the vectors is taken only there."""

    def __init__(self, scores: _Scores, places: Mapping[Axis, Term], measure: Measure, found: Term) -> None:
        self._scores, self._places = scores, places
        self._picked: dict[Term, Term] = {}
        if measure.written:
            among_all = looked_up(measure.score, list(places), _cell_number(places, list(places)))
            found = read(Rescored(found.axes, FLOAT64, found, self(measure.score), among_all), found.axes)
        self._picked[measure.score] = found

    def __call__(self, term: Term) -> Term:
        return self._pick(self._scores.unstored(term))

    def _pick(self, term: Term) -> Term:
        if self._places.keys().isdisjoint(term.axes):
            return term
        if term not in self._picked:
            if isinstance(term, Apply):
                self._picked[term] = apply(term.op, *map(self._pick, term.args))
            elif isinstance(term, Read):
                self._picked[term] = self._read(term)
        return self._picked[term]

    def _read(self, source: Read) -> Term:
        node, own = source.node, [axis for axis in source.axes if axis in self._places]
        if isinstance(node, Positions) and isinstance(source.at[0], Axis):
            return self._places[own[0]]
        axes = union([*(self._places[axis].axes for axis in own), (axis for axis in source.axes if axis not in own)])
        if isinstance(node, Aggregate) and (len(source.axes) > 1 or cells(axes) < cells(source.axes)):
            over = tuple(Axis(axis.name, axis.extent) for axis in node.over)
            term, *masks = (self(opened(source, t, dict(zip(node.over, over, strict=True)))) for t in node.terms)
            return read(replace(node, axes=axes, term=term, masks=tuple(masks), over=over), axes)
        return looked_up(source, own, _cell_number(self._places, own))
