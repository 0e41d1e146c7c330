"""Bound trees back to SQL, for the parts that DuckDB is to run. Column n of every relation is called cn."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal

from einquery_server.database import literal, quote
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.types import SqlType
from einquery_server.graph.declined import Declined

Namer = Callable[[int], str]
ARITHMETIC = frozenset(("+", "-", "*", "/", "//", "%"))
_JOINS = {"INNER": "INNER", "LEFT": "LEFT", "RIGHT": "RIGHT", "FULL": "FULL", "OUTER": "FULL"}


def column(index: int) -> str:
    return f"c{index}"


def typed(text: str, sql_type: SqlType) -> str:
    collation = f" COLLATE {'.'.join(map(quote, sql_type.collation.split('.')))}" if sql_type.collation else ""
    return f"CAST({text} AS {sql_type.sql}){collation}"


def typed_select(source: str, types: Sequence[SqlType]) -> str:
    """The columns c0, c1, ... of something that has been through Arrow, with their SQL types restored."""
    return f"SELECT {_aliased(typed(column(n), t) for n, t in enumerate(types))} FROM {source}"


def null_row(names: Iterable[str], types: Iterable[SqlType]) -> str:
    return "SELECT " + ", ".join(f"{typed('NULL', t)} AS {quote(name)}" for name, t in zip(names, types, strict=True))


def expression(expr: e.Expr, name: Namer = column) -> str:
    args = [expression(arg, name) for arg in expr.args]
    match expr:
        case e.Ref():
            return name(expr.index)
        case e.Constant():
            return _constant(expr)
        case e.Parameter():
            return f"CAST(${expr.name} AS {expr.type.sql})"
        case e.Verbatim():
            return f"CAST(({expr.sql}) AS {expr.type.sql})"
        case e.Cast() if isinstance(expr.args[0], e.Constant) and expr.args[0].value is None:
            return f"CAST(NULL AS {expr.type.sql})"
        case e.Cast():
            return f"{'TRY_CAST' if expr.lenient else 'CAST'}({args[0]} AS {expr.type.sql})"
        case e.Form():
            return _form(expr.name, args)
        case e.AggregateCall():
            return _aggregate(expr, args, name)
        case e.Call():
            return _call(expr, args)
    raise TypeError(expr)


def _constant(constant: e.Constant) -> str:
    value = constant.value
    if value is None:
        return "NULL" if constant.type.id == "NULL" else f"CAST(NULL AS {constant.type.sql})"
    if constant.type.id == "DECIMAL":
        digits = Decimal(value).as_tuple()
        value = format(Decimal((digits.sign, digits.digits, -constant.type.scale)), "f")
    return f"CAST({literal(str(value))} AS {constant.type.sql})"


def _form(form: str, args: list[str]) -> str:
    match form:
        case "CASE":
            arms = " ".join(f"WHEN {when} THEN {then}" for when, then in zip(args[:-1:2], args[1::2], strict=True))
            return f"CASE {arms} ELSE {args[-1]} END"
        case "COALESCE" | "TRY" | "UNNEST":
            return f"{form}({', '.join(args)})"
        case "IN" | "NOT IN":
            return f"({args[0]} {form} ({', '.join(args[1:])}))"
        case "NOT":
            return f"(NOT {args[0]})"
        case "IS NULL" | "IS NOT NULL":
            return f"({args[0]} {form})"
    return f"({f' {form} '.join(args)})"


def _call(call: e.Call, args: list[str]) -> str:
    if call.name == "struct_pack":
        args = [f"{field} := {arg}" for field, arg in zip(call.type.fields, args, strict=True)]
    text = f"system.main.{quote(call.name)}({', '.join(args)})"
    # Binding a decimal operator a second time widens it a second time.
    return f"CAST({text} AS {call.type.sql})" if call.type.id == "DECIMAL" and call.name in ARITHMETIC else text


def _aggregate(call: e.AggregateCall, args: list[str], name: Namer) -> str:
    inside = f"{'DISTINCT ' if call.distinct else ''}{', '.join(args)}{_order_by(call.order, name)}"
    if isinstance(call, e.WindowCall) and call.ignore_nulls:
        inside += " IGNORE NULLS"
    text = f"system.main.{quote(call.name)}({inside})"
    if call.filter:
        text += f" FILTER (WHERE {expression(call.filter, name)})"
    if not isinstance(call, e.WindowCall):
        return text
    partition = f"PARTITION BY {_listed(call.partition, name)}" if call.partition else ""
    start, end = (
        f"{expression(offset, name) if offset else ''} {edge}" for offset, edge in (call.frame.start, call.frame.end)
    )
    frame = f"{call.frame.unit} BETWEEN {start} AND {end} {call.frame.exclude}"
    return f"{text} OVER ({partition}{_order_by(call.window_order, name)} {frame})"


def _order_by(order: Sequence[e.Ordering], name: Namer = column) -> str:
    terms = [
        f"{expression(o.key, name)} {'DESC' if o.descending else 'ASC'} NULLS {'FIRST' if o.nulls_first else 'LAST'}"
        for o in order
    ]
    return f" ORDER BY {', '.join(terms)}" if terms else ""


def _listed(exprs: Iterable[e.Expr], name: Namer = column) -> str:
    return ", ".join(expression(expr, name) for expr in exprs)


def _aliased(texts: Iterable[str]) -> str:
    return ", ".join(f"{text} AS {column(n)}" for n, text in enumerate(texts))


def _inner(index: int) -> str:
    return f"t.{column(index)}"


def relation(rel: r.Relation) -> str:
    """A SELECT that gives the relation's rows."""
    inputs = [relation(child) for child in rel.inputs]
    source = f"({inputs[0]}) t" if inputs else ""
    passed = [_inner(n) for n in range(len(rel.inputs[0].types))] if inputs else []
    computed = [] if isinstance(rel, r.Join) else [expression(expr, _inner) for expr in rel.expressions]
    match rel:
        case r.Scan():
            return f"SELECT {_aliased(f't.{quote(name)}' for name in rel.columns)} FROM {rel.table.sql} t"
        case r.Range():
            return f"SELECT * FROM system.main.range({rel.values.start}, {rel.values.stop}, {rel.values.step}) t(c0)"
        case r.Input():
            return f"SELECT * FROM {rel.block.name} t({', '.join(map(column, range(len(rel.types))))})"
        case r.Named():
            return typed_select(quote(rel.name), rel.types)
        case r.With():
            return f"WITH {quote(rel.name)} AS MATERIALIZED ({inputs[0]}) SELECT * FROM ({inputs[1]}) t"
        case r.Project():
            return f"SELECT {_aliased(computed)} FROM {source}"
        case r.Extend():
            return f"SELECT {_aliased(passed + computed)} FROM {source}"
        case r.Filter():
            return f"SELECT * FROM {source} WHERE {' AND '.join(computed) or 'true'}"
        case r.Rollup():
            if len(set(rel.keys)) < len(rel.keys):  # written out, they would be one key
                raise Declined("its grouping sets have the same key under two names; use one")
            lists = {numbers: f"({', '.join(computed[n] for n in numbers)})" for numbers in rel.sets + rel.groupings}
            outputs = _aliased([*computed, *(f"GROUPING{lists[numbers]}" for numbers in rel.groupings)])
            sets = ", ".join(lists[numbers] for numbers in rel.sets)
            return f"SELECT {outputs} FROM {source} GROUP BY GROUPING SETS ({sets})"
        case r.Union():
            return " UNION ALL ".join(f"({arm})" for arm in inputs)
        case r.Aggregate():
            keys = ", ".join(str(n + 1) for n in range(len(rel.keys)))
            return f"SELECT {_aliased(computed)} FROM {source} GROUP BY {keys or '()'}"
        case r.Order():
            return f"SELECT * FROM {source}{_order_by(rel.order, _inner)}"
        case r.Distinct():
            return f"SELECT DISTINCT ON ({_listed(rel.keys, _inner)}) * FROM {source}{_order_by(rel.order, _inner)}"
        case r.Limit():
            count = f"{rel.percent!r}%" if rel.percent is not None else expression(rel.count) if rel.count else "ALL"
            rows = inputs[0] if isinstance(rel.inputs[0], r.Order) else f"SELECT * FROM {source}"
            return f"{rows} LIMIT {count} OFFSET {expression(rel.offset)}"
        case r.Join():
            return _join(rel, inputs[0], inputs[1])
    raise TypeError(rel)


