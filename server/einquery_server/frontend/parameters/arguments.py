"""The values that one request gives a statement."""

from __future__ import annotations

import datetime
import decimal
import itertools
import re
import uuid
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from einquery_server.database import literal
from einquery_server.frontend.parameters.template import CLOCKS, Token
from einquery_server.graph.declined import Declined
from einquery_server.graph.variables import Variable

PREFIX = "__einquery_"
PLACEHOLDER = re.compile(rf'\$"?({PREFIX}[pc]\d+)"?')
_INTEGERS = {
    "INTEGER": (-(2**31), 2**31),
    "BIGINT": (-(2**63), 2**63),
    "UBIGINT": (0, 2**64),
    "HUGEINT": (1 - 2**127, 2**127),
}
_PRINTED = {datetime.date: "DATE", datetime.datetime: "TIMESTAMP", datetime.time: "TIME", uuid.UUID: "UUID"}

Ask = Callable[[str, list[Any]], tuple[Any, ...]]
"""Has DuckDB compute one row."""


@dataclass
class Argument:
    kind: Hashable  # DuckDB binds values of one kind alike; None if it may not
    value: Any  # as Python holds it, where that is plain; else None
    write: Callable[[], str]
    adapts: bool = False  # it takes its type from what stands beside it, as a string does
    type: str = ""  # where that is known without asking DuckDB
    sample: str = ""  # for a matrix, SQL for one of the same type with a single row

    @cached_property
    def sql(self) -> str:
        """An expression that binds as the argument does."""
        return self.write()


def of_literal(token: Token) -> Argument:
    kind, text = token
    if kind in ("string", "typed"):
        keyword, _, quoted = text.partition("'")
        return Argument(keyword.lower(), quoted[:-1].replace("''", "'"), lambda: text, adapts=not keyword)
    if kind == "number":
        return Argument(_number_kind(text), int(text) if _is_integer(text) else decimal.Decimal(text), lambda: text)
    if kind == "set":
        keys = np.array(text[1:-1].split(","), np.int64)
        name = "INTEGER[]" if keys.min() >= -(2**31) and keys.max() < 2**31 else "BIGINT[]"
        return Argument(name, keys, lambda: cast(str(keys.tolist()), name))
    items = [item.strip() for item in text[1:-1].split(",")]
    plain = [item.lstrip("-").partition(".") for item in items if "e" not in item and "E" not in item]
    wholes = frozenset(_number_kind(item) for item in items if _is_integer(item))
    digits = max((len(whole) for whole, _, _ in plain), default=0), max((len(part) for _, _, part in plain), default=0)
    has_double = len(plain) < len(items)
    value = np.array(items, np.float64 if has_double or digits[1] else object) if digits[0] < 16 else None
    value = value.astype(np.int64) if value is not None and value.dtype == object and "." not in text else value
    usable = value is not None and value.dtype != object
    return Argument((len(items), has_double or (digits, wholes)), value if usable else None, lambda: text)


def _is_integer(text: str) -> bool:
    return len(text) < 40 and text.lstrip("-").isdigit()


def _number_kind(text: str) -> Hashable:
    """An integer literal adapts to any type that it fits, and a decimal's type counts its digits."""
    if _is_integer(text):
        bits = int(text.lstrip("-")).bit_length()
        return text[0] == "-", next((size for size in (7, 8, 15, 16, 31) if bits <= size), bits), _at_a_limit(int(text))
    whole, _, fraction = text.partition(".")
    return text[0] == "-", "e" in text.lower() or (len(whole), len(fraction))


def _at_a_limit(number: int) -> int:
    return number if number in (-(2**7), -(2**15), -(2**31), -(2**63)) else 0


def of_parameter(value: Any, ask: Ask) -> Argument:
    """Raises Declined for a value that cannot be written as SQL."""
    if isinstance(value, list | np.ndarray):
        return _of_list(value, ask)
    if value is None:
        return Argument(None, None, lambda: "NULL")
    if type(value) is str:
        return Argument("", value, partial(literal, value), adapts=True)
    if name := _type_name(value):
        return Argument(name, value, partial(cast, repr(value) if name == "DOUBLE" else str(value), name))
    if isinstance(value, dict | tuple):
        raise Declined("a parameter is a struct or a map; pass its fields as parameters of their own")
    name, text = ask("SELECT typeof($1), CAST($1 AS VARCHAR)", [value])
    return Argument(name, None, lambda: f"CAST(NULL AS {name})" if text is None else cast(text, name))


