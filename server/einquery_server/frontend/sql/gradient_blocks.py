"""Give each `grad(loss, column)` a block of its own: the rows that the column belongs to, with their gradient.

The marker that stood for the call becomes a reference to that last column. Whatever a query does with a gradient is
then ordinary SQL, for kernels or for DuckDB.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from einquery_server.database import TableName
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound import unparse
from einquery_server.frontend.bound.types import DOUBLE
from einquery_server.frontend.parameters.arguments import PREFIX
from einquery_server.frontend.sql.trees.grad_calls import has_marker, marked
from einquery_server.graph.declined import Declined

_NO_COLUMN = "its second argument must be a column of a table or CTE in FROM, not grouped; give grad a CTE of its own"


def with_gradient_blocks(blocks: Sequence[r.Block], as_sql: Callable[[r.Relation], str]) -> list[r.Block]:
    """A statement's blocks, which this edits, and those that it adds. Each comes after those that it reads."""
    editor = _Editor(blocks)
    for block in filter(has_marker, blocks):
        if block.relation is None:
            raise Declined(f"give grad a CTE of its own, since {block.title} cannot be planned: {block.unreadable}")
        block.relation = editor.without_markers(block.relation)
        block.sql, block.inputs = as_sql(block.relation), block.relation.blocks
    for block in blocks:
        if block.relation:
            block.relation = editor.reading_shared_tables(block.relation, block)
    ordered = r.ancestry([blocks[-1]])
    for block in ordered:
        if block.gradient:
            _mark_path(block.gradient, block.inputs[1], editor.tables)
    return ordered


def _mark_path(gradient: r.Gradient, loss: r.Block, tables: Mapping[TableName, r.Block]) -> None:
    """Note the blocks that lie between a variable and its loss."""
    variable = gradient.variable
    own = {table for table, block in tables.items() if block is variable}
    path = {variable}
    for block in r.ancestry([loss], {variable}):
        if block.einsum:  # it may read the variable through a view that was not split into blocks
            raise Declined("einsum() cannot be part of a loss; write it as a SUM over a join")
        if path.isdisjoint(block.inputs) and (block.relation or own.isdisjoint(block.tables)):
            continue
        if block.gradient:
            raise Declined("the gradient of a loss has no derivative")
        if block.relation is None:
            raise Declined(f"{block.title} cannot be differentiated: {block.unreadable}")
        block.differentiated = True
        path.add(block)
    if loss not in path and not own:
        raise Declined(f"{loss.title} does not read {variable.title}; select grad from a table or CTE that it reads")


