"""Which of a query's columns are still in the units of the stored column whose name they have.

It is dimensional analysis of the parse tree. Units are products of powers of the stored columns' own. A constant
factor, or a function that is not known here, is a unit of its own, which only dividing by the same thing removes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from einquery_server.database.sql.names import fold, words
from einquery_server.frontend.bound.bound_plan import Json, parts_of

Units = Mapping[str, float]
Columns = dict[str, Units]  # those that a relation computes. Any other is taken to be stored

_OF_FIRST = words(
    """avg mean favg sum fsum kahan_sum min max median mad mode quantile quantile_cont quantile_disc approx_quantile
    reservoir_quantile stddev stddev_pop stddev_samp sem any_value arbitrary first last arg_min arg_max argmin argmax
    arg_min_null arg_max_null min_by max_by weighted_avg wavg geomean lag lead first_value last_value nth_value fill abs
    round round_even floor ceil ceiling trunc nullif"""
)
_OF_ALL = words("greatest least ifnull coalesce")
_POWERS = {"sqrt": 0.5, "count": 0.0, "count_star": 0.0, "variance": 2.0, "var_pop": 2.0, "var_samp": 2.0}
_UNKNOWN: Units = {"?": 1}


def changed_units(query: Json, view: Callable[[str], Json | None]) -> set[str]:
    """The folded names of the columns whose units may not be their namesakes'. `view` parses one, if it exists."""
    return {name for name, units in _Analysis(view).select(query, {}).items() if units != {name: 1}}


class _Analysis:
    def __init__(self, view: Callable[[str], Json | None]) -> None:
        self._view = view
        self._views: dict[str, Columns] = {}

    def select(self, node: Json, ctes: Mapping[str, Columns]) -> Columns:
        ctes = dict(ctes)
        for cte in node.get("cte_map", {}).get("map", ()):
            ctes[fold(cte["key"])] = _renamed(self.select(cte["value"]["query_node"], ctes), cte["value"]["aliases"])
        if "select_list" not in node:
            arms = node.get("children") or [node[side] for side in ("left", "right") if side in node]
            return _merged(self.select(arm, ctes) for arm in arms)
        tables, columns = self._tables(node["from_table"], ctes), Columns()
        for item in node["select_list"]:
            scope = {**tables, "": columns | tables[""]}
            if item["class"] == "STAR":
                columns |= tables.get(fold(item.get("relation_name", "")), {})
                columns |= {fold(pair["key"]): self._of(pair["value"], scope, ctes) for pair in item["replace_list"]}
                columns |= {fold(pair["value"]): _UNKNOWN for pair in item.get("rename_list", ())}
            else:
                name = fold(item["alias"] or item.get("column_names", [f"#{len(columns)}"])[-1])
                columns[name] = self._of(item, scope, ctes)
        return columns

    def _tables(self, source: Json, ctes: Mapping[str, Columns]) -> dict[str, Columns]:
        """The columns of each table of a FROM clause, and under "" those of all."""
        if source["type"] == "JOIN":
            left, right = (self._tables(source[side], ctes) for side in ("left", "right"))
            return left | right | {"": _merged([left[""], right[""]])}
        name = fold(source.get("table_name", ""))
        if source["type"] == "SUBQUERY":
            columns = self.select(source["subquery"]["node"], ctes)
        elif name in ctes:
            columns = ctes[name]
        else:
            if name not in self._views:
                self._views[name] = {}
                self._views[name] = self.select(tree, {}) if (tree := self._view(name)) else {}
            columns = self._views[name]
        columns = _renamed(columns, source.get("column_name_alias", ()))
        return {fold(source.get("alias") or name): columns, "": columns}

    def _of(self, expr: Json, tables: Mapping[str, Columns], ctes: Mapping[str, Columns]) -> Units:
        def alike(parts: Iterable[Json]) -> Units:
            """A constant that stands in for a value is taken to be in its units."""
            found = [self._of(part, tables, ctes) for part in parts if not _is_constant(part)]
            return found[0] if found and all(units == found[0] for units in found) else _opaque(expr)

        name = fold(expr.get("function_name", "coalesce" if expr["type"] == "OPERATOR_COALESCE" else ""))
        args = [argument["expression"] for argument in expr.get("arguments", ())] or expr.get("children", [])
        match expr["class"]:
            case "COLUMN_REF":
                *_, table, column = map(fold, ["", *expr["column_names"]])
                return tables.get(table, {}).get(column, {column: 1})
            case "CAST":
                return self._of(expr["child"], tables, ctes)
            case "CASE":
                return alike([*(check["then_expr"] for check in expr["case_checks"]), expr["else_expr"]])
            case "SUBQUERY" if expr["subquery_type"] == "SCALAR":
                return next(iter(self.select(expr["subquery"]["node"], ctes).values()), _UNKNOWN)
        if name in _OF_FIRST:  # or, after WITHIN GROUP, of what it orders by
            ordered = [order["expression"] for order in (expr.get("order_bys") or {}).get("orders", ())]
            return alike(ordered if ordered and all(map(_is_constant, args)) else args[:1])
        if name in _OF_ALL or (name in ("+", "-") and not any(map(_is_constant, args))):
            return alike(args)
        if name in ("*", "/") and len(args) == 2:
            return _product(
                zip((self._of(arg, tables, ctes) for arg in args), (1, -1 if name == "/" else 1), strict=True)
            )
        is_square = name in ("pow", "power", "**", "^") and args[-1].get("literal", {}).get("text") == "2"
        if is_square or name in _POWERS:
            return _product((self._of(arg, tables, ctes), _POWERS.get(name, 2)) for arg in args[:1])
        return _opaque(expr)


def _is_constant(expr: Json) -> bool:
    return not any(part.get("class") in ("COLUMN_REF", "STAR", "SUBQUERY") for part in parts_of(expr))


def _opaque(expr: Json) -> Units:
    spelled: list[Any] = [part.get(key) for part in parts_of(expr) for key in ("function_name", "column_names", "text")]
    return {repr(spelled): 1}


def _product(factors: Iterable[tuple[Units, float]]) -> Units:
    powers: dict[str, float] = {}
    for units, exponent in factors:
        for unit, power in units.items():
            powers[unit] = powers.get(unit, 0) + power * exponent
    return {unit: power for unit, power in powers.items() if power}


def _merged(relations: Iterable[Columns]) -> Columns:
    merged: Columns = {}
    for columns in relations:
        merged |= {name: units if merged.get(name, units) == units else _UNKNOWN for name, units in columns.items()}
    return merged


def _renamed(columns: Columns, names: Sequence[str]) -> Columns:
    """By position, which holds unless a `*` has passed on stored columns."""
    own = [*columns.values(), *[_UNKNOWN] * len(names)]
    return dict([*columns.items()][len(names) :]) | dict(zip(map(fold, names), own, strict=False))
