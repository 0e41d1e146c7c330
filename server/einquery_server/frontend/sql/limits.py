"""Carry bounds such as `WHERE rank <= 10` down to the operator that makes the column."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r

Limits = Mapping[int, e.Expr]  # for some columns, the greatest value of any row that will be used


def block_limits(blocks: Sequence[r.Block], readers: Mapping[r.Block, int]) -> dict[r.Block, Limits]:
    """The bounds that each block's only reader puts on it. `blocks` has every block after those that it reads."""
    found: dict[r.Block, Limits] = {}
    for block in reversed(blocks):
        stack = [(block.relation, found.get(block, {}))] if block.relation else []
        while stack:
            relation, limits = stack.pop()
            if isinstance(relation, r.Input) and readers[relation.block] == 1:
                found[relation.block] = limits
            stack += zip(relation.inputs, input_limits(relation, limits), strict=True)
    return found


def input_limits(relation: r.Relation, limits: Limits) -> list[Limits]:
    """For each input of an operator whose own columns have these bounds."""
    if isinstance(relation, r.Project):
        outputs = [(relation.outputs[n], limit) for n, limit in limits.items()]
        return [{output.index: limit for output, limit in outputs if isinstance(output, e.Ref)}]
    if isinstance(relation, r.Filter | r.Order) or (isinstance(relation, r.Join) and relation.kind == "INNER"):
        limits = {**limits, **({} if isinstance(relation, r.Order) else _bounds(relation.expressions))}
        width = len(relation.inputs[0].types)
        sides = [
            {n: k for n, k in limits.items() if n < width},
            {n - width: k for n, k in limits.items() if n >= width},
        ]
        return [*sides[: len(relation.inputs)]]
    return [{} for _ in relation.inputs]


def _bounds(conditions: Iterable[e.Expr]) -> dict[int, e.Expr]:
    found: dict[int, e.Expr] = {}
    for test in (part for condition in conditions for part in e.conjuncts(condition)):
        if not (isinstance(test, e.Form) and test.name in ("=", "<", "<=", ">", ">=")):
            continue
        orders = [test.args, test.args[::-1]] if test.name == "=" else [test.args[:: 1 if "<" in test.name else -1]]
        for column, bound in orders:
            bound = bound.args[0] if isinstance(bound, e.Cast) and bound.type.is_integer else bound
            if isinstance(column, e.Ref) and isinstance(bound, e.Constant) and bound.type.is_integer and bound.value:
                found[column.index] = replace(bound, value=int(bound.value) - (test.name in ("<", ">")))
            elif isinstance(column, e.Ref) and isinstance(bound, e.Parameter) and bound.type.is_integer:
                found[column.index] = bound
    return found
