"""Sums, counts and extremes under links, which visit only the entries that the links pass.

Axes are eliminated one after another. An axis at the end of a chain of joins is reduced by its key, if the term factors
in the semiring; two that close a cycle are a masked product; and two whose groups both remain are a sparse product.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from einquery_kernels.formula import Op, Reduction
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.graph.axes import Axis, Index, cells, union
from einquery_server.graph.declined import Declined
from einquery_server.graph.gradients import is_tracked
from einquery_server.graph.inputs import cells_of
from einquery_server.graph.links import Link, links_in
from einquery_server.graph.nodes import anywhere, store
from einquery_server.graph.product_cells import is_sampled, pattern_in, reduced_cells
from einquery_server.graph.sparse import Meeting, SegmentAggregate, SparseProduct, identity_outside, resident
from einquery_server.graph.structure import counting, segments_of, shared
from einquery_server.graph.terms import (
    BOOL,
    EXACT_IN_FLOAT64,
    FALSE,
    FLOAT64,
    TRUE,
    Apply,
    Read,
    Substitution,
    Term,
    all_of,
    apply,
    conjuncts,
    const,
    is_op,
    product_of,
    read,
    spans_join,
)
from einquery_server.passes.gathered import operands_of
from einquery_server.passes.products import Product, float_range_risks, products_of


class Entangled(Declined):
    """The aggregate cannot be taken apart along its links, so their pairs must be listed."""

    def __init__(self) -> None:
        super().__init__("its term or its filters tie several sparse tables together in a way that does not factor")


@dataclass(frozen=True)
class LinkedSums(Sums):
    """Each of the `members` is from a summed axis to the kept one of its groups. Its mask is among every call's."""

    members: Sequence[Link] = ()
    masks: Sequence[Term] = ()  # of every call
    columns: Sequence[Term] = ()  # those that calls may read, so that one run of a sparse product serves them all
    guards: list[Term] | None = field(default_factory=list)  # None to move any factor across a sum, finite or not

    @functools.cached_property
    def most(self) -> int:
        """No group has more rows."""
        sizes = dict.fromkeys(self.kept, 1) | {member.axes[0]: _longest(member) for member in self.members}
        joins = links_in(mask for mask in self.masks if all(mask is not member.mask for member in self.members))
        is_one = len(joins) == 1
        while joins:
            joins.remove(own := max(joins, key=lambda each: len(sizes.keys() & set(each.axes))))
            start = max(own.axes, key=sizes.__contains__)
            sizes.setdefault(start, start.extent)
            end = own.seen_from(own.seen_from(start).axes[1])
            own_size = sizes.setdefault(end.axes[0], _longest(end))
            sizes[end.axes[0]] = min(own_size, _longest(end)) if is_one and end.axes[0] is not start else own_size
        return math.prod(sizes.get(axis, axis.extent) for axis in self.summed)

    def any(self, masks: Sequence[Term]) -> Term:
        outer, inner = self.split(masks)
        if set(inner) <= {member.mask for member in self.members}:
            return all_of(outer)
        count = self.count(inner)
        for source in count.reads:
            if isinstance(node := source.node, SparseProduct) and not is_sampled(source):
                pattern = read(_pattern(node), source.at)
                return all_of([*outer, pattern, TRUE if node.term is TRUE else apply(Op.LT, FALSE, count)])
        return all_of([*outer, apply(Op.LT, FALSE, count)])

    def exact_sum(self, term: Term, masks: Sequence[Term], magnitude: int) -> Term:
        if magnitude * self.most > EXACT_IN_FLOAT64:
            raise Declined("a sum of integers over a sparse table might pass 2^53; cast the values to DOUBLE")
        return self._aggregate("sum", term, masks, magnitude)

    def _aggregate(
        self, op: Reduction, term: Term, masks: Sequence[Term], magnitude: int | None = None, written: bool = True
    ) -> Term:
        outer, inner = self.split(masks)
        if pattern_in(outer) and self.summed:
            raise Declined("it sums within the cells of a large sparse product; store that in a table first")
        at_entries = Substitution({member.axes[1]: member.near for member in self.members}).term
        inner = [at_entries(mask) for mask in inner if all(mask is not member.mask for member in self.members)]
        term = at_entries(_unrounded(term) if op == "sum" else term)
        groups = {member.axes[0]: member for member in self.members}
        return _Elimination(self, op, magnitude, written, term, tuple(inner), self.summed, groups).result()


