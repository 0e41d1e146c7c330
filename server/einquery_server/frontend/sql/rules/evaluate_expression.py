"""Evaluate a scalar expression over a frame: on labels where it reads only those, else as pointwise kernel work."""

from __future__ import annotations

from dataclasses import replace

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound.types import BOOLEAN
from einquery_server.frontend.bound.vector_calls import distances_in
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, Parametric, Vector
from einquery_server.frontend.planner import Planner, is_known
from einquery_server.frontend.sql.rules import compute_numbers
from einquery_server.frontend.sql.rules.compare_labels import ask_about_labels, compare_labels
from einquery_server.frontend.sql.rules.compute_vectors import VectorFunctions
from einquery_server.frontend.sql.rules.picked_labels import chosen_label, function_of_picked
from einquery_server.graph.axes import cells, union
from einquery_server.graph.declined import Declined
from einquery_server.graph.nodes import anywhere, fallback, fit
from einquery_server.graph.terms import FALSE, TRUE, Term, all_of, apply, conjuncts, select, spans_join

_FEW_LABELS = 1 << 16  # up to this many combinations of labels, DuckDB computes a function of keys
_LONGEST_ORIGIN = 3
_GUARD_CONDITIONS = 12  # with fewer of them a guard trips more often, and is still safe
_LONGEST_OPEN_TERM = 256


class Evaluator:
    """Evaluates expressions over one frame, and collects the guards that they need."""

    def __init__(self, planner: Planner, frame: Frame) -> None:
        self._planner = planner
        self._frame = frame
        self._guards: list[Term] = []
        self._computed = False
        self._reached: list[Term] = []  # conditions on the rows for which SQL evaluates the present branch

    @property
    def frame(self) -> Frame:
        """The frame, with what evaluation has added to it."""
        frame = self._frame
        return replace(frame, guards=(*frame.guards, *self._guards), computed=frame.computed or self._computed)

    @property
    def _vectors(self) -> VectorFunctions:
        return VectorFunctions(self._planner, self.column, self.guard)

    def column(self, expr: e.Expr) -> Column:
        columns = self._frame.columns
        if isinstance(expr, e.Ref):
            return columns[expr.index]
        inputs = {number: columns[number] for number in e.refs(expr)}
        if given := {n: column.expr for n, column in inputs.items() if isinstance(column, Parametric)}:
            return self.column(
                e.transform(expr, lambda part: given.get(part.index) if isinstance(part, e.Ref) else None)
            )
        labels = {n: column for n, column in inputs.items() if isinstance(column, Labelled)}
        measures = bool(inputs and distances_in([expr]))  # DuckDB must not compute those too: its bits would differ
        of_vectors = measures or any(isinstance(column, Vector) for column in inputs.values())
        if of_vectors and (found := self._vectors.compute(expr)):
            self._computed |= measures
            return found
        on_labels = not measures and len(labels) == len(inputs) and _few_labels(list(inputs.values()))
        varies = self._planner.generic and bool(e.parameters(expr))
        if varies and not inputs:
            self._planner.require_steady(expr)
            return Parametric(expr.type, expr)
        if varies and on_labels and (mask := compare_labels(self._planner, expr, labels)):
            return mask
        if varies and on_labels and (element := self._vectors.element_of_argument(expr)):
            return replace(element, origin=(expr, inputs))
        if on_labels and not varies:
            return compute_numbers.literal(expr) or self._planner.evaluate(expr, inputs)
        known = not measures and all(is_known(column) for column in inputs.values())
        try:
            result = self._compute(expr)
        except Declined:
            if picked := function_of_picked(self._planner, expr, inputs):
                return picked
            if varies and on_labels and (asked := ask_about_labels(self._planner, expr, labels)):
                return asked
            spans = [cells(column.axes) for column in inputs.values()]
            whole = cells(union(column.axes for column in inputs.values()))
            keys = all(isinstance(column, Labelled) and column.is_key for column in inputs.values())
            if not known or (whole > max(*spans, _FEW_LABELS) and not keys):
                raise
            return self._planner.evaluate(expr, inputs)
        self._computed |= not on_labels
        origin = (
            (expr, inputs) if known and max(map(_origin_depth, inputs.values()), default=0) < _LONGEST_ORIGIN else None
        )
        return replace(result, value=_bounded(result.value), valid=_bounded(result.valid), origin=origin)

    def numeric(self, expr: e.Expr) -> Numeric:
        return self._planner.numeric(self.column(expr))

    def truth(self, expr: e.Expr) -> Term:
        """Where a condition is true, and not false or NULL."""
        condition = self.numeric(expr)
        return all_of([condition.valid, condition.value])

    def guard(self, failure: Term, symptom: Term | None = None) -> None:
        """Have DuckDB run the statement, and perhaps raise its error, if the failure happens on any row reached.

        A `symptom` is cheaper to test, and holds wherever the failure does.
        """
        reached = conjuncts(all_of(self._reached[-_GUARD_CONDITIONS:]))
        masks = [mask for mask in (*self._frame.masks, *reached) if set(mask.axes) <= set(failure.axes)]
        if (condition := all_of([failure, *masks])) is not FALSE:
            self._guards.append(fallback(FALSE, symptom, anywhere(condition)) if symptom else anywhere(condition))

    def _compute(self, expr: e.Expr) -> Numeric:
        if not expr.type.is_numeric:
            if label := chosen_label(self._planner, expr, self._compute):
                return label
            raise Declined(f"kernels compute numbers, not {expr.type.sql}")
        if isinstance(expr, e.Form) and expr.name in ("CASE", "COALESCE"):
            return self._choose(expr)
        if isinstance(expr, e.Call) and expr.name in ("round", "trunc", "//") and expr.args[0].type.is_float:
            expr = replace(expr, args=(expr.args[0], *map(self._planner.with_values, expr.args[1:])))
        args = [self._planner.numeric(self.column(arg), compared=isinstance(expr, e.Form)) for arg in expr.args]
        if isinstance(expr, e.Cast):
            return compute_numbers.cast(args[0], expr, self.guard)
        if isinstance(expr, e.Call):
            return compute_numbers.call(expr, args)
        assert isinstance(expr, e.Form)
        return _logic(expr.name, args)

    def _choose(self, form: e.Form) -> Numeric:
        outside, rest = len(self._reached), list(reversed(form.args))
        arms: list[tuple[Term, Numeric]] = []
        try:
            while rest and not (arms and arms[-1][0] is TRUE):
                if len(rest) == 1:
                    chosen, value = TRUE, self.numeric(rest.pop())
                elif form.name == "COALESCE":
                    value = self.numeric(rest.pop())
                    chosen, value = value.valid, replace(value, valid=TRUE)
                else:
                    chosen, branch = self.truth(rest.pop()), rest.pop()
                    if chosen is FALSE:
                        continue
                    self._reached.append(chosen)
                    value = self.numeric(branch)
                    self._reached.pop()
                arms.append((chosen, compute_numbers.narrow(value)))
                self._reached.append(apply(Op.NOT, chosen))
        finally:
            del self._reached[outside:]
        value_term, valid = (arms[-1][1].value, arms[-1][1].valid) if arms else (FALSE, FALSE)
        for chosen, arm in reversed(arms[:-1]):
            value_term = fit(select(chosen, arm.value, value_term))
            valid = fit(select(chosen, arm.valid, valid))
        return Numeric(form.type, value_term, valid, compute_numbers.hull([arm for _, arm in arms]))