def _type_name(value: Any) -> str | None:
    if type(value) is int:
        return next((name for name, (least, limit) in _INTEGERS.items() if least <= value < limit), None)
    if type(value) in (float, bool):
        return "DOUBLE" if type(value) is float else "BOOLEAN"
    at_the_end = type(value) in (datetime.date, datetime.datetime) and value.year in (1, 9999)  # DuckDB's infinities
    return None if getattr(value, "tzinfo", None) or at_the_end else _PRINTED.get(type(value))


def _of_list(items: list[Any] | np.ndarray, ask: Ask) -> Argument:
    if (numbers := _as_numbers(items)) is not None:
        name = ("DOUBLE" if numbers.dtype.kind == "f" else "INTEGER") + "[]" * numbers.ndim
        sample = cast(f"[[{'0, ' * (numbers.shape[1] - 1)}0]]", name) if numbers.ndim == 2 else ""
        return Argument(name, numbers, lambda: cast(str(numbers.tolist()), name), type=name, sample=sample)
    items = items.tolist() if isinstance(items, np.ndarray) else items
    if set(map(type, items)) == {str}:
        return Argument("VARCHAR[]", items, lambda: f"CAST([{', '.join(map(literal, items))}] AS VARCHAR[])")
    (name,) = ask("SELECT typeof($1)", [items])
    written = f"[{', '.join(of_parameter(item, ask).sql for item in items)}]"
    return Argument(None, None, lambda: written if '"NULL"' in name else f"CAST({written} AS {name})")


def _as_numbers(items: list[Any] | np.ndarray) -> np.ndarray | None:
    """A vector or a matrix that DuckDB takes as DOUBLE or INTEGER. float32 stays as it is, which saves a copy."""
    if isinstance(items, np.ndarray):
        is_float = items.dtype in (np.float32, np.float64) and items.ndim <= 2 and items.size
        return items if is_float else _as_numbers(items.tolist())
    is_matrix = bool(items) and all(type(line) is list and len(line) == len(items[0]) for line in items)
    flat = list(itertools.chain.from_iterable(items)) if is_matrix else items
    types = set(map(type, flat))
    small = int not in types or all(type(item) is not int or -(2**31) <= item < 2**31 for item in flat)
    return (
        np.array(items, np.float64 if float in types else np.int64)
        if types and types <= {int, float} and small
        else None
    )


def cast(text: str, sql_type: str) -> str:
    return f"CAST({literal(text)} AS {sql_type})"


def clock_name(text: str) -> str:
    return f"{PREFIX}c{CLOCKS.index(text.lower())}"


def clock_of(name: str) -> str | None:
    """The call that a placeholder stands for, if it is one of the clock's."""
    return CLOCKS[int(name[len(PREFIX) + 1 :])] if name[len(PREFIX)] == "c" else None


class Arguments:
    """By the names of their placeholders. `ask` must see the request's transaction, which fixes the time."""

    def __init__(self, given: dict[str, Argument], ask: Ask) -> None:
        self._given, self._ask = given, ask

    def __getitem__(self, name: str) -> Argument:
        if name not in self._given:
            self._given[name] = Argument(name, None, partial(self.computed, str(clock_of(name))))
        return self._given[name]

    def computed(self, sql: str) -> str:
        """The value that an expression has in this request, as SQL."""
        name, text = self._ask(f"SELECT typeof({sql}), CAST({sql} AS VARCHAR)", [])
        return f"CAST(NULL AS {name})" if text is None else cast(text, name)

    def render(self, sql: str) -> str:
        """The SQL with each placeholder's value written in."""
        return PLACEHOLDER.sub(lambda found: f"({self[found[1]].sql})", sql)


ARGUMENTS: Variable[Arguments] = Variable()
