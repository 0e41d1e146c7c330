"""Find a float sum that both kernels and DuckDB would compute. They add in different orders, so it would differ."""

from __future__ import annotations

from einquery_server.database import TableName
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.bound_plan import FLOAT_SUMS
from einquery_server.frontend.bound.vector_calls import DISTANCES, distances_in

Sum = tuple[TableName, tuple[str, ...] | None]  # a table, and the operations on its values if those are known


def sums_of(block: r.Block) -> set[Sum]:
    if block.relation:
        return sums_in(block.relation)
    tables = block.tables.union(*(_tables_under(r.Input((), read.types, read)) for read in block.inputs))
    return {(table, None) for table in tables if block.sums_floats}


def sums_in(relation: r.Relation) -> set[Sum]:
    distances: set[Sum] = {
        (table, (DISTANCES[call.name].base.name,))
        for part in relation.walk()
        for call in distances_in(part.expressions)
        for source in part.inputs
        for table in _tables_under(source)
    }
    return distances | {
        (table, tuple(sorted(inner.name for inner in e.walk(call.args[0]) if isinstance(inner, e.Call))))
        for part in relation.walk()
        if isinstance(part, r.Aggregate | r.Window)
        for call in part.calls
        if call.name in FLOAT_SUMS and call.args[0].type.is_float
        for table in _tables_under(part.inputs[0])
    }


def in_common(first: set[Sum], second: set[Sum]) -> TableName | None:
    """A table that both may take the same sum of."""
    return next((a for a, x in first for b, y in second if a == b and (x == y or None in (x, y))), None)


def _tables_under(relation: r.Relation) -> set[TableName]:
    """Those whose rows reach a relation with no aggregate between."""
    tables: set[TableName] = set()
    stack, seen = [relation], set()
    while stack:
        part = stack.pop()
        if isinstance(part, r.Scan):
            tables.add(part.table)
        elif isinstance(part, r.Input) and part.block not in seen:
            seen.add(block := part.block)
            if block.relation:
                stack.append(block.relation)
            elif not block.aggregates:
                tables |= block.tables
                stack += [r.Input((), read.types, read) for read in block.inputs]
        elif not isinstance(part, r.Aggregate):
            stack += part.inputs
    return tables
