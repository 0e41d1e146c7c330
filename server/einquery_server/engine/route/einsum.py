"""Einsum requests, and `einsum(...)` inside SQL."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from einquery import dense as wire
from einquery_server.database import Session, TableName, find, quote
from einquery_server.database.sql.names import fold
from einquery_server.engine.route.attached import attached_frame
from einquery_server.engine.route.plan import Part, Plan, Stage
from einquery_server.engine.route.request import Request
from einquery_server.engine.route.slices import SlicedSum
from einquery_server.engine.route.sources import NoRows, QueryGrid, QueryRows, SameMeta, SameVersions, TableGrid
from einquery_server.engine.route.sparse_operands import are_sparse_rows, is_sparse_table
from einquery_server.engine.route.statements import BoundStatement, Statements
from einquery_server.errors import RequestError
from einquery_server.frontend.bound.bound_plan import Unbound, bind
from einquery_server.frontend.bound.relations import Block, EinsumCall
from einquery_server.frontend.bound.types import BIGINT, DOUBLE, SqlType
from einquery_server.frontend.einsum import operands
from einquery_server.frontend.einsum.equation import invalid, parse
from einquery_server.frontend.einsum.lower import Choices, Einsum, column_names, lower_einsum
from einquery_server.frontend.einsum.network import Cut, Slicing
from einquery_server.frontend.einsum.operands import INLINE, Inline, Operand
from einquery_server.frontend.einsum.sparse import of_entries
from einquery_server.frontend.frame import Frame
from einquery_server.frontend.output import GuardTripped, Output
from einquery_server.frontend.parameters.arguments import ARGUMENTS, Arguments
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.scratch import Scratch
from einquery_server.frontend.sql.rules.scan_grid import scan_grid
from einquery_server.graph.complex_numbers import real_dtype
from einquery_server.graph.declined import Declined, NoRoom
from einquery_server.graph.terms import FLOAT64, Read
from einquery_server.graph.variables import Environment, Variable
from einquery_server.requests import ArrayOperand, EinsumRequest, TableOperand
from einquery_server.stats import summarised
from einquery_server.tensor.adopt import ComputedCells, ComputedPairs
from einquery_server.tensor.grid import Grid
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.host import Lossy
from einquery_server.tensor.load import Role

_MOST_LISTED = 256  # operands. The stats of a larger network have one step for each kind of work
_SLICED_SHARE = 4  # a network is sliced if an intermediate takes more than a device's memory over this


@dataclass(eq=False)
class _EinsumPlan(Plan):
    positional: tuple[bool, ...] = ()  # for each axis of the result, whether it came with no labels
    dtype: np.dtype = FLOAT64
    sliced: Sequence[SlicedSum] = ()

    @cached_property
    def nbytes(self) -> int:
        return super().nbytes + sum(each.nbytes for each in self.sliced)


def run_einsum(statements: Statements, request: Request, einsum: EinsumRequest) -> wire.Dense:
    """Raises NeedsSession if the request has none, unless a plan can give the answer from resident tensors."""
    settings = request.resources.settings
    if (count := len(einsum.operands)) > (limit := settings.max_einsum_operands):
        raise RequestError("too_large", f"{count} operands are more than max_einsum_operands, {limit}", 413)
    if einsum.beta and einsum.into is None:
        raise invalid("beta scales the table named by `into`, and there is none")
    specs = [TableOperand(table=spec) if isinstance(spec, str) else spec for spec in einsum.operands]
    inline = _inline_arrays(specs, settings.max_inline_cells)
    key, binding = _key(einsum, specs, inline), (request.binding_state, request.options.timezone)
    prepared = statements.prepare(key, 64 * count)
    env = request.environment({INLINE: inline, ARGUMENTS: Arguments({}, request.resources.scratch.row)})
    statement = prepared.bound.get(binding) or BoundStatement()
    try:
        plan = statement.find_plan(request, env) if statement.shared or request.session else None
        if plan is None:
            plan, request.stats.planned = _plan(request, request.planner(env), einsum, specs, statement), True
            statement.keep_plan(request, plan)
            if request.binding_state:
                prepared.keep(binding, statement)
                statements.update(prepared)
        assert isinstance(plan, _EinsumPlan)
        dense = _run(plan, request, env, is_listed=count <= _MOST_LISTED)
    except GuardTripped:
        assert isinstance(plan, _EinsumPlan)
        advice = "give a float dtype, or operands of a float type"
        raise RequestError("overflow", f"the result does not fit in {plan.dtype}; {advice}") from None
    except (Declined, Lossy) as reason:
        raise _refusal(reason) from None
    labels = [column for column in dense.columns if isinstance(column, wire.Labels)]
    keys = [replace(key, positional=flag) for key, flag in zip(labels, plan.positional, strict=False)]
    dense = replace(dense, columns=(*keys, *dense.columns[len(keys) :]))
    return _complex_result(dense, plan.dtype) if plan.dtype.kind == "c" else dense


def _key(einsum: EinsumRequest, specs: Sequence[TableOperand | ArrayOperand], inline: Mapping[int, Inline]) -> Hashable:
    """Requests with equal keys can share plans."""
    forms: list[Hashable] = [(array.shape, array.dtype, *labels) for array, labels in inline.values()]
    if len(inline) < len(specs):
        tables = ((n, spec) for n, spec in enumerate(specs) if isinstance(spec, TableOperand))
        forms += [(n, spec.table, None if spec.dims is None else tuple(spec.dims), spec.value) for n, spec in tables]
    order = einsum.optimize if isinstance(einsum.optimize, str) else tuple(map(tuple, einsum.optimize))
    return einsum.equation, einsum.into, einsum.align, repr((einsum.alpha, einsum.beta)), einsum.dtype, order, *forms


def _run(plan: _EinsumPlan, request: Request, env: Environment, is_listed: bool) -> wire.Dense:
    assert plan.stage and plan.stage.whole
    stats = request.stats
    for sliced in plan.sliced:
        sliced.explain(env) if request.explain else env[sliced]
    first, stats.lists_replays = len(stats.steps), is_listed
    dense = plan.stage.run(env, plan.stage.whole.schema.names).answer
    assert isinstance(dense, wire.Dense)
    if not is_listed:
        steps = stats.steps[first:] = summarised(stats.steps[first:])
        if not (request.explain or plan.sliced or any("kernel" in step for step in steps)):
            steps[-1]["op"] = "replay"  # its launches were not listed, so their time has gone to the last step
    return dense


def _complex_result(pairs: wire.Dense, dtype: np.dtype) -> wire.Dense:
    """From the real result, whose last axis holds the two parts."""
    last = len(pairs.schema) - 1
    schema = pairs.schema.set(last, pairs.schema.field(last).with_type(wire.COMPLEX_TYPES[dtype]))
    if not pairs.columns:  # of an explanation
        return replace(pairs, schema=schema)
    (*keys, cells), shape = pairs.columns, pairs.shape[:-1]
    assert isinstance(cells, wire.Cells)
    tensor = cells.tensor if isinstance(cells, ComputedCells) else Tensor.of(cells.values)
    return wire.Dense(schema, shape, (*keys, ComputedPairs(tensor, shape, None)))


def _inline_arrays(specs: Sequence[TableOperand | ArrayOperand], limit: int) -> dict[int, Inline]:
    inline, count = {}, 0
    for number, spec in enumerate(specs):
        if isinstance(spec, ArrayOperand):
            inline[number] = Inline.of(f"operand {number}", spec.array, spec.dtype)
            if (count := count + inline[number].array.size) > limit:
                message = f"the inline arrays have more cells than max_inline_cells, {limit:,}; upload them"
                raise RequestError("too_large", message, 413)
    return inline


def einsum_columns(session: Session, scratch: Scratch, call: EinsumCall) -> tuple[tuple[str, ...], tuple[SqlType, ...]]:
    """The names and types of `einsum(...)`, from its operands' columns alone."""
    described = [_columns(session, source, None, None) for source in call.operands]
    dimensions = [[*keys.values(), *(BIGINT for t in value.values() if t.is_vector)] for keys, value in described]
    equation = parse(call.equation, list(map(len, dimensions)))
    uses: dict[str, list[SqlType]] = {}
    for indices, own in zip(equation.inputs, dimensions, strict=True):
        for index, sql_type in zip(indices, own, strict=True):
            uses.setdefault(index, []).append(sql_type)
    try:
        types = [scratch.common_type(uses[g[0]]) if len(g) == 1 else BIGINT for g in equation.groups]
    except Declined as reason:
        raise _refusal(reason) from None
    values = [sql_type.innermost for _, value in described for sql_type in value.values()]
    if any(sql_type.is_complex for sql_type in values):
        raise invalid("einsum inside SQL takes no complex operand; use an einsum request, with `into`")
    dtype = operands.result_dtype([(DOUBLE if t.id == "DECIMAL" else t).dtype for t in values])
    return column_names(equation), (*types, SqlType.of(dtype))