def _bounded(term: Term) -> Term:
    """Terms are kept short by storing parts of them. Not one over a join, which may yet become contractions."""
    return term if len(term.parts) < _LONGEST_OPEN_TERM and spans_join(term) else fit(term)


def _few_labels(columns: list[Column]) -> bool:
    axes = union(column.axes for column in columns)
    one_list = len(columns) == 1 and isinstance(columns[0], Labelled) and len(columns[0].labels) <= _FEW_LABELS
    return len(axes) <= 1 or one_list or cells(axes) <= _FEW_LABELS


def _origin_depth(column: Column) -> int:
    if not (isinstance(column, Numeric) and column.origin):
        return 0
    return 1 + max(map(_origin_depth, column.origin[1].values()), default=0)


def _logic(form: str, args: list[Numeric]) -> Numeric:
    first, valid = args[0], all_of(arg.valid for arg in args)
    if form in ("IS NULL", "IS NOT NULL"):
        return _truth(apply(Op.NOT, valid) if form == "IS NULL" else valid, TRUE)
    if form == "NOT":
        return _negated(first)
    if form == "AND":
        value = all_of(apply(Op.OR, arg.value, apply(Op.NOT, arg.valid)) for arg in args)
        return _truth(value, apply(Op.OR, valid, apply(Op.NOT, value)))
    if form == "OR":
        return _negated(_logic("AND", [_negated(arg) for arg in args]))
    if form in ("IN", "NOT IN"):
        if len(args) > 32:
            raise Declined("an IN list over cell values is too long; join to a table of them")
        found = _logic("OR", [_logic("=", [first, other]) for other in args[1:]])
        return found if form == "IN" else _negated(found)
    if form not in e.COMPARISONS:
        raise Declined(f"kernels have no {form}")
    a, b = (compute_numbers.narrow(arg).value for arg in args)
    if "DISTINCT" in form:
        neither = apply(Op.NOT, apply(Op.OR, first.valid, args[1].valid))
        same = _truth(select(valid, apply(Op.EQ, a, b), neither), TRUE)
        return same if "NOT" in form else _negated(same)
    if form in ("=", "<>"):
        equal = _truth(apply(Op.EQ, a, b), valid)
        return equal if form == "=" else _negated(equal)
    return _truth(apply(Op.LE if "=" in form else Op.LT, *((a, b) if "<" in form else (b, a))), valid)


def _truth(value: Term, valid: Term) -> Numeric:
    return Numeric(BOOLEAN, value, valid, (0, 1))


def _negated(condition: Numeric) -> Numeric:
    return _truth(apply(Op.NOT, condition.value), condition.valid)
