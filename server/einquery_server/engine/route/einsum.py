"""Einsum requests, and `einsum(...)` inside SQL."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from einquery import dense as wire
from einquery_server.database import Session, TableName, find, quote
from einquery_server.engine.route.resources import Request, Resources, planned_bytes
from einquery_server.errors import RequestError
from einquery_server.frontend.declined import Declined, NoRoom
from einquery_server.frontend.einsum import operands
from einquery_server.frontend.einsum.equation import invalid, parse
from einquery_server.frontend.einsum.lower import column_names, lower_einsum
from einquery_server.frontend.einsum.operands import Operand
from einquery_server.frontend.frame import Frame
from einquery_server.frontend.output import Output
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.rules.scan_grid import scan_grid
from einquery_server.frontend.sql.relations import Block, EinsumCall
from einquery_server.frontend.sql.trees.bound_plan import Unbound, bind
from einquery_server.frontend.sql.types import BIGINT, DOUBLE, SqlType
from einquery_server.requests import ArrayOperand, EinsumRequest, Options, TableOperand
from einquery_server.results import Answer, Result
from einquery_server.runtime.run import Program
from einquery_server.stats import Stats
from einquery_server.tensor.host import Lossy
from einquery_server.tensor.load import Role, Tensors
from einquery_server.tensor.source import ArrowSource, Source


@dataclass(frozen=True)
class _Plan:
    output: Output
    program: Program
    positional: tuple[bool, ...]

    def answer(self, resources: Resources, options: Options, stats: Stats, check: Callable[[], None]) -> Answer:
        arrays = resources.run(self.program, options, stats, check)
        try:
            dense = self.output.dense(arrays)
        except Declined:
            raise RequestError("overflow", "the result does not fit in int64; give the operands a float type") from None
        labels = [column for column in dense.columns if isinstance(column, wire.Labels)]
        keys = [wire.Labels(key.axis, key.values, flag) for key, flag in zip(labels, self.positional, strict=True)]
        return Answer(wire.Dense(dense.schema, dense.shape, (*keys, dense.columns[-1]), dense.present))

    def rerun(self, resources: Resources, options: Options, stats: Stats, check: Callable[[], None]) -> Result:
        return Result.of_answer(self.answer(resources, options, stats, check), stats)


def run_einsum(request: Request, einsum: EinsumRequest) -> Answer:
    session, resources = request.session, request.resources
    specs = [TableOperand(table=spec) if isinstance(spec, str) else spec for spec in einsum.operands]
    if len(specs) > resources.settings.max_einsum_operands:
        limit = resources.settings.max_einsum_operands
        raise RequestError("too_large", f"{len(specs)} operands are more than max_einsum_operands, {limit}", 413)
    if einsum.beta and einsum.into is None:
        raise invalid("beta scales the table named by `into`, and there is none")
    names = [spec.table for spec in specs if isinstance(spec, TableOperand)] + [einsum.into or ""] * bool(einsum.beta)
    tables = {name: find(session, name).name for name in names}
    versions = tuple((table, None if session.view_sql(table) else session.version(table)) for table in tables.values())
    cacheable = all(isinstance(spec, TableOperand) for spec in specs) and all(v is not None for _, v in versions)
    key = (einsum.model_dump_json(), versions) if cacheable else None
    request.plan_keys = (key, *versions) if key else ()
    plan: _Plan | None = resources.cache.get(*request.plan_keys) if key else None
    if plan is None:
        try:
            plan = _plan(request, einsum, specs, tables)
        except (Declined, Lossy) as reason:
            raise _refusal(reason) from None
        if key and all(map(resources.cache.holds, versions)):
            resources.cache.put(key, plan, tables.values(), planned_bytes(plan.program.steps))
    if request.explain:
        request.explain_steps(plan.program)
        return Answer(wire.Dense(plan.output.schema, (0,), ()))
    return plan.answer(resources, request.options, request.stats, session.context.check)


def einsum_columns(session: Session, planner: Planner, call: EinsumCall) -> tuple[tuple[str, ...], tuple[SqlType, ...]]:
    """The names and types of `einsum(...)`, from its operands' columns alone."""
    described = [_columns(session, source, None, None) for source in call.operands]
    equation = parse(call.equation, [len(keys) for keys, _ in described])
    uses: dict[str, list[SqlType]] = {}
    for indices, (keys, _) in zip(equation.inputs, described, strict=True):
        for index, sql_type in zip(indices, keys.values(), strict=True):
            uses.setdefault(index, []).append(sql_type)
    try:
        types = [planner.scratch.common_type(uses[g[0]]) if len(g) == 1 else BIGINT for g in equation.groups]
    except Declined as reason:
        raise _refusal(reason) from None
    values = [sql_type for _, value in described for sql_type in value.values()]
    dtype = operands.result_dtype([(DOUBLE if t.id == "DECIMAL" else t).dtype for t in values])
    return column_names(equation), (*types, SqlType.of(dtype))


