"""Einsum requests, and `einsum(...)` inside SQL."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from einquery import dense as wire
from einquery_server.database import Session, TableName, find, quote
from einquery_server.database.sql.names import fold
from einquery_server.engine.route.attached import attached_frame
from einquery_server.engine.route.plan import Part, Plan, Stage
from einquery_server.engine.route.request import Request
from einquery_server.engine.route.sources import NoRows, QueryGrid, QueryRows, SameMeta, SameVersions, TableGrid
from einquery_server.engine.route.sparse_operands import are_sparse_rows, is_sparse_table
from einquery_server.engine.route.statements import BoundStatement, Statements
from einquery_server.errors import RequestError
from einquery_server.frontend.bound.bound_plan import Unbound, bind
from einquery_server.frontend.bound.relations import Block, EinsumCall
from einquery_server.frontend.bound.types import BIGINT, DOUBLE, SqlType
from einquery_server.frontend.einsum import operands
from einquery_server.frontend.einsum.equation import invalid, parse
from einquery_server.frontend.einsum.lower import Einsum, column_names, lower_einsum
from einquery_server.frontend.einsum.operands import INLINE, Inline, Operand
from einquery_server.frontend.einsum.sparse import of_entries
from einquery_server.frontend.frame import Frame
from einquery_server.frontend.output import GuardTripped, Output
from einquery_server.frontend.parameters.arguments import ARGUMENTS, Arguments
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.scratch import Scratch
from einquery_server.frontend.sql.rules.scan_grid import scan_grid
from einquery_server.graph.declined import Declined, NoRoom
from einquery_server.graph.variables import Variable
from einquery_server.requests import ArrayOperand, EinsumRequest, TableOperand
from einquery_server.tensor.grid import Grid
from einquery_server.tensor.host import Lossy
from einquery_server.tensor.load import Role


@dataclass(eq=False)
class _EinsumPlan(Plan):
    positional: tuple[bool, ...] = ()  # for each axis of the result, whether it came with no labels


def run_einsum(statements: Statements, request: Request, einsum: EinsumRequest) -> wire.Dense:
    """Raises NeedsSession if the request has none, unless a plan can give the answer from resident tensors."""
    settings = request.resources.settings
    specs = [TableOperand(table=spec) if isinstance(spec, str) else spec for spec in einsum.operands]
    if len(specs) > (limit := settings.max_einsum_operands):
        raise RequestError("too_large", f"{len(specs)} operands are more than max_einsum_operands, {limit}", 413)
    if einsum.beta and einsum.into is None:
        raise invalid("beta scales the table named by `into`, and there is none")
    inline = _inline_arrays(specs, settings.max_inline_cells)
    forms = [
        (spec.table, spec.dims and tuple(spec.dims), spec.value)
        if isinstance(spec, TableOperand)
        else (inline[n].array.shape, inline[n].array.dtype, tuple(inline[n].labels))
        for n, spec in enumerate(specs)
    ]
    key = einsum.equation, einsum.into, einsum.align, repr((einsum.alpha, einsum.beta)), *map(repr, forms)
    prepared, binding = statements.prepare(key, 64 * len(specs)), (request.binding_state, request.options.timezone)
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
        assert isinstance(plan, _EinsumPlan) and plan.stage and plan.stage.whole
        dense = plan.stage.run(env, plan.stage.whole.schema.names).answer
    except GuardTripped:
        raise RequestError("overflow", "the result does not fit in int64; give the operands a float type") from None
    except (Declined, Lossy) as reason:
        raise _refusal(reason) from None
    assert isinstance(dense, wire.Dense)
    labels = [column for column in dense.columns if isinstance(column, wire.Labels)]
    keys = [replace(key, positional=flag) for key, flag in zip(labels, plan.positional, strict=False)]
    return replace(dense, columns=(*keys, *dense.columns[len(keys) :]))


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
    tables = {name: find(request.session, name).name for name in names}
    statement.shared = all(request.session.version(table) is not None for table in tables.values())

    def load(compress: bool) -> list[Operand]:
        return [
            _table_operand(request, planner, tables[spec.table], spec.dims, spec.value, compress=compress)
            if isinstance(spec, TableOperand)
            else operands.of_array(planner, number)
            for number, spec in enumerate(specs)
        ]

    def lower(loaded: list[Operand]) -> Einsum:
        equation = parse(einsum.equation, [len(operand.dimensions) for operand in loaded])
        addend = None
        if einsum.into is not None and einsum.beta:
            table, wanted = tables[einsum.into], column_names(equation)[:-1]
            held = {fold(name) for name in _types(request.session, table)}
            dims = list(wanted) if {fold(name) for name in wanted} <= held else None
            addend = einsum.beta, _table_operand(request, planner, table, dims, None)
        if not (abs(einsum.alpha) <= sys.float_info.max and abs(einsum.beta) <= sys.float_info.max):
            raise invalid("alpha and beta must be finite")
        return lower_einsum(planner, equation, loaded, einsum.align, einsum.alpha, addend)

    result = _sparse_or_dense(load, lower)
    output = Output(planner, result.frame, result.names, {len(result.names) - 1: result.dtype})
    stage = Stage([Part("einsum", (), output)], planner.precision)
    planner.require_room(max((step.held_bytes for step in stage.program.steps), default=0) // 8, "a step")
    return _EinsumPlan(list(planner.assumptions), stage, positional=result.positional)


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
    roles = dict.fromkeys(keys, Role.KEY) | {column: Role.VECTOR if held.is_vector else Role.VALUE}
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
    frame = scan_grid(planner, grid, list(types), list(types.values()))
    return (of_entries if compress else operands.of_frame)(
        planner, name, frame, positional, uploaded=bool(meta and meta.dims is not None)
    )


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
