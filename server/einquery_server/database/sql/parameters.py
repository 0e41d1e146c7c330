"""A request's parameters, dealt out to its statements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from einquery_server.database.sql.names import fold
from einquery_server.database.sql.statements import Statement
from einquery_server.errors import RequestError

Params = list[Any] | dict[str, Any] | None


def deal(statements: Sequence[Statement], params: Params) -> list[Params]:
    """Each `?` of a script takes the next value of a list; `$1` and `$name` mean the same value throughout."""
    takers = [statement for statement in statements if statement.parameters]
    if not params:
        return [None] * len(statements)
    if not takers:
        raise RequestError("invalid_parameters", f"the SQL has no parameters, but params holds {len(params)}")
    if len(takers) == 1:
        return [params if statement.parameters else None for statement in statements]
    dealt: list[Params] = []
    taken = 0
    for statement in statements:
        if statement.anonymous_parameters and statement.parameters and isinstance(params, list):
            dealt.append(params[taken : taken + len(statement.parameters)])
            taken += len(statement.parameters)
        else:
            dealt.append(pick(params, statement.parameters))
    if taken and taken != len(params):
        raise RequestError("invalid_parameters", f"the SQL has {taken} parameters, but params holds {len(params)}")
    return dealt


def pick(params: Params, names: Iterable[str]) -> Params:
    """The values of these parameters alone: a list if they are numbered from 1 with no gap."""
    if isinstance(params, dict):
        given = {fold(name): value for name, value in params.items()}
    else:
        given = {str(number): value for number, value in enumerate(params or [], 1)}
    try:
        picked = {name: given[fold(name)] for name in names}
    except KeyError as error:
        raise RequestError("invalid_parameters", f"params has no value for the parameter ${error.args[0]}") from None
    numbers = [str(number) for number in range(1, len(picked) + 1)]
    return ([picked[number] for number in numbers] or None) if picked.keys() == set(numbers) else picked


def split(statement: Statement, params: Params) -> tuple[Params, Params]:
    """The parameters of a write's embedded query, and those of the rest of it."""
    assert statement.embedded is not None
    inner, outer = statement.embedded.parameters, statement.embedded.tail_parameters
    if not outer:
        return params, None
    if statement.anonymous_parameters:
        values = list(pick(params, statement.parameters) or [])
        return values[: len(inner)] or None, values[len(inner) :]
    return pick(params, inner), pick(params, outer)