def _longest(own: Link) -> int:
    return segments_of(own.near.table, own.size).longest


def _pattern(node: SparseProduct) -> SparseProduct:
    return shared(_new_pattern, node.meeting)


def _new_pattern(meeting: Meeting) -> SparseProduct:
    axes, sides = (Axis("row", meeting.shape[0]), Axis("column", meeting.shape[1])), meeting.keys
    return SparseProduct(axes, BOOL, None, TRUE, (Axis("left", len(sides[0])), Axis("right", len(sides[1]))), meeting)


def _unrounded(term: Term) -> Term:
    """A FLOAT product that cannot overflow or underflow is not rounded before it is summed, as in a contraction."""

    def plain(part: Term) -> Term:
        is_product = is_op(part, Op.TO_FLOAT32) and is_op(part.args[0], Op.MUL)
        return product_of(map(plain, part.args[0].args)) if is_product else part

    product = plain(term)
    return term if product is term or float_range_risks(Product(1, tuple(operands_of(product)))) else product


@dataclass(frozen=True)
class _Elimination:
    """What is left to reduce."""

    sums: LinkedSums
    op: Reduction
    magnitude: int | None
    written: bool
    term: Term
    masks: tuple[Term, ...]
    summed: tuple[Axis, ...]
    groups: Mapping[Axis, Link]

    def result(self) -> Term:
        joins = [each for each in links_in(self.masks) if len(set(each.axes)) == 2]
        if pattern := pattern_in(self.masks):
            return self._over_cells(pattern, joins)
        if joins:
            return (self._without_an_end(joins) or self._without_a_cycle(joins) or self._as_product(joins)).result()
        if not self.groups:
            kept = [axis for axis in union(part.axes for part in (self.term, *self.masks)) if axis not in self.summed]
            plain = Sums(self.sums.planner, tuple(kept), self.summed)
            return Sums._aggregate(plain, self.op, self.term, self.masks, self.magnitude, self.written)
        (_, member), *others = self.groups.items()
        dense = tuple(axis for axis in self.summed if axis not in self.groups)
        total = self._segments(self.op, self.term, self.masks, member, dense, self.written)
        return (
            replace(self, term=total, masks=(), summed=tuple(dict(others)), groups=dict(others)).result()
            if others
            else total
        )

    def _segments(
        self,
        op: Reduction,
        term: Term,
        masks: Sequence[Term],
        own: Link,
        dense: Sequence[Axis] = (),
        written: bool = False,
    ) -> Term:
        """The aggregate of a link's near entries for each code, at its far side."""
        entries, group, over = own.axes[0], Axis(own.axes[1].name, own.size), (own.axes[0], *dense)
        if term is TRUE and op == "sum" and not masks:
            starts = segments_of(own.near.table, own.size).starts
            ends = resident(starts, [Axis(group.name, len(starts))]).node
            first, stop = (read(ends, [Index((group,), group.table + n)]) for n in range(2))
            total: Term = apply(Op.MUL, store(apply(Op.SUB, stop, first)), const(cells(dense)))
        else:
            axes = (group, *(axis for axis in union(part.axes for part in (term, *masks)) if axis not in over))
            magnitude = self.magnitude if op == self.op and not term.is_truth else 1 if term.is_truth else None
            node = SegmentAggregate(
                axes, FLOAT64, op, term, tuple(masks), over, group, own.near.table, magnitude, written
            )
            total = read(node, axes)
        assert entries not in total.axes
        return Substitution({group: own.far}).term(total)

    def _is_free(self, axis: Axis, joins: Sequence[Link], count: int) -> bool:
        """Whether an axis is summed whole, and is in just so many joins."""
        return axis in self.summed and axis not in self.groups and sum(axis in each.axes for each in joins) == count

    def _without_an_end(self, joins: Sequence[Link]) -> _Elimination | None:
        for own in (
            each.seen_from(axis) for each in joins for axis in each.axes[::-1] if self._is_free(axis, joins, 1)
        ):
            others = {axis for each in joins for axis in each.axes} | {a for a in self.summed if a.compressed}
            if found := self._without([own], [], others, functools.partial(self._segments, own=own)):
                return found
        return None

    def _without_a_cycle(self, joins: Sequence[Link]) -> _Elimination | None:
        for middle in (each for each in joins if all(self._is_free(axis, joins, 2) for axis in each.axes)):
            a, b = (
                next(each.seen_from(axis) for each in joins if axis in each.axes and each is not middle)
                for axis in middle.axes
            )

            def total(
                op: Reduction, term: Term, masks: Sequence[Term], a: Link = a, b: Link = b, middle: Link = middle
            ) -> Term:
                node = _product(op, term, masks, middle, (a.near.table, b.near.table), (a.size, b.size))
                return read(node, (a.far, b.far))

            others = set(union(part.axes for part in (self.term, *self.masks)))
            if a.axes[1] is b.axes[1] and (found := self._without([a, b], [middle], others, total)):
                return found
        return None

    def _without(
        self,
        edges: Sequence[Link],
        within: Sequence[Link],
        others: set[Axis],
        total: Callable[[Reduction, Term, Sequence[Term]], Term],
    ) -> _Elimination | None:
        """Reduce the near axes of some links apart from the `others`, if each factor and mask is on one side."""
        inside, used = {edge.axes[0] for edge in edges}, {each.mask for each in (*edges, *within)}
        combine, factors, masks = self._factored()

        def placed(part: Term) -> Term | None:
            options = [part]
            for direction in ([edge.seen_from(edge.axes[1]) for edge in edges], edges):
                if inside.isdisjoint(options[-1].axes) or (others - inside).isdisjoint(options[-1].axes):
                    break
                options.append(functools.reduce(lambda term, edge: edge.carried(term), direction, part))
            last = options[-1]
            return last if inside.isdisjoint(last.axes) or (others - inside).isdisjoint(last.axes) else None

        found = [[placed(part) for part in parts if part not in used] for parts in (factors, masks)]
        if any(None in parts for parts in found):
            return None
        (inner, inner_masks), (outer, outer_masks) = (
            [[part for part in parts if part and inside.isdisjoint(part.axes) == is_outer] for parts in found]
            for is_outer in (False, True)
        )
        joined = functools.partial(functools.reduce, functools.partial(apply, combine))
        reduced = [total(self.op, joined(inner or [TRUE]), inner_masks)] if inner or self.op == "sum" else []
        if self.op != "sum":
            outer_masks.append(apply(Op.LT, FALSE, total("sum", TRUE, inner_masks)))
        if outer and reduced and self.magnitude is None and combine in (Op.ADD, Op.MUL):
            self._require_finite([*outer, *reduced], outer_masks)
        summed = tuple(axis for axis in self.summed if axis not in inside)
        return replace(self, term=joined([*outer, *reduced]), masks=tuple(outer_masks), summed=summed)

    def _factored(self) -> tuple[Op, list[Term], list[Term]]:
        """The semiring's multiplication, the term's factors under it, and the masks."""
        if self.op != "sum":
            combine = self.term.op if isinstance(self.term, Apply) and self.term.op in (Op.MIN, Op.MAX) else Op.ADD
            return combine, operands_of(self.term, combine), list(self.masks)
        product, *others = products_of(self.term)
        if others or product.rounded or self.magnitude is not None:
            return Op.MUL, operands_of(self.term), list(self.masks)
        factors = [const(product.coefficient), *product.parameters, *product.factors]
        return Op.MUL, [factor for factor in factors if factor is not TRUE], [*self.masks, *product.masks]

    def _require_finite(self, terms: Sequence[Term], masks: Sequence[Term]) -> None:
        """Infinities and NaN do not obey the distributive law."""
        for term in terms:
            known = cells_of(term)
            if spans_join(term):
                self._require_finite(term.args, masks)
            elif self.sums.guards is not None and term.axes and not (known and known.finite()):
                own = [mask for mask in masks if set(mask.axes) <= set(term.axes)]
                self.sums.guards.append(anywhere(all_of([apply(Op.NOT, apply(Op.IS_FINITE, term)), *own])))

    def _as_product(self, joins: Sequence[Link]) -> _Elimination:
        own = joins[0]
        masks = [mask for mask in self.masks if mask is not own.mask]
        if len(joins) > 1 or not {*self.summed, *union(p.axes for p in (self.term, *masks))} <= set(own.axes):
            raise Entangled
        is_free = [self._is_free(axis, joins, 1) for axis in own.axes]
        own, is_free = (own.seen_from(own.axes[1]), is_free[::-1]) if is_free[0] else (own, is_free)
        lines = [
            self.groups[axis].near.table if axis in self.groups else shared(counting, axis.extent) for axis in own.axes
        ]
        axes = [self.groups[axis].axes[1] if axis in self.groups else axis for axis in own.axes]
        if is_free[1]:  # the product then has one column, and is listed at once
            lines[1], axes[1] = shared(_same, axes[1].extent), Axis("all", 1)
        node = _product(self.op, self.term, masks, own, (lines[0], lines[1]), (axes[0].extent, axes[1].extent))
        summed = tuple(axis for axis, free in zip(axes, is_free, strict=True) if free)
        pattern = (read(_pattern(node), axes),) if summed else ()
        return replace(self, term=read(node, axes), masks=pattern, summed=summed, groups={})

    def _over_cells(self, pattern: Read, joins: Sequence[Link]) -> Term:
        lines = [axis for axis in pattern.axes if axis in self.groups or axis not in self.summed]
        if joins or len(lines) > 1:
            raise Declined("a large sparse product is joined to another, or regrouped; store it in a table first")
        inner = [mask for mask in self.masks if set(mask.axes) & set(pattern.axes)]
        read_too = self.sums.columns if pattern in self.sums.masks else ()
        term = identity_outside(self.op, self.term, inner)
        total = reduced_cells(self.op, term, pattern, (*lines, None)[0], read_too, self.sums.planner.max_cells)
        summed = tuple(axis for axis in self.summed if axis in lines or axis not in pattern.axes)
        masks = tuple(conjuncts(all_of(mask for mask in self.masks if mask not in inner)))
        return replace(self, term=total, masks=masks, summed=summed).result()


def _product(
    op: Reduction,
    term: Term,
    masks: Sequence[Term],
    own: Link,
    lines: tuple[np.ndarray, np.ndarray],
    shape: tuple[int, int],
) -> SparseProduct:
    if any(set(own.axes) <= set(source.axes) for part in (term, *masks) for source in part.reads):
        raise Entangled  # a product's kernel reads each input along one side
    if is_tracked(term):
        raise Entangled  # a gradient goes back through the listed pairs
    meeting = shared(_meeting, own.near.table, own.far.table, own.size, *lines, shape)
    pattern = shared(_new_pattern, meeting)
    inside = Substitution(dict(zip(own.axes, pattern.sides, strict=True))).term(identity_outside(op, term, masks))
    return SparseProduct(pattern.axes, FLOAT64, op, inside, pattern.sides, meeting)


def _meeting(
    left: np.ndarray, right: np.ndarray, size: int, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> Meeting:
    return Meeting((left, right), size, (rows, columns), shape)


def _same(count: int) -> np.ndarray:
    return np.zeros(count, np.int32)
