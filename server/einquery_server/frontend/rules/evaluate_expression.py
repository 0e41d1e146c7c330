"""Evaluate a scalar expression over a frame: on labels where it reads only those, else as pointwise kernel work."""

from __future__ import annotations

from dataclasses import replace

from einquery_kernels.formula import Op
from einquery_server.frontend import steps, terms
from einquery_server.frontend.declined import Declined
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric
from einquery_server.frontend.planner import Planner, is_known
from einquery_server.frontend.rules import compute_numbers
from einquery_server.frontend.rules.fuse_attention import normalise_last
from einquery_server.frontend.rules.measure_spread import uncorrected
from einquery_server.frontend.sql import expressions as e
from einquery_server.frontend.sql.types import BOOLEAN
from einquery_server.frontend.terms import FALSE, TRUE, Const, Term, all_of, apply, select
from einquery_server.runtime.steps import Step

_FEW_LABELS = 1 << 16  # up to this many combinations of labels, DuckDB computes a function of keys
_LONGEST_ORIGIN = 3


class Evaluator:
    """Evaluates expressions over one frame, and collects the guards that they need."""

    def __init__(self, planner: Planner, frame: Frame) -> None:
        self._planner = planner
        self._frame = frame
        self._guards: list[Step] = []
        self._computed = False
        self._reached: Term = TRUE  # the rows on which SQL evaluates the present branch

    @property
    def frame(self) -> Frame:
        """The frame, with what evaluation has added to it."""
        frame = self._frame
        return replace(frame, guards=(*frame.guards, *self._guards), computed=frame.computed or self._computed)

    def column(self, expr: e.Expr) -> Column:
        columns = self._frame.columns
        if isinstance(expr, e.Ref):
            return columns[expr.index]
        inputs = {number: columns[number] for number in e.refs(expr)}
        if all(isinstance(column, Labelled) for column in inputs.values()) and _few_labels(list(inputs.values())):
            return compute_numbers.literal(expr) or self._planner.evaluate(expr, inputs)
        known = all(is_known(column) for column in inputs.values())
        try:
            result = self._compute(expr)
        except Declined:
            spans = [terms.cells(column.axes) for column in inputs.values()]
            whole = terms.cells(terms.union(column.axes for column in inputs.values()))
            keys = all(isinstance(column, Labelled) and column.is_key for column in inputs.values())
            if not known or (whole > max(*spans, _FEW_LABELS) and not keys):
                raise
            return self._planner.evaluate(expr, inputs)
        self._computed = True
        origin = (expr, inputs) if known and max(map(_origin_depth, inputs.values())) < _LONGEST_ORIGIN else None
        return replace(result, value=steps.fit(result.value), valid=steps.fit(result.valid), origin=origin)

    def numeric(self, expr: e.Expr) -> Numeric:
        return self._planner.numeric(self.column(expr))

    def truth(self, expr: e.Expr) -> Term:
        """Where a condition is true, and not false or NULL."""
        condition = self.numeric(expr)
        return all_of([condition.valid, condition.value])

    def guard(self, failure: Term) -> None:
        """Have DuckDB run the statement, and perhaps raise its error, if the failure happens on any row reached."""
        masks = [m for m in (*self._frame.masks, *terms.conjuncts(self._reached)) if set(m.axes) <= set(failure.axes)]
        if (condition := all_of([failure, *masks])) is not FALSE:
            self._guards.append(steps.anywhere(condition))

    def _compute(self, expr: e.Expr) -> Numeric:
        if not expr.type.is_numeric:
            raise Declined(f"kernels compute numbers, not {expr.type.sql}")
        if isinstance(expr, e.Form) and expr.name in ("CASE", "COALESCE"):
            return self._choose(expr)
        args = [self.numeric(arg) for arg in expr.args]
        if isinstance(expr, e.Cast):
            return compute_numbers.cast(args[0], expr, self.guard)
        if isinstance(expr, e.Call):
            if expr.name == "+" and any(isinstance(arg.value, Const) and arg.value.value > 0 for arg in args):
                args = [replace(arg, value=uncorrected(self._planner, arg.value)) for arg in args]
            result = compute_numbers.call(expr, args)
            return replace(result, value=normalise_last(self._planner, result.value) or result.value)
        assert isinstance(expr, e.Form)
        return _logic(expr.name, args)

    def _choose(self, form: e.Form) -> Numeric:
        outside = self._reached
        arms: list[tuple[Term, Numeric]] = []
        rest = list(form.args)
        remaining = outside
        try:
            while rest and remaining is not FALSE:
                self._reached = remaining
                if len(rest) == 1:
                    chosen, value = TRUE, self.numeric(rest.pop())
                elif form.name == "COALESCE":
                    value = self.numeric(rest.pop(0))
                    chosen, value = value.valid, replace(value, valid=TRUE)
                else:
                    chosen, branch = self.truth(rest.pop(0)), rest.pop(0)
                    if chosen is FALSE:
                        continue
                    self._reached = all_of([remaining, chosen])
                    value = self.numeric(branch)
                arms.append((chosen, compute_numbers.narrow(value)))
                remaining = all_of([remaining, apply(Op.NOT, chosen)])
        finally:
            self._reached = outside
        value_term, valid = (arms[-1][1].value, arms[-1][1].valid) if arms else (FALSE, FALSE)
        for chosen, arm in reversed(arms[:-1]):
            value_term = steps.fit(select(chosen, arm.value, value_term))
            valid = steps.fit(select(chosen, arm.valid, valid))
        return Numeric(form.type, value_term, valid, compute_numbers.hull([arm for _, arm in arms]))


def _few_labels(columns: list[Column]) -> bool:
    axes = terms.union(column.axes for column in columns)
    one_list = len(columns) == 1 and isinstance(columns[0], Labelled) and len(columns[0].labels) <= _FEW_LABELS
    return len(axes) <= 1 or one_list or terms.cells(axes) <= _FEW_LABELS


def _origin_depth(column: Column) -> int:
    if isinstance(column, Labelled) or not column.origin:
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
