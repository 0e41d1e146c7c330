"""Write the SQL that DuckDB finishes a statement with, over what kernels and earlier stages give it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import duckdb
import pyarrow as pa

from einquery_server.database import quote
from einquery_server.engine.route.statement_plan import Part, StatementPlan
from einquery_server.frontend.declined import Declined
from einquery_server.frontend.frame import Lowered
from einquery_server.frontend.lower import has_work
from einquery_server.frontend.output import Output
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql import relations as r
from einquery_server.frontend.sql import unparse
from einquery_server.frontend.sql.trees.bound_plan import Unbound, bind


@dataclass
class Splicer:
    """Makes one plan."""

    cursor: duckdb.DuckDBPyConnection
    planner: Planner
    lowered: Mapping[r.Block, r.Relation | None]
    rows: Mapping[r.Block, pa.Table]
    give_up: Callable[[r.Block, Declined], None]  # told of each block that must run as it was written after all
    replaced: list[r.Block] = field(default_factory=list)  # the blocks whose work the plan takes from DuckDB
    _parts: list[Part] = field(default_factory=list)

    def plan(self, target: r.Block, names: Sequence[str]) -> StatementPlan:
        texts: dict[r.Block, str] = {}
        stack = [target]
        while stack:
            if (block := stack.pop()) not in texts:
                texts[block], inputs = self._block(block, names if block is target else block.names)
                stack += inputs
        ctes = [
            f"{block.name}({', '.join(map(quote, block.names))}) AS {block.materialized} ({texts[block]}\n)"
            for block in r.ancestry([target])
            if block in texts and block is not target
        ]
        columns = list(map(unparse.column, range(len(names))))
        outputs = ", ".join(f"{column} AS {quote(name)}" for column, name in zip(columns, names, strict=True))
        select = f"SELECT {outputs} FROM ({texts[target]}\n) t({', '.join(columns)})"
        alone = len(texts) == len(self._parts) == 1 and isinstance(self.lowered.get(target), Lowered)
        whole = self._parts[0].rows if alone and isinstance(self._parts[0].rows, Output) else None
        return StatementPlan(self._parts, ctes, select, whole, evaluated=tuple(self.planner.evaluated))

    def _block(self, block: r.Block, names: Sequence[str]) -> tuple[str, Sequence[r.Block]]:
        """The SQL for one block, and the blocks that it reads."""
        if block in self.rows:
            self._parts.append(Part(f"{block.name}_rows", block.types, self.rows[block]))
            return f"SELECT * FROM {self._parts[-1].name}", ()
        lowered = self.lowered.get(block)
        parts: list[Part] = []
        absorbed: list[r.Block] = []

        def cut(relation: r.Relation) -> r.Relation:
            if not isinstance(relation, Lowered):
                return replace(relation, inputs=tuple(map(cut, relation.inputs)))
            if not (relation.frame.computed and (relation is lowered or has_work(relation.original))):
                return relation.original
            columns = names if relation is lowered else [unparse.column(n) for n in range(len(relation.types))]
            output = Output(self.planner, relation.frame, columns)
            parts.append(Part(f"{block.name}_{len(parts)}", relation.types, output))
            absorbed.extend(relation.original.blocks)
            return r.Named((), relation.types, parts[-1].name)

        try:
            rest = cut(lowered) if lowered else None
            if rest is None or not parts:
                return block.sql, block.inputs
            text = f"SELECT * FROM {rest.name}" if isinstance(rest, r.Named) else checked_text(self.cursor, rest, parts)
        except Declined as reason:
            self.give_up(block, reason)
            return block.sql, block.inputs
        self._parts += parts
        self.replaced += [block, *r.ancestry(absorbed, self.rows.keys())]
        return text, rest.blocks


def checked_text(cursor: duckdb.DuckDBPyConnection, relation: r.Relation, parts: Sequence[Part] = ()) -> str:
    """Operators as SQL that binds to the same types and functions."""
    text = unparse.relation(relation)
    try:
        bound = bind(cursor, text, {block.name: block for block in relation.blocks}, {p.name: p.types for p in parts})
    except Unbound:
        bound = None
    calls = unparse.fragile_calls_in(relation)
    if not (bound and bound.types == relation.types and calls <= unparse.fragile_calls_in(bound.relation)):
        raise Declined("the rest of its SELECT cannot be split from the aggregate; give that a CTE of its own")
    return text
