"""Trace a column back to the columns of the tables that it is made of."""

from __future__ import annotations

from typing import NamedTuple

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r


class Origin(NamedTuple):
    sources: frozenset[tuple[r.Leaf, int]]
    plain: bool  # each row has the value of a source, perhaps cast


class Origins:
    """For the relations inside one block."""

    def __init__(self, whole: r.Relation) -> None:
        self._named = {part.name: part.inputs[0] for part in whole.walk() if isinstance(part, r.With)}
        self._found: dict[tuple[r.Relation, int], Origin | None] = {}

    def of(self, relation: r.Relation, column: int) -> Origin | None:
        """None if it is made of more than one row's values, as a sum is."""
        if (relation, column) not in self._found:
            self._found[relation, column] = self._trace(relation, column)
        return self._found[relation, column]

    def _trace(self, relation: r.Relation, column: int) -> Origin | None:
        if isinstance(relation, r.Named) and relation.name in self._named:
            return self.of(self._named[relation.name], column)
        if isinstance(relation, r.Leaf):
            return Origin(frozenset({(relation, column)}), True)
        if isinstance(relation, r.With):
            return self.of(relation.inputs[1], column)
        first = relation.inputs[0]
        if isinstance(relation, r.Project | r.Aggregate):
            exprs = relation.keys if isinstance(relation, r.Aggregate) else relation.outputs
            return self._computed(exprs[column], first) if column < len(exprs) else None
        if isinstance(relation, r.Union):
            arms = list(filter(None, (self.of(arm, column) for arm in relation.inputs)))
            whole = Origin(frozenset().union(*(arm.sources for arm in arms)), all(arm.plain for arm in arms))
            return whole if len(arms) == len(relation.inputs) else None
        if column < len(first.types):
            return self.of(first, column)
        is_paired = isinstance(relation, r.Join) and relation.kind != "MARK"
        return self.of(relation.inputs[1], column - len(first.types)) if is_paired else None

    def _computed(self, expr: e.Expr, source: r.Relation) -> Origin | None:
        parts = [self.of(source, column) for column in e.refs(expr)]
        known = [part for part in parts if part is not None]
        if len(known) < len(parts):
            return None
        plain = isinstance(e.uncast(expr), e.Ref) and known[0].plain
        return Origin(frozenset().union(*(part.sources for part in known)), plain)