def _join(join: r.Join, left: str, right: str) -> str:
    width = len(join.inputs[0].types)

    def name(index: int) -> str:
        return f"l.{column(index)}" if index < width else f"r.{column(index - width)}"

    on = " AND ".join(expression(condition, name) for condition in join.conditions) or "true"
    if join.kind in ("SEMI", "ANTI"):
        return f"SELECT * FROM ({left}) l {join.kind} JOIN ({right}) r ON {on}"
    if join.kind in _JOINS:
        outputs = _aliased(map(name, range(len(join.types))))
        return f"SELECT {outputs} FROM ({left}) l {_JOINS[join.kind]} JOIN ({right}) r ON {on}"
    if join.kind == "SINGLE":
        added = (f"(SELECT {name(n)} FROM ({right}) r WHERE {on})" for n in range(width, len(join.types)))
        return f"SELECT {_aliased([*map(name, range(width)), *added])} FROM ({left}) l"
    forms = [condition.name if isinstance(condition, e.Form) else "" for condition in join.conditions]
    if join.kind == "MARK" and set(forms) == {"IS NOT DISTINCT FROM"}:
        mark = f"EXISTS (SELECT 1 FROM ({right}) r WHERE {on})"
    elif join.kind == "MARK" and len(forms) == 1 and forms[0] in e.COMPARISONS[:6]:
        outer, inner = (expression(arg, name) for arg in join.conditions[0].args)
        mark = f"({outer} {forms[0]} ANY (SELECT {inner} FROM ({right}) r))"
    else:
        raise Declined("a correlated subquery stands in the same SELECT; move the aggregate into a CTE of its own")
    return f"SELECT l.*, {mark} AS {column(width)} FROM ({left}) l"


def fragile_calls(exprs: Iterable[e.Expr]) -> set[tuple[object, ...]]:
    """The signatures of the calls that might bind differently when written out, for comparing with a second binding."""
    return {
        (part.name, tuple(arg.type for arg in part.args), part.type, part.bound)
        for expr in exprs
        for part in e.walk(expr)
        if isinstance(part, e.Call) and not (part.name in ARITHMETIC and part.type.is_numeric)
        if part.name != "error"  # it gives no value, whatever type a scalar subquery lends it
    }


def fragile_calls_in(rel: r.Relation | None) -> set[tuple[object, ...]]:
    return fragile_calls(expr for part in rel.walk() for expr in part.expressions) if rel else set()
