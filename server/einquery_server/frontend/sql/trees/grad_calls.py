"""Replace the calls of `grad` in a parse tree by expressions that DuckDB can bind.

`grad(expression, column)` becomes the derivative itself. `grad(loss, column)` becomes a *marker*, which holds the
column and the name of the loss's block, and which `gradient_blocks` finds again in the bound plan.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from einquery_server.database import Session
from einquery_server.database.sql.names import fold
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound.bound_plan import Json, parts_of
from einquery_server.frontend.bound.relations import Block, ancestry
from einquery_server.frontend.parameters.arguments import PREFIX
from einquery_server.frontend.sql.trees.derivatives import arguments, column_path, derivative, filled_in
from einquery_server.graph.declined import Declined

_MARKER = "system.main.pow(CAST(v AS DOUBLE), CAST('{}' AS DOUBLE))"  # were DuckDB to run it, it would raise an error
_USAGE = "write grad(loss, column), where loss names a CTE, or grad(expression, column)"


def calls_grad(session: Session, tree: Json) -> bool:
    return "grad" not in session.user_macros and any(map(_is_grad, parts_of(tree)))


def has_marker(block: Block) -> bool:
    return f"CAST('{PREFIX}" in block.sql


def marked(expr: e.Expr) -> tuple[str, e.Expr] | None:
    """The name of a marker's loss, and its column."""
    if not (isinstance(expr, e.Call) and expr.name == "pow" and isinstance(name := e.uncast(expr.args[1]), e.Constant)):
        return None
    column = expr.args[0].args[0] if isinstance(expr.args[0], e.Cast) else expr.args[0]
    return (name.value, column) if isinstance(name.value, str) and name.value.startswith(PREFIX) else None


def expand_grad(session: Session, node: Json, ctes: Mapping[str, Block | int]) -> list[Block]:
    """Edit a query node in place, but not the queries inside it. Returns the losses that it names."""
    items, losses = node.get("select_list", []), list[Block]()
    aliases = {fold(item["alias"]): item for item in items if item["alias"]}

    def expand(tree: Any, visible: Mapping[str, Json]) -> None:
        for call in list(_calls(tree)):
            if len(args := arguments(call)) != 2 or not column_path(args[1]) or call["filter"] or call["distinct"]:
                raise Declined(_USAGE)
            loss = ctes.get(path[0]) if len(path := column_path(args[0])) == 1 else None
            if isinstance(loss, int):
                raise Declined(f"{path[0]} cannot be planned on its own, and so cannot be a loss")
            if loss is not None:
                losses.append(loss)
                new = filled_in(session, _MARKER.format(loss.name), {"v": args[1]})
            else:
                before = len(losses)
                expand(args[0], visible)
                if len(losses) > before:
                    raise Declined("the gradient of a loss has no derivative")
                _check_not_a_loss(node, args[0], args[1], ctes)
                new = derivative(session, args[0], args[1], visible)
            alias = call["alias"]
            call.clear()
            call.update(new, alias=alias)

    for item in items:
        if not item["alias"] and item["class"] != "STAR" and any(_calls(item)):
            item["alias"] = "grad"
        expand(item, {name: other for name, other in aliases.items() if other is not item})
    expand([value for key, value in node.items() if key not in ("select_list", "cte_map")], aliases)
    return losses


def _check_not_a_loss(node: Json, expression: Json, column: Json, ctes: Mapping[str, Block | int]) -> None:
    """Row by row, `grad(loss.l, v)` and `grad((FROM loss), v)` would be 0, which is never what they are written for."""
    names = {path[-1] for path in map(column_path, parts_of(expression)) if path}
    if column_path(column)[-1] in names:
        return
    for source, in_expression in ((expression, True), (node.get("from_table"), False)):
        for table in (fold(part["table_name"]) for part in parts_of(source) if part.get("type") == "BASE_TABLE"):
            if not isinstance(cte := ctes.get(table), Block) or len(cte.names) > 1:
                continue
            if (in_expression or fold(cte.names[0]) in names) and any(block.aggregates for block in ancestry([cte])):
                raise Declined(f"name a loss by its CTE alone, as in grad({table}, {'.'.join(column_path(column))})")


def _is_grad(part: Json) -> bool:
    return part.get("class") == "FUNCTION" and list(map(fold, part["qualified_name"]["path"])) == ["grad"]


def _calls(tree: Any) -> Iterator[Json]:
    """The outermost calls that are in no inner query."""
    stack = [tree]
    while stack:
        part = stack.pop()
        if isinstance(part, list):
            stack += part
        elif isinstance(part, dict) and _is_grad(part):
            yield part
        elif isinstance(part, dict) and "cte_map" not in part:
            stack += part.values()