class _Editor:
    def __init__(self, blocks: Sequence[r.Block]) -> None:
        self._by_name = {block.name: block for block in blocks}
        self._scans = [part for b in blocks if b.relation for part in b.relation.walk() if isinstance(part, r.Scan)]
        self._numbers = itertools.count()
        self.tables: dict[TableName, r.Block] = {}  # a table with a variable is loaded once, so its rows are one grid

    def without_markers(self, relation: r.Relation) -> r.Relation:
        relation = replace(relation, inputs=tuple(map(self.without_markers, relation.inputs)))
        markers = {part: found for expr in relation.expressions for part in e.walk(expr) if (found := marked(part))}
        if not markers:
            return relation
        if len(relation.inputs) != 1:
            raise Declined("it cannot stand in a join's condition; give grad a CTE of its own")
        (child,), refs = relation.inputs, dict[e.Expr, e.Expr]()
        for marker, (loss, column) in markers.items():
            child = self._with_gradient(child, column, self._by_name[loss])
            refs[marker] = _ref(child, len(child.types) - 1)
        wider = replace(_substituted(relation, refs), inputs=(child,))
        added = range(len(relation.inputs[0].types), len(child.types)) if wider.types != relation.types else ()
        return _picked(wider, (n for n in range(len(wider.types)) if n not in added)) if added else wider

    def reading_shared_tables(self, relation: r.Relation, block: r.Block) -> r.Relation:
        """A block's operators, with each scan of a variable made a read of its table's block."""
        if isinstance(relation, r.Scan) and (shared := self.tables.get(relation.table)):
            if {shared.names[n] for n in shared.tracked}.isdisjoint(relation.columns):
                return relation
            block.inputs += (shared,)
            return self._through_block(relation)
        return replace(relation, inputs=tuple(self.reading_shared_tables(child, block) for child in relation.inputs))

    def _with_gradient(self, relation: r.Relation, column: e.Expr, loss: r.Block) -> r.Relation:
        """The same rows, with the gradient by one of their columns as a last column."""
        if not isinstance(column, e.Ref):
            raise Declined(_NO_COLUMN)
        if isinstance(relation, r.Scan):
            return self._with_gradient(self._through_block(relation), column, loss)
        if isinstance(relation, r.Input):
            block = self._gradient_block(relation.block, column, loss)
            return r.Input((), block.types, block)
        if isinstance(relation, r.Project):
            child = self._with_gradient(relation.inputs[0], relation.outputs[column.index], loss)
            return r.Project((child,), (*relation.outputs, _ref(child, len(child.types) - 1)))
        if not isinstance(relation, r.Filter | r.Order | r.Limit | r.Extend | r.Join):
            raise Declined(_NO_COLUMN)
        first, *others = relation.inputs
        if column.index >= (width := len(first.types)):
            if not isinstance(relation, r.Join) or relation.kind == "MARK":
                raise Declined(_NO_COLUMN)
            right = self._with_gradient(others[0], _ref(others[0], column.index - width), loss)
            return replace(relation, inputs=(first, right))
        wider = replace(relation, inputs=(self._with_gradient(first, column, loss), *others))
        if isinstance(wider, r.Join):
            wider = replace(
                wider, conditions=tuple(e.renumber(c, lambda n: n + (n >= width)) for c in wider.conditions)
            )
        return _picked(wider, [*range(width), *range(width + 1, len(wider.types)), width])

    def _through_block(self, scan: r.Scan) -> r.Relation:
        table = scan.table
        if table not in self.tables:
            scans = [each for each in self._scans if each.table == table]
            columns = {name: kind for each in scans for name, kind in zip(each.columns, each.types, strict=True)}
            whole = r.Scan((), tuple(columns.values()), table, tuple(columns))
            name, sql = f"{PREFIX}table_{len(self.tables)}", unparse.relation(whole)
            self.tables[table] = r.Block(
                name, table.name, sql, whole.columns, whole.types, (), frozenset([table]), whole
            )
        block = self.tables[table]
        return _picked(r.Input((), block.types, block), map(block.names.index, scan.columns))

    def _gradient_block(self, rows: r.Block, column: e.Ref, loss: r.Block) -> r.Block:
        variable = rows.gradient.variable if rows.gradient else rows
        if len(loss.types) != 1 or not loss.types[0].is_numeric:
            raise Declined(f"a loss has one column, a number, and {loss.title} has {', '.join(loss.names)}")
        if not column.type.is_numeric or column.type.id == "BOOLEAN":
            raise Declined(f"{variable.names[column.index]} is {column.type.sql}, not a number")
        variable.tracked |= {column.index}
        source, types = r.Input((), rows.types, rows), (*rows.types, DOUBLE)
        names = tuple(map(unparse.column, range(len(types))))
        block = r.Block(f"{PREFIX}gradient_{next(self._numbers)}", "grad", "", names, types, (rows, loss))
        # These operators never run. They tell which columns are keys, and that there is work for kernels.
        block.relation = r.Project(
            (source,), (*_picked(source, range(len(rows.types))).outputs, e.Cast(DOUBLE, (column,)))
        )
        block.gradient = r.Gradient(variable, column.index)
        return block


def _ref(relation: r.Relation, index: int) -> e.Ref:
    return e.Ref(relation.types[index], (), index)


def _picked(relation: r.Relation, columns: Iterable[int]) -> r.Project:
    return r.Project((relation,), tuple(_ref(relation, index) for index in columns))


def _substituted(value: Any, new: Mapping[e.Expr, e.Expr]) -> Any:
    """An operator, or any part of one but its inputs, with some expressions replaced wherever they stand."""
    if isinstance(value, e.Expr) and value in new:
        return new[value]
    if isinstance(value, tuple):
        return tuple(_substituted(item, new) for item in value)
    if isinstance(value, r.Relation | e.Expr | e.Ordering | e.WindowFrame):
        names = [field.name for field in fields(value) if field.name != "inputs"]
        return replace(value, **{name: _substituted(getattr(value, name), new) for name in names})
    return value
