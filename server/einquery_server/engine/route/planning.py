"""Plan a statement block by block, each after the blocks that it reads."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NoReturn

from einquery_server.engine.route.attached import attached_frame, demands_of, reads_attached
from einquery_server.engine.route.choice import little_follows
from einquery_server.engine.route.einsum import einsum_in_sql
from einquery_server.engine.route.history import in_ms
from einquery_server.engine.route.loops import loop_frame
from einquery_server.engine.route.plan import Plan, Stage
from einquery_server.engine.route.request import Request
from einquery_server.engine.route.sources import NoRows, QueryGrid, QueryRows, SameVersions, TableGrid
from einquery_server.engine.route.splice import Splicer, checked_text
from einquery_server.engine.route.statements import BoundStatement
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound import unparse
from einquery_server.frontend.frame import Frame, Lowered
from einquery_server.frontend.given import Fixed
from einquery_server.frontend.parameters.arguments import ARGUMENTS, PLACEHOLDER, PREFIX
from einquery_server.frontend.planner import Planner, is_known
from einquery_server.frontend.sql.duckdb_cost import duckdb_threads
from einquery_server.frontend.sql.limits import block_limits
from einquery_server.frontend.sql.loops.readers import Readers
from einquery_server.frontend.sql.loops.recurrence import lower_recursion
from einquery_server.frontend.sql.lower import Lowering, has_work
from einquery_server.frontend.sql.roles import by_name, find_roles, roles_of
from einquery_server.frontend.sql.rules.gradient_rows import gradient_rows, track_columns
from einquery_server.frontend.sql.rules.scan_grid import scan_grid
from einquery_server.frontend.sql.rules.store_shared import store_shared
from einquery_server.frontend.sql.split_sums import Sum, in_common
from einquery_server.graph.declined import Declined, LeftToDuckDB, NeedsLabels, NoRoom
from einquery_server.graph.variables import Environment
from einquery_server.runtime.steps.search import Nearest, Within
from einquery_server.tensor.load import Role

_ALWAYS_AFFORDABLE = 1 << 20  # cells
# In seconds.
_TOLERABLE_LOSS = 0.02  # by one stage under `auto`, in the hope that the next will gain
_HOPELESS = 10  # even `always` declines what takes this long, if it is also 100 times DuckDB's time
_REPLANNING = 5e-3
_REPLANNING_ATTACHED = 0.1  # its windows already follow the arguments, and its plans take longer to make


class _Abandoned(Exception):
    """The whole statement goes to DuckDB."""


def plan_statement(request: Request, statement: BoundStatement, env: Environment) -> Plan:
    """A plan that serves other arguments and values too, unless one for just these would repay planning every time."""
    rates, planner = request.resources.rates, request.planner(env, generic=not statement.wants_values)
    general = _StatementPlanner(request, statement, planner).plan()
    quick = _REPLANNING_ATTACHED if reads_attached(request, statement) else _REPLANNING
    is_good = general.stage and general.stage.whole and not general.declined and general.seconds(rates) < quick
    searches = general.stage and any(isinstance(step, Nearest | Within) for step in general.stage.program.steps)
    if is_good or searches or not (planner.generic and planner.generalised):
        return general
    exact = _StatementPlanner(request, statement, request.planner(env, generic=False)).plan()
    gain = exact.duckdb_seconds - exact.seconds(rates) - (general.duckdb_seconds - general.seconds(rates))
    does_more = not general.stage or len(exact.declined) < len(general.declined)
    statement.wants_values = exact.stage is not None and (does_more or gain > _REPLANNING + general.seconds(rates) / 2)
    return exact if statement.wants_values else general


class _StatementPlanner:
    def __init__(self, request: Request, statement: BoundStatement, planner: Planner) -> None:
        self._request, self._statement, self._planner = request, statement, planner
        self._blocks, self._root = statement.blocks, statement.blocks[-1]
        self._readers = Counter(read for block in self._blocks for read in block.inputs)
        self._roles = find_roles(self._blocks)
        self._limits = block_limits(self._blocks, self._readers)
        self._weighs = request.options.route == "auto" and not (
            statement.has_own_call or reads_attached(request, statement)
        )
        self._lowered: dict[r.Block, r.Relation | None] = {}  # None where DuckDB runs the block as it was written
        self._rows: dict[r.Block, QueryRows] = {}  # blocks that DuckDB has run
        self._loaded: dict[r.Block, Frame] = {}
        self._tracked: dict[r.Block, Frame] = {}
        self._handed_over: set[r.Block] = set()  # run first, so that planning knows the keys that they compute
        self._declined: list[str] = []
        self._not_array_work: list[str] = []
        self._in_duckdb: dict[r.Block, float] = {}  # its seconds on one thread, for the operators lowered
        self._spent = self._saved = 0.0
        self._sums: tuple[set[Sum], set[Sum]] = set(), set()  # on kernels, and in DuckDB
        self._largest_input = 0
        self._lasting = True
        self._met(0)

    def plan(self) -> Plan:
        try:
            stage = self._last_stage()
        except _Abandoned:
            return self._refusal()
        except RecursionError:
            self._declined.append("it is nested too deeply to plan")
            return self._refusal()
        planner, earlier = self._planner, [rows.stage for rows in self._rows.values()]
        return Plan(
            list(planner.assumptions), stage, self._declined, planner.evaluated, earlier, self._saved, self._lasting
        )

    def _last_stage(self) -> Stage:
        for block in self._blocks:
            if block.needs_kernels or (self._request.options.route != "never" and self._is_promising(block)):
                self._lower(block)
        stage = self._stage(self._root)
        if not (
            self._statement.has_own_call or stage.outputs or any(rows.stage.outputs for rows in self._rows.values())
        ):
            raise _Abandoned
        if self._request.in_user_transaction and not self._statement.has_own_call and self._leaves_a_join():
            self._declined.append("DuckDB would join its result, which is not done inside a transaction")
            raise _Abandoned
        return stage

    def _refusal(self) -> Plan:
        """It holds until a table is written, so that checking it loads nothing."""
        arguments = self._planner.env[ARGUMENTS]
        names = {name for block in r.ancestry(list(self._rows)) for name in PLACEHOLDER.findall(block.sql)}
        assumptions = [
            SameVersions.of(self._request, self._statement.tables),
            *(Fixed(name, arguments[name].sql) for name in names),
            *(variable for variable in self._planner.assumptions if not variable.reads_tables),
        ]
        reasons = self._declined or self._not_array_work[:1] or ["its answer follows from its keys alone"]
        return Plan(assumptions, None, reasons, lasting=self._lasting)

    # The leaves of a block

    def scan(self, scan: r.Scan) -> Frame:
        self._met(self._request.rows(scan.table))
        if self._request.session.attachment(scan.table):
            used = demands_of(self._request, self._statement).used(scan)
            return attached_frame(self._planner, scan.table, scan.columns, scan.types, used)
        source = TableGrid(scan.table, roles_of(scan, self._roles))
        try:
            return scan_grid(self._planner, source, scan.columns, scan.types)
        except Declined:
            self._planner.assumptions[SameVersions.of(self._request, [scan.table])] = None
            raise

    def block(self, block: r.Block) -> Frame:
        if block.tracked and block not in self._tracked:
            self._tracked[block] = track_columns(self._planner, self._frame(block), block)
        return (self._tracked.get(block) or self._frame(block)).renamed()

    def _frame(self, block: r.Block) -> Frame:
        self._lower(block)
        if isinstance(lowered := self._lowered[block], Lowered) and block not in self._handed_over:
            return lowered.frame
        if block.differentiated:
            raise Declined(f"DuckDB would have to compute {block.title}, which a gradient goes through")
        if block.volatile:
            raise Declined(f"{block.title} is volatile or sampled; store it in a table first")
        if block not in self._loaded:
            picked = lowered.frame.rows if isinstance(lowered, Lowered) else None
            if self._weighs and picked and little_follows(self._request, self._root, block, picked):
                raise Declined(f"so little follows {block.title} that DuckDB is as fast; route='always' overrides this")
            source = self.source(block)
            if not (count := self._planner.env[source].table.num_rows):
                self._planner.assume(NoRows(source))
            grid = QueryGrid(source, by_name(block.names, block.types, self._roles.get(block)))
            self._loaded[block] = scan_grid(self._planner, grid, block.names, block.types)
            self._met(count)
        return self._loaded[block]

    def rows(self, relation: r.Relation) -> Frame:
        if (block := self._statement.parts.get(relation)) is None:
            inputs, names = relation.blocks, tuple(map(unparse.column, range(len(relation.types))))
            sql = checked_text(self._request.session.cursor, relation)
            tables = frozenset(part.table for part in relation.walk() if isinstance(part, r.Scan))
            block = r.Block(f"{PREFIX}part_{id(relation)}", "a join", sql, names, relation.types, inputs, tables)
            block.external = any(map(self._request.session.attachment, tables))
            block.volatile = any(read.volatile for read in inputs) or bool(
                {call[0] for call in unparse.fragile_calls_in(relation)} & self._planner.volatile_functions
            )
            block.differentiated = any(read.tracked or read.differentiated for read in inputs)
            self._statement.parts[relation] = block
        self._lowered[block] = None
        return self.block(block)

    def source(self, block: r.Block) -> QueryRows:
        if block not in self._rows:
            if not all(sql_type.portable and not sql_type.collation for sql_type in block.types):
                raise Declined(f"{block.title} has a collation, or a type that does not pass through Arrow; cast it")
            # What is read twice is computed once, as DuckDB computes it: its float sums can differ between runs.
            for needed in r.ancestry([block], self._rows.keys()):
                if needed is block or (
                    self._readers[needed] > 1 and not isinstance(self._lowered.get(needed), Lowered)
                ):
                    self._rows[needed] = self._compute(needed)
        return self._rows[block]

    def _compute(self, block: r.Block) -> QueryRows:
        if self._request.in_user_transaction and not self._statement.has_own_call:
            raise Declined(f"{block.title} must be computed first, which is not done inside a transaction")
        if not all(sql_type.portable for sql_type in block.types):
            raise Declined(f"{block.title} has a type that does not pass through Arrow unchanged; cast it")
        stage, below = self._stage(block), r.ancestry([block])
        if self._weighs and self._spent > self._saved + _TOLERABLE_LOSS:
            self._declined.append(
                f"DuckDB should be quicker, at about {in_ms(self._saved)} against {in_ms(self._spent)}"
            )
            raise _Abandoned
        varies = any(read.external or read.volatile or PLACEHOLDER.search(read.sql) for read in below)
        on_kernels = stage.outputs or any(self._rows[read].kept is None for read in below if read in self._rows)
        self._lasting &= not (self._request.explain and stage.outputs)
        rows = QueryRows(block, stage, None if varies or on_kernels else self._statement.kept)
        self._planner.assume(rows)
        return rows

    def _met(self, rows: int) -> None:
        """Under `auto`, planning may do about as much work on the host as it takes to read the largest input."""
        self._largest_input = max(self._largest_input, rows)
        if self._request.options.route == "auto":
            most = self._request.resources.max_host_cells
            self._planner.max_host_cells = min(max(4 * self._largest_input, _ALWAYS_AFFORDABLE), most)

    # Lowering

    def _is_promising(self, block: r.Block) -> bool:
        if block.relation is None:
            if block.aggregates:
                self._decline(block, Declined(block.unreadable))
            return False
        leaves = [part for part in block.relation.walk() if isinstance(part, r.Leaf)]
        fed_by_kernels = any(isinstance(leaf, r.Input) and self._computed(leaf.block) for leaf in leaves)
        return has_work(block.relation) or (fed_by_kernels and len(leaves) == 1)

    def _computed(self, block: r.Block) -> bool:
        lowered = self._lowered.get(block)
        return isinstance(lowered, Lowered) and lowered.frame.computed and not lowered.frame.has_picked_labels

    def _computes_keys(self, block: r.Block) -> bool:
        if block.differentiated or not isinstance(lowered := self._lowered.get(block), Lowered):
            return False
        columns = zip(lowered.frame.columns, self._roles.get(block, ()), strict=False)
        has_keys = any(role == Role.KEY and not (column.type.is_float or is_known(column)) for column, role in columns)
        return has_keys or lowered.frame.has_picked_labels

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
        if block.gradient:
            rows, loss = map(self.block, block.inputs)
            frame = gradient_rows(self._planner, rows, block.gradient.column, loss)
            return Lowered((), block.types, frame, r.Input((), block.types, block))
        if block.relation is None or (self._request.options.route == "never" and not block.needs_kernels):
            return None
        if isinstance(block.relation, r.Recursion):
            return self._lower_loop(block, block.relation)
        if not (block.aggregates or block.differentiated) and any(
            isinstance(part, r.Union) for part in block.relation.walk()
        ):
            return None  # casting its arms on kernels would only add a hand-over
        reasons: list[Declined] = []
        lowering = Lowering(self._planner, self, reasons.append)
        lowered = lowering.lower(block.relation, self._limits.get(block, {}))
        wants_labels = any(isinstance(reason, NeedsLabels) for reason in reasons)
        if wants_labels and (inputs := set(filter(self._computes_keys, block.inputs)) - self._handed_over):
            self._handed_over |= inputs
            return self._lower_block(block)
        if block.differentiated and not isinstance(lowered, Lowered):
            self._abandon(f"{block.title} is differentiated, so kernels must compute it, but {reasons[0]}")
        if isinstance(lowered, Lowered) and self._readers[block] > 1:
            lowered = replace(lowered, frame=store_shared(lowered.frame))
        self._in_duckdb[block] = lowering.duckdb_seconds
        for reason in reasons if has_work(block.relation) else ():
            self._decline(block, reason)
        return lowered

    def _lower_loop(self, block: r.Block, recursion: r.Recursion) -> Lowered | None:
        if block.differentiated:
            self._abandon(f"a gradient cannot go through {block.title}, which is recursive")
        try:
            recurrence = lower_recursion(self._planner, self, block, recursion, self._roles[recursion])
            frame, self._in_duckdb[block] = loop_frame(self._planner, block, recurrence, Readers(self._blocks, block))
        except Declined as reason:
            self._decline(block, reason)
            return None
        return Lowered((), block.types, frame, recursion)

    def _decline(self, block: r.Block, reason: Declined) -> None:
        reasons = self._not_array_work if isinstance(reason, LeftToDuckDB) else self._declined
        reasons.append(str(reason) if block is self._root else f"{block.title}: {reason}")

    # Stages

    def _stage(self, target: r.Block) -> Stage:
        resources = self._request.resources
        splicer = Splicer(self._request.session.cursor, self._planner, self._lowered, self._rows, self._give_up)
        try:
            stage = splicer.stage(target)
        except NoRoom as reason:
            self._abandon(str(reason))
        self._sums = self._sums[0] | splicer.on_kernels, self._sums[1] | splicer.in_duckdb
        if self._request.options.route != "never" and (table := in_common(*self._sums)):
            self._abandon(
                f"DuckDB must do one of its sums of {table.name}, and so does all, so that equal sums stay equal"
            )
        if not stage.outputs:
            return stage
        threads = duckdb_threads(self._largest_input, resources.settings.duckdb_threads)
        ours, saved = stage.seconds(resources.rates), sum(self._in_duckdb.pop(b, 0) for b in splicer.replaced) / threads
        self._spent, self._saved = self._spent + ours, self._saved + saved
        if self._statement.has_own_call:
            return stage
        if large := next((step for step in stage.program.steps if step.held_bytes > resources.max_bytes), None):
            self._abandon(f"a step would take {large.nbytes:,} bytes, which is more than memory allows")
        if ours > max(_HOPELESS, 100 * saved):
            self._abandon(f"DuckDB should be far quicker, at about {in_ms(saved)} against {in_ms(ours)} on kernels")
        return stage

    def _leaves_a_join(self) -> bool:
        """A join over kernels' rows may be planned otherwise, and meet an error that the statement as written skips."""
        rests = {block: self._lowered.get(block) or block.relation for block in self._blocks}
        return any(
            block.joins if rest is None else any(isinstance(part, r.Join) for part in rest.walk())
            for block, rest in rests.items()
        )

    def _give_up(self, block: r.Block, reason: Declined) -> None:
        self._decline(block, reason)
        if (
            block.einsum or block.gradient or (self._readers[block] > 1 and block.aggregates)
        ):  # its readers must see the same sums
            raise _Abandoned

    def _abandon(self, reason: str) -> NoReturn:
        self._declined.append(reason)
        raise _Abandoned