def einsum_in_sql(request: Request, planner: Planner, call: EinsumCall, rows_of: Callable[[Block], Source]) -> Frame:
    try:
        loaded = [_table_operand(request, planner, source, None, None, rows_of) for source in call.operands]
        # In SQL a 16-bit column is FLOAT, so the result is too.
        loaded = [
            replace(o, dtype=np.dtype(np.float32)) if o.dtype.kind in "fV" and o.dtype.itemsize == 2 else o
            for o in loaded
        ]
        frame = lower_einsum(planner, parse(call.equation, [len(o.dimensions) for o in loaded]), loaded).frame
    except Declined as reason:
        raise _refusal(reason) from None
    types = einsum_columns(request.session, planner, call)[1]
    return replace(frame, columns=tuple(replace(c, type=t) for c, t in zip(frame.columns, types, strict=True)))


def _plan(
    request: Request, einsum: EinsumRequest, specs: list[TableOperand | ArrayOperand], tables: Mapping[str, TableName]
) -> _Plan:
    planner, settings = request.planner(), request.resources.settings
    loaded: list[Operand] = []
    inline = 0
    for number, spec in enumerate(specs):
        if isinstance(spec, TableOperand):
            loaded.append(_table_operand(request, planner, tables[spec.table], spec.dims, spec.value))
            continue
        loaded.append(operands.of_array(planner, f"operand {number}", spec.array, spec.dtype))
        if (inline := inline + math.prod(d.extent for d in loaded[-1].dimensions)) > settings.max_inline_cells:
            message = (
                f"the inline arrays have more cells than max_inline_cells, {settings.max_inline_cells:,}; upload them"
            )
            raise RequestError("too_large", message, 413)
    equation = parse(einsum.equation, [len(operand.dimensions) for operand in loaded])
    addend = None
    if einsum.into is not None and einsum.beta:
        table, wanted = tables[einsum.into], column_names(equation)[:-1]
        held = {name.lower() for name in _types(request.session, table)}
        dims = list(wanted) if {name.lower() for name in wanted} <= held else None
        addend = einsum.beta, _table_operand(request, planner, table, dims, None)
    if not (abs(einsum.alpha) <= sys.float_info.max and abs(einsum.beta) <= sys.float_info.max):
        raise invalid("alpha and beta must be finite")
    result = lower_einsum(planner, equation, loaded, einsum.align, einsum.alpha, addend)
    output = Output(planner, result.frame, result.names, {len(result.names) - 1: result.dtype})
    program = Program(output.steps)
    planner.require_room(max((step.nbytes for step in program.steps), default=0) // 8, "a step")
    return _Plan(output, program, result.positional)


def _table_operand(
    request: Request,
    planner: Planner,
    origin: TableName | Block,
    dims: list[str] | None,
    value: str | None,
    rows_of: Callable[[Block], Source] | None = None,
) -> Operand:
    session = request.session
    keys, values = _columns(session, origin, dims, value)
    types = keys | values
    if not all(sql_type.portable and not sql_type.collation for sql_type in types.values()):
        raise Declined("a column has a collation, or a type that does not pass through Arrow unchanged; cast it")
    roles = dict.fromkeys(keys, Role.KEY) | dict.fromkeys(values, Role.VALUE)
    source: Source | None = None
    if isinstance(origin, Block):
        assert rows_of is not None
        name, source, meta = origin.title, rows_of(origin), None
    else:
        name, meta = origin.name, session.meta(origin)
        if session.view_sql(origin):
            select = f"SELECT {', '.join(map(quote, types))} FROM {origin.sql}"
            source = ArrowSource(name, session.cursor.sql(select).to_arrow_table())
            request.stats.step("sql", "duckdb", computes=name, rows=source.rows)
    positional = meta.positional if meta else {}
    if not (source.rows if source else request.rows(origin)):  # type: ignore[arg-type]
        narrow = meta and meta.element_types.get(next(iter(values)))
        dtype = operands.BFLOAT16 if narrow == "bfloat16" else np.dtype(narrow or next(iter(values.values())).dtype)
        return operands.of_no_rows(name, keys, dtype, positional, planner)
    grid = request.load(Tensors(), source, roles, True) if source else request.load_table(origin, roles, True)  # type: ignore[arg-type]
    frame = scan_grid(planner, grid, list(types), list(types.values()))
    return operands.of_frame(planner, name, frame, positional, uploaded=bool(meta and meta.dims is not None))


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
