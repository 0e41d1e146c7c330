"""Bind a block so that its plan serves other arguments of the same kinds.

The block is bound with its arguments' values written in, which is what DuckDB would run, and again with typed
placeholders, whose values the binder cannot look at. An argument stays a placeholder only if the two plans agree.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.bound_plan import Bound, Unbound, stand_in
from einquery_server.frontend.parameters.arguments import PLACEHOLDER, Arguments, clock_of

_MOST_TRIED_ALONE = 8


class Binder:
    def __init__(self, arguments: Arguments, type_of: Callable[[str], str], rigid: set[str]) -> None:
        self._arguments, self._type_of = arguments, type_of
        self.rigid = rigid  # grows by the arguments whose values the binder needs
        self.named: set[str] = set()  # those that are part of some column's name

    def bind(self, sql: str, bind: Callable[[str], Bound]) -> Bound:
        """Raises Unbound if the block does not bind with its values. A matrix is written out only if it must be."""
        names = set(PLACEHOLDER.findall(sql)) - self.rigid
        if samples := {name: f"({sample})" for name in names if (sample := self._arguments[name].sample)}:
            with contextlib.suppress(Unbound):
                found = self._bind(sql, bind, samples)
                if self.rigid.isdisjoint(samples):
                    return found
        return self._bind(sql, bind, {})

    def _bind(self, sql: str, bind: Callable[[str], Bound], samples: Mapping[str, str]) -> Bound:
        def bound(spellings: Mapping[str, str]) -> Bound:
            def spelled(name: str) -> str:
                return spellings.get(name) or samples.get(name) or f"({clock_of(name) or self._arguments[name].sql})"

            return bind(PLACEHOLDER.sub(lambda found: spelled(found[1]), sql))

        def attempt(spellings: Mapping[str, str]) -> Bound | None:
            try:
                general = bound(spellings)
            except Unbound:
                return None
            agrees = general.types == written.types and (
                not written.relation or _agree(written.relation, general.relation)
            )
            return general if agrees else None

        written = bound({})
        choices = {name: self._spellings(name) for name in set(PLACEHOLDER.findall(sql)) - self.rigid}
        chosen = {name: spellings[0] for name, spellings in choices.items()}
        general = attempt(chosen) if chosen else written
        if general is None:
            alone = choices.items() if len(choices) <= _MOST_TRIED_ALONE else ()
            chosen = {n: found for n, own in alone if (found := next((s for s in own if attempt({n: s})), None))}
            general = attempt(chosen) if chosen else None
            self.rigid |= choices.keys() - (chosen.keys() if general else set())
        if general is None:
            return written
        self.named.update(PLACEHOLDER.findall(" ".join(general.names)))
        return replace(written, relation=written.relation and general.relation)

    def _spellings(self, name: str) -> list[str]:
        if self._arguments[name].adapts:
            return [f"${name}", f"CAST(${name} AS VARCHAR)"]
        sql_type = self._arguments[name].type or self._type_of(self._arguments[name].sql)
        return [f"CAST(${name} AS {sql_type})", f"${name}", *[stand_in(name, sql_type)] * sql_type.endswith("]")]


def _agree(written: Any, general: Any) -> bool:
    """Whether two plans are the same, but that the second has parameters where the first has constants."""
    stack = [(written, general)]
    while stack:
        a, b = stack.pop()
        folded = isinstance(b, e.Expr) and isinstance(a, e.Constant) and e.parameters(b) and not e.refs(b)
        if folded or isinstance(b, e.Parameter):
            if not (isinstance(a, e.Expr) and a.type == b.type and not e.refs(a)):
                return False
        elif type(a) is not type(b):
            return False
        elif type(a) is tuple and len(a) == len(b):
            stack += zip(a, b, strict=True)
        elif is_dataclass(a) and not isinstance(a, r.Block):
            stack += [(getattr(a, field.name), getattr(b, field.name)) for field in fields(a) if field.compare]
        elif a != b:
            return False
    return True