def einsum_in_sql(request: Request, planner: Planner, call: EinsumCall, rows_of: Callable[[Block], QueryRows]) -> Frame:

    def load(compress: bool) -> list[Operand]:
        loaded = (_table_operand(request, planner, source, None, None, rows_of, compress) for source in call.operands)
        # In SQL a 16-bit column is FLOAT, so the result is too.
        return [
            replace(o, dtype=np.dtype(np.float32)) if o.dtype.kind in "fV" and o.dtype.itemsize == 2 else o
            for o in loaded
        ]

    def lower(loaded: list[Operand]) -> Einsum:
        return lower_einsum(planner, parse(call.equation, [len(o.dimensions) for o in loaded]), loaded)

    try:
        frame = _sparse_or_dense(load, lower).frame
    except Declined as reason:
        raise _refusal(reason) from None
    types = einsum_columns(request.session, planner.scratch, call)[1]
    return replace(frame, columns=tuple(replace(c, type=t) for c, t in zip(frame.columns, types, strict=True)))


def _plan(
    request: Request,
    planner: Planner,
    einsum: EinsumRequest,
    specs: Sequence[TableOperand | ArrayOperand],
    statement: BoundStatement,
) -> Plan:
    names = [spec.table for spec in specs if isinstance(spec, TableOperand)] + [einsum.into or ""] * bool(einsum.beta)
    tables = {name: find(request.session, name).name for name in dict.fromkeys(names)}
    statement.shared = all(request.session.version(table) is not None for table in tables.values())

    dtype = None if einsum.dtype is None else operands.named_dtype("the result", einsum.dtype)
    resources, sliced = request.resources, list[SlicedSum]()
    room = min(resources.max_bytes, *(device.budget for device in resources.devices.working)) // _SLICED_SHARE

    def in_slices(one_slice: Read, cuts: Sequence[Cut]) -> SlicedSum:
        sliced.append(SlicedSum(one_slice, cuts, planner.check))
        return sliced[-1]

    def operand(number: int, compress: bool) -> Operand:
        planner.check()
        if isinstance(spec := specs[number], TableOperand):
            return _table_operand(request, planner, tables[spec.table], spec.dims, spec.value, compress=compress)
        return operands.of_array(planner, number)

    def load(compress: bool) -> list[Operand]:
        return [operand(number, compress) for number in range(len(specs))]

    def lower(loaded: list[Operand]) -> Einsum:
        equation = parse(einsum.equation, [len(operand.dimensions) for operand in loaded])
        addend = None
        if einsum.into is not None and einsum.beta:
            table, wanted = tables[einsum.into], column_names(equation)[:-1]
            held = {fold(name) for name in _types(request.session, table)}
            dims = list(wanted) if {fold(name) for name in wanted} <= held else None
            addend = _table_operand(request, planner, table, dims, None)
        if not (abs(einsum.alpha) <= sys.float_info.max and abs(einsum.beta) <= sys.float_info.max):
            raise invalid("alpha and beta must be finite")
        is_streamed = any(map(request.attached, tables.values()))  # in blocks, as its chunks are read
        slicing = None if is_streamed else Slicing(room, in_slices)
        choices = Choices(einsum.align, einsum.alpha, einsum.beta, addend, dtype, einsum.optimize, slicing)
        return lower_einsum(planner, equation, loaded, choices)

    result = _sparse_or_dense(load, lower)
    output = Output(planner, result.frame, result.names, {len(result.names) - 1: real_dtype(result.dtype)})
    stage = Stage([Part("einsum", (), output)], planner.precision, check=planner.check)
    planner.require_room(max((step.held_bytes for step in stage.program.steps), default=0) // 8, "a step")
    return _EinsumPlan(
        list(planner.assumptions), stage, positional=result.positional, dtype=result.dtype, sliced=sliced
    )


def _sparse_or_dense(load: Callable[[bool], list[Operand]], lower: Callable[[list[Operand]], Einsum]) -> Einsum:
    """Sparse tables stay compressed if the contraction allows it, and are otherwise laid out as grids, if those fit."""
    loaded = load(True)
    try:
        return lower(loaded)
    except Declined:
        if not any(dimension.entries for operand in loaded for dimension in operand.dimensions):
            raise
        return lower(load(False))


def _table_operand(
    request: Request,
    planner: Planner,
    origin: TableName | Block,
    dims: list[str] | None,
    value: str | None,
    rows_of: Callable[[Block], QueryRows] | None = None,
    compress: bool = False,
) -> Operand:
    session = request.session
    keys, values = _columns(session, origin, dims, value)
    types = keys | values
    if not all(sql_type.portable and not sql_type.collation for sql_type in types.values()):
        raise Declined("a column has a collation, or a type that does not pass through Arrow unchanged; cast it")
    ((column, held),) = values.items()
    roles = dict.fromkeys(keys, Role.KEY) | {column: Role.VECTOR if held.is_vector or held.is_complex else Role.VALUE}
    compress = compress and not held.is_complex
    source: QueryRows | None
    if isinstance(origin, Block):
        assert rows_of is not None
        name, source, meta = origin.title, rows_of(origin), None
    else:
        name, source, meta = (
            origin.name,
            _view_rows(origin, types) if session.view_sql(origin) else None,
            session.meta(origin),
        )
        planner.assume(SameMeta(origin, meta))
    positional = meta.positional if meta else {}
    if isinstance(origin, TableName) and (attached := request.attached(origin)):
        if not attached.labels.keys() >= keys.keys():
            raise Declined(f"the dims of {name}, which is attached, must be among its axes")
        if held.is_complex:
            raise Declined(f"{name} is attached, and complex; copy it into a stored table")
        frame = attached_frame(planner, origin, list(types), list(types.values()), types)
        return operands.of_frame(planner, name, frame, attached.positional, uploaded=True)
    grid: Variable[Grid] | None = None
    if source is not None:
        rows = planner.assume(source).table
        compress = compress and are_sparse_rows(rows, list(keys))
        grid = QueryGrid(source, roles, not compress) if len(rows) else planner.assume(NoRows(source))
    elif isinstance(origin, TableName) and request.rows(origin):
        compress = compress and is_sparse_table(request, origin, list(keys), positional)
        grid = TableGrid(origin, roles, not compress)
    elif isinstance(origin, TableName):
        planner.assumptions[SameVersions.of(request, [origin])] = None
    if grid is None:
        narrow = meta and meta.element_types.get(column)
        if held.is_vector:
            keys, positional = {**keys, column: BIGINT}, {**positional, column: held.length or 0}
        dtype = operands.BFLOAT16 if narrow == "bfloat16" else np.dtype(narrow or held.innermost.dtype)
        return operands.of_no_rows(name, keys, dtype, positional, planner)
    cell_type = SqlType.of(real_dtype(held.dtype)).listed(2) if held.is_complex else held
    frame = scan_grid(planner, grid, list(types), [*keys.values(), cell_type])
    uploaded = bool(meta and meta.dims is not None)
    operand = (of_entries if compress else operands.of_frame)(planner, name, frame, positional, uploaded)
    return operands.of_pairs(operand) if held.is_complex else operand


def _view_rows(view: TableName, types: Mapping[str, SqlType]) -> QueryRows:
    sql = f"SELECT {', '.join(map(quote, types))} FROM {view.sql}"
    return QueryRows(
        Block("", view.name, sql, tuple(types), tuple(types.values()), ()), Stage((), "full", (), sql), None
    )


def _columns(
    session: Session, origin: TableName | Block, dims: list[str] | None, value: str | None
) -> tuple[dict[str, SqlType], dict[str, SqlType]]:
    """An operand's dimensions, and its one value column, with their types."""
    if isinstance(origin, Block):
        name, types, declared = origin.title, dict(zip(origin.names, origin.types, strict=True)), None
    else:
        meta = session.meta(origin)
        name, types, declared = (
            origin.name,
            _types(session, origin),
            meta.primary_key or None if meta.dims is None else meta.dims,
        )
    keys, value = operands.value_column(name, types, declared if dims is None else dims, value)
    return {key: types[key] for key in keys}, {value: types[value]}


def _types(session: Session, table: TableName) -> dict[str, SqlType]:
    try:
        bound = bind(session.cursor, f"SELECT * FROM {table.sql}", {})
    except Unbound as error:
        raise invalid(f"einsum cannot read {table.name}: {error}") from None
    return dict(zip(bound.names, bound.types, strict=True))


def _refusal(reason: Exception) -> RequestError:
    if isinstance(reason, NoRoom):
        return RequestError("too_large", f"{reason} (max_dense_bytes, host_memory)", 413)
    return invalid(str(reason))
