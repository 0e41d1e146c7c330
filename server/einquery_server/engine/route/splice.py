"""Write the SQL that DuckDB finishes a statement with, over what kernels and earlier stages give it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import duckdb

from einquery_server.database import quote
from einquery_server.engine.route.plan import Part, Stage
from einquery_server.engine.route.sources import QueryRows
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound import unparse
from einquery_server.frontend.bound.bound_plan import Unbound, bind
from einquery_server.frontend.frame import Lowered
from einquery_server.frontend.output import Output
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.lower import has_work
from einquery_server.frontend.sql.split_sums import Sum, sums_in, sums_of
from einquery_server.graph.declined import Declined


@dataclass
class Splicer:
    """Makes one stage."""

    cursor: duckdb.DuckDBPyConnection
    planner: Planner
    lowered: Mapping[r.Block, r.Relation | None]
    rows: Mapping[r.Block, QueryRows]
    give_up: Callable[[r.Block, Declined], None]  # told of each block that must run as it was written after all
    replaced: list[r.Block] = field(default_factory=list)  # the blocks whose work the plan takes from DuckDB
    on_kernels: set[Sum] = field(default_factory=set)
    in_duckdb: set[Sum] = field(default_factory=set)
    _parts: list[Part] = field(default_factory=list)
    _read: list[r.Block | r.Scan] = field(default_factory=list)  # by DuckDB

    def stage(self, target: r.Block) -> Stage:
        texts: dict[r.Block, str] = {}
        stack = [target]
        while stack:
            if (block := stack.pop()) not in texts:
                texts[block], inputs = self._block(block)
                stack += inputs
        ctes = [
            f"{block.name}({', '.join(map(quote, block.names))}) AS {block.materialized} ({texts[block]}\n)"
            for block in r.ancestry([target])
            if block in texts and block is not target
        ]
        alone = len(texts) == len(self._parts) == 1 and isinstance(self.lowered.get(target), Lowered)
        whole = alone and isinstance(self._parts[0].rows, Output)
        stage = Stage(self._parts, self.planner.precision, ctes, "" if whole else texts[target])
        if not any(isinstance(read, r.Block) and read.external for read in self._read):
            stage.tables = {
                t for read in self._read for t in ([read.table] if isinstance(read, r.Scan) else read.tables)
            }
        return stage

    def _block(self, block: r.Block) -> tuple[str, Sequence[r.Block]]:
        """The SQL for one block, and the blocks that it reads."""
        if block in self.rows:
            self._parts.append(Part(f"{block.name}_rows", block.types, self.rows[block]))
            return f"SELECT * FROM {self._parts[-1].name}", ()
        lowered = self.lowered.get(block)
        parts: list[Part] = []
        absorbed: list[r.Relation] = []

        def cut(relation: r.Relation) -> r.Relation:
            if not isinstance(relation, Lowered):
                return replace(relation, inputs=tuple(map(cut, relation.inputs)))
            if not (relation.frame.computed and (relation is lowered or has_work(relation.original))):
                return relation.original
            columns = block.names if relation is lowered else list(map(unparse.column, range(len(relation.types))))
            output = Output(self.planner, relation.frame, columns)
            parts.append(Part(f"{block.name}_{len(parts)}", relation.types, output))
            absorbed.append(relation.original)
            return r.Named((), relation.types, parts[-1].name)

        try:
            if (rest := cut(lowered) if lowered else None) and parts:
                is_named = isinstance(rest, r.Named)
                text = f"SELECT * FROM {parts[0].name}" if is_named else checked_text(self.cursor, rest, parts)
                self._note(block, rest, parts, absorbed)
                return text, rest.blocks
        except Declined as reason:
            self.give_up(block, reason)
        self.in_duckdb |= sums_of(block)
        self._read.append(block)
        return block.sql, block.inputs

    def _note(self, block: r.Block, rest: r.Relation, parts: Sequence[Part], absorbed: Sequence[r.Relation]) -> None:
        below = r.ancestry([read for relation in absorbed for read in relation.blocks], self.rows.keys())
        self._parts += parts
        self.replaced += [block, *below]
        self.in_duckdb |= sums_in(rest)
        self._read += [part for part in rest.walk() if isinstance(part, r.Scan)]
        self.on_kernels.update(*map(sums_in, absorbed))
        self.on_kernels.update(*(sums_of(read) for read in below if isinstance(self.lowered.get(read), Lowered)))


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
