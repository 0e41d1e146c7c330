"""`grad(expression, column)`: the derivative of a parse tree, as a parse tree that DuckDB or kernels can run."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from einquery_server.database import Session
from einquery_server.database.sql.names import fold, words
from einquery_server.frontend.bound.bound_plan import Json, parts_of
from einquery_server.frontend.sql.trees.syntax import parse
from einquery_server.graph.declined import Declined

_POWER = "CASE WHEN {1} = 0 THEN 0 ELSE {1} * pow({0}, {1} - 1) END", "CASE WHEN {y} = 0 THEN 0 ELSE {y} * ln({0}) END"
# The names of a function, and its slope by each argument. {0} and {1} are the arguments, and {y} is the result.
_RULES = [
    ("+ add", "1"),
    ("+ add", "1", "1"),
    ("- subtract", "-1"),
    ("- subtract", "1", "-1"),
    ("* multiply", "{1}", "{0}"),
    ("/", "1 / {1}", "-{y} / {1}"),
    ("% mod fmod", "1", "({y} - {0}) / {1}"),
    ("pow power ** ^", *_POWER),
    ("abs @", "sign({0})"),
    ("sqrt", "0.5 / {y}"),
    ("cbrt", "1 / (3 * {y} * {y})"),
    ("exp", "{y}"),
    ("ln", "1 / {0}"),
    ("log log10", "1 / ({0} * ln(10))"),
    ("log2", "1 / ({0} * ln(2))"),
    ("log", "-{y} / ({0} * ln({0}))", "1 / ({1} * ln({0}))"),
    ("radians", "radians(1)"),
    ("degrees", "degrees(1)"),
    ("sin", "cos({0})"),
    ("cos", "-sin({0})"),
    ("tan", "1 + {y} * {y}"),
    ("cot", "-1 - {y} * {y}"),
    ("asin", "1 / sqrt(1 - {0} * {0})"),
    ("acos", "-1 / sqrt(1 - {0} * {0})"),
    ("atan", "1 / (1 + {0} * {0})"),
    ("atan2", "{1} / ({0} * {0} + {1} * {1})", "-{0} / ({0} * {0} + {1} * {1})"),
    ("sinh", "cosh({0})"),
    ("cosh", "sinh({0})"),
    ("tanh", "1 - {y} * {y}"),
    ("asinh", "1 / cosh({y})"),
    ("acosh", "1 / sinh({y})"),
    ("atanh", "1 / (1 - {0} * {0})"),
]
_SLOPES = {
    (name, len(slopes)): [re.sub(r"\b(?=[a-z]+\()", "system.main.", slope) for slope in slopes]
    for names, *slopes in _RULES
    for name in names.split()
}
_STEPS = words("floor ceil ceiling trunc round even sign signbit isnan isinf isfinite")
_TESTS = ("COMPARE_", "CONJUNCTION_", "OPERATOR_NOT", "OPERATOR_IS_")
_RANDOM = words("random nextval uuid gen_random_uuid uuidv4 uuidv7")
_ZERO, _ONE = "CAST(0 AS DOUBLE)", "CAST(1 AS DOUBLE)"
_MACROS = """SELECT parameters, macro_definition FROM system.main.duckdb_functions()
WHERE function_type = 'macro' AND system.main.lower(function_name) = ? AND internal = ?"""


def arguments(call: Json) -> list[Json]:
    return [argument["expression"] for argument in call["arguments"]]


def column_path(tree: Json) -> tuple[str, ...]:
    """Empty unless the tree is a column's name."""
    return tuple(map(fold, tree.get("column_names", ())))


def filled_in(session: Session, sql: str, parts: Mapping[str, Json]) -> Json:
    """An expression's tree, with a copy of one of the parts in the place of each column that is named for it."""

    def copied(tree: Any, given: Mapping[str, Json]) -> Any:
        if isinstance(tree, list):
            return [copied(item, given) for item in tree]
        if not isinstance(tree, dict):
            return tree
        if part := given.get(".".join(column_path(tree))):
            return copied(part, {}) | {"alias": ""}
        return {key: copied(value, given) for key, value in tree.items()}

    return copied(parse(session.cursor, f"SELECT {sql}")["select_list"][0], parts)  # type: ignore[no-any-return]


def derivative(session: Session, expression: Json, column: Json, aliases: Mapping[str, Json]) -> Json:
    """It is a DOUBLE, and NULL where the expression is. `aliases` are those that the SELECT around it defines."""
    writer = _Writer(session, column_path(column), aliases)
    slope = writer.slope(expression) or f"CASE WHEN {writer.named(column)} IS NULL THEN {_ZERO} ELSE {_ZERO} END"
    return filled_in(session, f"CASE WHEN {writer.number(expression)} IS NOT NULL THEN {slope} END", writer.parts)


