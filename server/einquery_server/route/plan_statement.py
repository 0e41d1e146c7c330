"""Plan a statement block by block, each after the blocks that it reads."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from einquery_server.database import quote
from einquery_server.plan import cost
from einquery_server.plan.declined import Declined
from einquery_server.plan.frame import Frame, Lowered
from einquery_server.plan.lower import Lowering, has_work
from einquery_server.plan.output import Output
from einquery_server.plan.planner import MAX_HOST_CELLS
from einquery_server.plan.rules.scan_grid import scan_grid
from einquery_server.plan.rules.store_shared import store_shared
from einquery_server.plan.sql import relations as r
from einquery_server.plan.sql import unparse
from einquery_server.plan.sql.limits import block_limits
from einquery_server.plan.sql.roles import find_roles
from einquery_server.plan.sql.trees.bound_plan import Unbound, bind
from einquery_server.route.einsum import einsum_in_sql
from einquery_server.route.resources import Request
from einquery_server.route.statement_plan import Part, StatementPlan
from einquery_server.stats import milliseconds_since
from einquery_server.tensor.load import Role, Tensors
from einquery_server.tensor.source import ArrowSource

_ALWAYS_AFFORDABLE = 1 << 20  # cells
_TOLERABLE_LOSS = 0.02  # seconds that one stage may lose, in the hope that the next will gain


class Abandoned(Exception):
    """The whole statement goes to DuckDB."""


class StatementPlanner:
    def __init__(self, request: Request, root: r.Block) -> None:
        self._request = request
        self._root = root
        self._blocks = r.ancestry([root])
        self._readers = Counter(read for block in self._blocks for read in block.inputs)
        self._roles = find_roles(self._blocks)
        self._limits = block_limits(self._blocks, self._readers)
        self._planner = request.planner()
        self._lowered: dict[r.Block, r.Relation | None] = {}  # None where DuckDB runs the block as it was written
        self._rows: dict[r.Block, pa.Table] = {}  # blocks that DuckDB has run
        self._loaded: dict[r.Block, Frame] = {}
        self._duckdb_seconds: dict[r.Block, float] = {}
        self._kernel_seconds = self._saved_seconds = 0.0
        self._largest_table = 0
        self.declined: list[str] = []
        self.cacheable = True
        self.inspected = self._planner.inspected
        self._met(0)

    def plan(self, names: Sequence[str]) -> StatementPlan:
        """Raises Abandoned if kernels should have no part in it."""
        for block in self._blocks:
            if block.einsum or (self._request.options.route != "never" and self._is_promising(block)):
                self._lower(block)
        plan, replaced = self._assemble(self._root, names)
        if not any(isinstance(part.rows, Output) for part in plan.parts) and not self._kernel_seconds:
            raise Abandoned
        self._weigh(plan, replaced, 0)
        return plan

    # The leaves of a block

    def scan(self, scan: r.Scan) -> Frame:
        rows = self._request.rows(scan.table)
        if not rows:
            raise Declined(f"{scan.table.name} is empty")
        self._met(rows)
        roles = self._roles.get(scan) or [Role.OTHER] * len(scan.columns)
        grid = self._request.load_table(scan.table, dict(zip(scan.columns, roles, strict=True)))
        return scan_grid(self._planner, grid, scan.columns, scan.types)

    def block(self, block: r.Block) -> Frame:
        self._lower(block)
        if isinstance(lowered := self._lowered[block], Lowered) and not lowered.frame.has_picked_labels:
            return lowered.frame.renamed()
        if block not in self._loaded:
            roles = self._roles.get(block) or [Role.OTHER] * len(block.types)
            source = self.source(block)
            if not source.rows:
                raise Declined(f"{block.title} is empty")
            grid = self._request.load(Tensors(), source, dict(zip(block.names, roles, strict=True)))
            self._loaded[block] = scan_grid(self._planner, grid, block.names, block.types)
            self._met(source.rows)
        return self._loaded[block].renamed()

    def rows(self, relation: r.Relation) -> Frame:
        inputs = tuple(part.block for part in relation.walk() if isinstance(part, r.Input))
        names = tuple(map(unparse.column, range(len(relation.types))))
        sql = self._checked_text(relation)
        block = r.Block(f"__einquery_part_{len(self._lowered)}", "a join", sql, names, relation.types, inputs)
        block.volatile = any(read.volatile for read in inputs) or bool(
            {call[0] for call in unparse.fragile_calls_in(relation)} & self._planner.volatile_functions
        )
        self._lowered[block] = None
        return self.block(block)

    def source(self, block: r.Block) -> ArrowSource:
        """A block's rows, computed by DuckDB over whatever kernels can do for it."""
        if block not in self._rows:
            if block.volatile and self._request.options.route != "never":
                raise Declined(f"{block.title} is volatile or sampled; store it in a table first")
            if not all(sql_type.portable and not sql_type.collation for sql_type in block.types):
                raise Declined(f"{block.title} has a collation, or a type that does not pass through Arrow; cast it")
            # What is read twice is computed once, as DuckDB computes it: its float sums can differ between runs.
            for needed in r.ancestry([block], self._rows.keys()):
                if needed is block or (
                    self._readers[needed] > 1 and not isinstance(self._lowered.get(needed), Lowered)
                ):
                    self._rows[needed] = self._compute(needed)
        return ArrowSource(block.title, self._rows[block].rename_columns(block.names))

    def _compute(self, block: r.Block) -> pa.Table:
        request = self._request
        if request.session.in_user_transaction and not any(b.einsum for b in self._blocks):
            raise Declined(f"{block.title} must be computed first, which is not done inside a transaction")
        if not all(sql_type.portable for sql_type in block.types):
            raise Declined(f"{block.title} has a type that does not pass through Arrow unchanged; cast it")
        plan, replaced = self._assemble(block, block.names)
        if plan.program.steps:
            self.cacheable = False
            if request.explain:
                raise Declined(f"it is planned once kernels and DuckDB have computed {block.title}")
            self._weigh(plan, replaced, _TOLERABLE_LOSS)
        self.cacheable &= not any(read.external or read.volatile for read in r.ancestry([block]))
        sql, started = plan.run(request).sql(), time.perf_counter()
        batches, size = [], 0
        with request.session.cursor.sql(sql).to_arrow_reader() as reader:
            for batch in reader:
                request.session.context.check()
                batches.append(batch)
                if (size := size + batch.nbytes) > request.resources.max_bytes:
                    raise Declined(f"{block.title} has more rows than memory allows")
            table = pa.Table.from_batches(batches, reader.schema)
        request.stats.step(
            "sql", "duckdb", computes=block.title, rows=len(table), elapsed_ms=milliseconds_since(started)
        )
        self._planner.evaluated.append(block.title)
        return table

    def _met(self, rows: int) -> None:
        """Under `auto`, planning may do about as much work on the host as it takes to read the largest input."""
        self._largest_table = max(self._largest_table, rows)
        if self._request.options.route == "auto":
            self._planner.max_host_cells = min(max(4 * self._largest_table, _ALWAYS_AFFORDABLE), MAX_HOST_CELLS)

    # Lowering

    def _is_promising(self, block: r.Block) -> bool:
        if block.relation is None:
            if block.aggregates:
                self._decline(block, block.unreadable)
            return False
        leaves = [part for part in block.relation.walk() if isinstance(part, r.Leaf)]
        fed_by_kernels = any(isinstance(leaf, r.Input) and self._computed(leaf.block) for leaf in leaves)
        return has_work(block.relation) or (fed_by_kernels and len(leaves) == 1)

    def _computed(self, block: r.Block) -> bool:
        lowered = self._lowered.get(block)
        return isinstance(lowered, Lowered) and lowered.frame.computed and not lowered.frame.has_picked_labels

    def _lower(self, wanted: r.Block) -> None:
        # Blocks that only pass rows on are lowered when something reads them. Going through them in order here
        # keeps a long chain from recursing.
        chain = [wanted]
        while len(chain[-1].inputs) == 1 and chain[-1].relation and chain[-1].inputs[0] not in self._lowered:
            chain.append(chain[-1].inputs[0])
        for block in reversed(chain if len(chain) > 8 else chain[:1]):
            if block not in self._lowered:
                self._request.session.context.check()
                self._lowered[block] = self._lower_block(block)

    def _lower_block(self, block: r.Block) -> r.Relation | None:
        if block.einsum:
            frame = einsum_in_sql(self._request, self._planner, block.einsum, self.source)
            return Lowered((), block.types, frame, r.Input((), block.types, block))
        if block.relation is None or self._request.options.route == "never":
            return None
        reasons: list[str] = []
        lowering = Lowering(self._planner, self, reasons.append)
        lowered = lowering.lower(block.relation, self._limits.get(block, {}))
        if isinstance(lowered, Lowered) and self._readers[block] > 1:
            lowered = replace(lowered, frame=store_shared(lowered.frame))
        self._duckdb_seconds[block] = lowering.duckdb_seconds
        if has_work(block.relation):
            for reason in reasons:
                self._decline(block, reason)
        return lowered

    def _decline(self, block: r.Block, reason: str) -> None:
        self.declined.append(reason if block is self._root else f"{block.title}: {reason}")

    # Splicing

    def _assemble(self, target: r.Block, names: Sequence[str]) -> tuple[StatementPlan, list[r.Block]]:
        """A plan that gives a block's rows, and the blocks whose work it takes from DuckDB."""
        parts: list[Part] = []
        texts: dict[r.Block, str] = {}
        replaced: list[r.Block] = []
        stack = [target]
        while stack:
            if (block := stack.pop()) not in texts:
                texts[block], inputs = self._splice(block, parts, replaced, names if block is target else block.names)
                stack += inputs
        ctes = [
            f"{block.name}({', '.join(map(quote, block.names))}) AS {block.materialized} ({texts[block]}\n)"
            for block in r.ancestry([target])
            if block in texts and block is not target
        ]
        outputs = ", ".join(f"{unparse.column(n)} AS {quote(name)}" for n, name in enumerate(names))
        select = f"SELECT {outputs} FROM ({texts[target]}\n) t({', '.join(map(unparse.column, range(len(names))))})"
        whole = (
            parts[0].rows if len(texts) == len(parts) == 1 and isinstance(self._lowered.get(target), Lowered) else None
        )
        evaluated = tuple(self._planner.evaluated)
        plan = StatementPlan(
            parts, ctes, select, whole if isinstance(whole, Output) else None, self.declined, evaluated
        )
        return plan, replaced

    def _splice(
        self, block: r.Block, parts: list[Part], replaced: list[r.Block], names: Sequence[str]
    ) -> tuple[str, Sequence[r.Block]]:
        """The SQL for one block, and the blocks that it reads."""
        if block in self._rows:
            parts.append(Part(f"{block.name}_rows", block.types, self._rows[block]))
            return f"SELECT * FROM {parts[-1].name}", ()
        lowered = self._lowered.get(block)
        own: list[Part] = []
        read: list[r.Block] = []

        def cut(relation: r.Relation) -> r.Relation:
            if not isinstance(relation, Lowered):
                return replace(relation, inputs=tuple(map(cut, relation.inputs)))
            if not (relation.frame.computed and (relation is lowered or has_work(relation.original))):
                return relation.original
            columns = names if relation is lowered else [unparse.column(n) for n in range(len(relation.types))]
            own.append(Part(f"{block.name}_{len(own)}", relation.types, Output(self._planner, relation.frame, columns)))
            read.extend(part.block for part in relation.original.walk() if isinstance(part, r.Input))
            return r.Named((), relation.types, own[-1].name)

        try:
            rest = cut(lowered) if lowered else None
            if rest is None or not own:
                return block.sql, block.inputs
            text = f"SELECT * FROM {own[0].name}" if isinstance(rest, r.Named) else self._checked_text(rest, own)
        except Declined as reason:
            self._decline(block, str(reason))
            if block.einsum or (self._readers[block] > 1 and block.aggregates):
                raise Abandoned from None
            return block.sql, block.inputs
        parts += own
        replaced += [block, *r.ancestry(read, self._rows.keys())]
        return text, [part.block for part in rest.walk() if isinstance(part, r.Input)]

    def _checked_text(self, relation: r.Relation, parts: Sequence[Part] = ()) -> str:
        """Operators as SQL that binds to the same types and functions."""
        text = unparse.relation(relation)
        inputs = {part.block.name: part.block for part in relation.walk() if isinstance(part, r.Input)}
        try:
            bound = bind(self._request.session.cursor, text, inputs, {part.name: part.types for part in parts})
        except Unbound:
            bound = None
        calls = unparse.fragile_calls_in(relation)
        if not (bound and bound.types == relation.types and calls <= unparse.fragile_calls_in(bound.relation)):
            raise Declined("the rest of its SELECT cannot be split from the aggregate; give that a CTE of its own")
        return text

    # Cost

    def _weigh(self, plan: StatementPlan, replaced: list[r.Block], tolerable_loss: float) -> None:
        resources, program = self._request.resources, plan.program
        if any(block.einsum for block in self._blocks):
            return
        if large := next((step for step in program.steps if step.nbytes > resources.max_bytes), None):
            self.declined.append(f"a step would take {large.nbytes:,} bytes, which is more than memory allows")
            raise Abandoned
        outputs = [part.rows for part in plan.parts if isinstance(part.rows, Output)]
        ours = cost.on_kernels(program.steps, program.results, resources.rates)
        ours += sum(cost.handing_over(output.cells, len(output.schema)) for output in outputs)
        ours += 0 if plan.whole else 1e-3 * len(plan.parts)
        ours += 0 if self.cacheable else 2e-3 * len(self._blocks)
        saved = sum(self._duckdb_seconds.pop(block, 0) for block in replaced) / cost.duckdb_threads(self._largest_table)
        self._kernel_seconds += ours
        self._saved_seconds += saved
        if self._request.options.route == "auto":
            worse = self._kernel_seconds > self._saved_seconds + tolerable_loss
        else:
            worse = ours > max(10, 100 * saved)
        if worse:
            self.declined.append(
                "its inputs are so small or sparse that DuckDB should be faster "
                f"(about {self._saved_seconds * 1e3:,.1f} ms against {self._kernel_seconds * 1e3:,.1f} ms)"
            )
            raise Abandoned
