"""Plan a statement block by block, each after the blocks that it reads."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from einquery_server.database.failures import batches_of
from einquery_server.engine.route.admit import little_follows
from einquery_server.engine.route.einsum import einsum_in_sql
from einquery_server.engine.route.resources import Request
from einquery_server.engine.route.splice import Splicer, checked_text
from einquery_server.engine.route.statement_plan import StatementPlan
from einquery_server.engine.route.weigh import Scales
from einquery_server.frontend.declined import Declined, NoRoom
from einquery_server.frontend.frame import Frame, Lowered
from einquery_server.frontend.lower import Lowering, has_work
from einquery_server.frontend.output import Output
from einquery_server.frontend.rules.scan_grid import scan_grid
from einquery_server.frontend.rules.store_shared import store_shared
from einquery_server.frontend.sql import relations as r
from einquery_server.frontend.sql import unparse
from einquery_server.frontend.sql.limits import block_limits
from einquery_server.frontend.sql.roles import find_roles
from einquery_server.frontend.terms import MAX_HOST_CELLS
from einquery_server.stats import milliseconds_since
from einquery_server.tensor.host import one_array
from einquery_server.tensor.load import Role, Tensors
from einquery_server.tensor.source import ArrowSource

_ALWAYS_AFFORDABLE = 1 << 20  # cells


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
        self._has_einsum = any(block.einsum for block in self._blocks)
        self._scales = Scales(request)
        self.declined: list[str] = []
        self.cacheable = True
        self.inspected = self._planner.inspected
        self._met(0)

    def plan(self, names: Sequence[str]) -> StatementPlan:
        """Raises Abandoned if kernels should have no part in it."""
        for block in self._blocks:
            if block.einsum or (self._request.options.route != "never" and self._is_promising(block)):
                self._lower(block)
        plan, replaced = self._splice(self._root, names)
        if not (self._has_einsum or self._scales.spent or any(isinstance(part.rows, Output) for part in plan.parts)):
            raise Abandoned
        if self._request.session.in_user_transaction and not self._has_einsum and self._leaves_a_join():
            self.declined.append("DuckDB would join its result, which is not done inside a transaction")
            raise Abandoned
        self._weigh(plan, replaced, last=True)
        plan.declined = self.declined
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
        if block.volatile:
            raise Declined(f"{block.title} is volatile or sampled; store it in a table first")
        if block not in self._loaded:
            if isinstance(lowered, Lowered):
                self._weigh_another_stage(block, lowered.frame.rows)
            roles = self._roles.get(block) or [Role.OTHER] * len(block.types)
            source = self.source(block)
            if not source.rows:
                raise Declined(f"{block.title} is empty")
            grid = self._request.load(Tensors(), source, dict(zip(block.names, roles, strict=True)))
            self._loaded[block] = scan_grid(self._planner, grid, block.names, block.types)
            self._met(source.rows)
        return self._loaded[block].renamed()

    def rows(self, relation: r.Relation) -> Frame:
        inputs = relation.blocks
        names = tuple(map(unparse.column, range(len(relation.types))))
        sql = checked_text(self._request.session.cursor, relation)
        block = r.Block(f"__einquery_part_{len(self._lowered)}", "a join", sql, names, relation.types, inputs)
        block.volatile = any(read.volatile for read in inputs) or bool(
            {call[0] for call in unparse.fragile_calls_in(relation)} & self._planner.volatile_functions
        )
        self._lowered[block] = None
        return self.block(block)

    def source(self, block: r.Block) -> ArrowSource:
        """A block's rows, computed by DuckDB over whatever kernels can do for it."""
        if block not in self._rows:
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
        if request.session.in_user_transaction and not self._has_einsum:
            raise Declined(f"{block.title} must be computed first, which is not done inside a transaction")
        if not all(sql_type.portable for sql_type in block.types):
            raise Declined(f"{block.title} has a type that does not pass through Arrow unchanged; cast it")
        plan, replaced = self._splice(block, block.names)
        if plan.program.steps:
            self.cacheable = False
            if request.explain:
                raise Declined(f"it is planned once kernels and DuckDB have computed {block.title}")
            self._weigh(plan, replaced, last=False)
        self.cacheable &= not any(read.external or read.volatile for read in r.ancestry([block]))
        sql, started = plan.run(request).sql(), time.perf_counter()
        batches, size = [], 0
        with request.session.cursor.sql(sql).to_arrow_reader() as reader:
            for batch in batches_of(reader):
                request.session.context.check()
                batches.append(batch)
                if (size := size + batch.nbytes) > request.resources.max_bytes:
                    raise NoRoom(f"{block.title} has more rows than memory allows")
            table = pa.Table.from_batches(batches, reader.schema)
        for column in (column for column in table.columns if pa.types.is_interval(column.type)):
            one_array(column)  # raises if one has wrapped
        request.stats.step(
            "sql", "duckdb", computes=block.title, rows=len(table), elapsed_ms=milliseconds_since(started)
        )
        self._planner.evaluated.append(block.title)
        return table

    def _met(self, rows: int) -> None:
        """Under `auto`, planning may do about as much work on the host as it takes to read the largest input."""
        self._scales.largest_input = max(self._scales.largest_input, rows)
        if self._request.options.route == "auto":
            self._planner.max_host_cells = min(max(4 * self._scales.largest_input, _ALWAYS_AFFORDABLE), MAX_HOST_CELLS)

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
                self._lowered[block] = self._lower_block(block)

    def _lower_block(self, block: r.Block) -> r.Relation | None:
        if block.einsum:
            frame = einsum_in_sql(self._request, self._planner, block.einsum, self.source)
            return Lowered((), block.types, frame, r.Input((), block.types, block))
        if block.relation is None or self._request.options.route == "never":
            return None
        if not block.aggregates and any(isinstance(part, r.Union) for part in block.relation.walk()):
            return None  # casting its arms on kernels would only add a hand-over
        reasons: list[str] = []
        lowering = Lowering(self._planner, self, reasons.append)
        lowered = lowering.lower(block.relation, self._limits.get(block, {}))
        if isinstance(lowered, Lowered) and self._readers[block] > 1:
            lowered = replace(lowered, frame=store_shared(lowered.frame))
        self._scales.duckdb_seconds[block] = lowering.duckdb_seconds
        if has_work(block.relation):
            for reason in reasons:
                self._decline(block, reason)
        return lowered

    def _decline(self, block: r.Block, reason: str) -> None:
        self.declined.append(reason if block is self._root else f"{block.title}: {reason}")

    # Stages

    def _splice(self, target: r.Block, names: Sequence[str]) -> tuple[StatementPlan, list[r.Block]]:
        splicer = Splicer(self._request.session.cursor, self._planner, self._lowered, self._rows, self._give_up)
        return splicer.plan(target, names), splicer.replaced

    def _leaves_a_join(self) -> bool:
        """A join over kernels' rows may be planned otherwise, and meet an error that the statement as written skips."""
        rests = {block: self._lowered.get(block) or block.relation for block in self._blocks}
        return any(
            block.joins if rest is None else any(isinstance(part, r.Join) for part in rest.walk())
            for block, rest in rests.items()
        )

    def _give_up(self, block: r.Block, reason: Declined) -> None:
        self._decline(block, str(reason))
        if block.einsum or (self._readers[block] > 1 and block.aggregates):  # its readers must see the same sums
            raise Abandoned

    def _weigh_another_stage(self, picked: r.Block, rows: float) -> None:
        """Loading what kernels have picked ends a stage, and the statement is then planned anew on every run."""
        weighs = self._request.options.route == "auto" and not self._has_einsum
        if weighs and little_follows(self._request, self._root, picked, rows):
            raise Declined(f"so little follows {picked.title} that DuckDB is as fast; route='always' overrides this")

    def _weigh(self, plan: StatementPlan, replaced: list[r.Block], last: bool) -> None:
        replanned = 0 if self.cacheable else len(self._blocks)
        if not self._has_einsum and (objection := self._scales.objection(plan, replaced, replanned, last)):
            self.declined.append(objection)
            raise Abandoned