class _Writer:
    """Writes a derivative as SQL, in which made-up column names stand for parts of the expression."""

    def __init__(self, session: Session, column: tuple[str, ...], aliases: Mapping[str, Json]) -> None:
        self._session, self._column, self._aliases = session, column, aliases
        self.parts: dict[str, Json] = {}

    def named(self, tree: Json) -> str:
        if drawn := _RANDOM & {fold(part.get("function_name", "")) for part in parts_of(tree)}:
            raise Declined(f"its derivative would call {min(drawn)}() again; store those values in a table first")
        self.parts[name := f"part{len(self.parts)}"] = tree
        return name

    def number(self, tree: Json) -> str:
        return f"CAST({self.named(tree)} AS DOUBLE)"

    def slope(self, tree: Json) -> str | None:
        """None stands for 0."""
        if not self._reads_column(tree, self._aliases) or tree["type"].startswith(_TESTS):
            return None
        match tree["type"]:
            case "COLUMN_REF" if column_path(tree) == self._column:
                return _ONE
            case "COLUMN_REF":
                raise Declined(
                    f"{'.'.join(column_path(tree))} may stand for {'.'.join(self._column)} or for something computed "
                    "from it; write aliases out, and name each column with its table"
                )
            case "OPERATOR_CAST":
                slope, target = self.slope(tree["child"]), tree["type_expr"]["type_name"]
                if slope and target.upper() not in ("DOUBLE", "FLOAT"):
                    raise Declined(f"a cast to {target} has no derivative")
                return slope
            case "CASE_EXPR":
                arms = [(self.named(check["when_expr"]), check["then_expr"]) for check in tree["case_checks"]]
                return self._chosen(arms, tree["else_expr"])
            case "OPERATOR_COALESCE":
                *firsts, last = tree["children"]
                return self._chosen([(f"{self.named(arm)} IS NOT NULL", arm) for arm in firsts], last)
            case "FUNCTION":
                return self._of_call(tree)
        what = f"the window {tree['function_name']}" if "function_name" in tree else f"a {tree['class'].lower()}"
        raise Declined(f"{what} has no derivative row by row")

    def _reads_column(self, tree: Json, aliases: Mapping[str, Json]) -> bool:
        """False only if it surely does not."""
        for part in parts_of(tree):
            path = column_path(part) or tuple(map(fold, part.get("qualified_name", {}).get("path", ())[:-1]))
            shorter = min(len(path), len(self._column))
            if (path and path[-shorter:] == self._column[-shorter:]) or part.get("type") == "POSITIONAL_REFERENCE":
                return True
            others = {name: value for name, value in aliases.items() if (name,) != path}
            if part.get("type") == "STAR" or (others != aliases and self._reads_column(aliases[path[0]], others)):
                return True
        return False

    def _chosen(self, arms: list[tuple[str, Json]], otherwise: Json) -> str | None:
        *slopes, last = map(self.slope, [*(arm for _, arm in arms), otherwise])
        if not any(slopes) and not (last and arms):
            return last
        whens = (f"WHEN {when} THEN {slope or _ZERO}" for (when, _), slope in zip(arms, slopes, strict=True))
        return f"CASE {' '.join(whens)} ELSE {last or _ZERO} END"

    def _of_call(self, call: Json) -> str | None:
        *qualifiers, name = map(fold, call["qualified_name"]["path"])
        args, is_own = arguments(call), name in self._session.user_macros and qualifiers[:1] != ["system"]
        if qualifiers not in ([], ["system", "main"]) or any(argument["name"] for argument in call["arguments"]):
            raise Declined(f"write the call of {name} with no qualifier and no named arguments")
        if not is_own and name in _STEPS:
            return None
        if not is_own and name in ("greatest", "least"):  # the arguments that tie have equal shares
            ties = [f"{self.number(arg)} = {self.number(call)}" for arg in args]
            total = self._sum(args, lambda n, slope: f"CASE WHEN {ties[n]} THEN {slope} ELSE {_ZERO} END")
            return total and f"({total} / ({' + '.join(f'CASE WHEN {tie} THEN 1 ELSE 0 END' for tie in ties)}))"
        if not is_own and (rules := _SLOPES.get((name, len(args)))):
            numbers, result = list(map(self.number, args)), self.number(call)
            return self._sum(args, lambda n, slope: f"({rules[n].format(*numbers, y=result)}) * {slope}")
        macros = self._session.cursor.execute(_MACROS, [name, not is_own]).fetchall()
        if len(fitting := [macro for macro in macros if len(macro[0]) == len(args)]) != 1:
            raise Declined(f"{name} has no derivative row by row")
        parameters, body = fitting[0]
        return self.slope(filled_in(self._session, body, dict(zip(map(fold, parameters), args, strict=True))))

    def _sum(self, args: Iterable[Json], addend: Callable[[int, str], str]) -> str | None:
        addends = [addend(n, slope) for n, slope in enumerate(map(self.slope, args)) if slope]
        return f"({' + '.join(addends)})" if addends else None
