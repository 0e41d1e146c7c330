"""What a result, or a table made from it, inherits from the uploaded tables that its query reads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Set
from functools import partial
from typing import Any

from einquery import origins
from einquery_server.database import Session, TableMeta, TableName
from einquery_server.database.catalog.meta import NO_META
from einquery_server.database.sql.mentions import find_mentions
from einquery_server.database.sql.names import fold
from einquery_server.database.sql.tokens import Tokens
from einquery_server.engine.units import changed_units
from einquery_server.frontend.bound.bound_plan import Json
from einquery_server.frontend.sql.trees.syntax import parse
from einquery_server.graph.declined import Declined

Sources = list[dict[str, Any]]


def sources_of(session: Session, names: Set[str], query: str) -> Sources:
    """The dims and attrs of the tables that a query seems to read, going by the `names` that it reaches.

    A variable has no units there if the query's column of that name is in others.
    """
    sources = _named(session, names)
    if measured := {name for source in sources for name in origins.measured(source["attrs"])}:
        changed = _changed(session, query, measured)
        sources = [source | {"attrs": origins.without_units(source["attrs"], changed)} for source in sources]
    return sources


def sources_for(session: Session, table: str, names: Set[str], query: str) -> Sources:
    """Those of a query that is about to fill a table. The one that it replaces counts only if the query names it."""
    if not any(source["attrs"] for source in _named(session, names)):
        return []
    return sources_of(session, names - ({table} - find_mentions(Tokens(query)).names), query)


def inherit(session: Session, table: TableName, sources: Sources) -> None:
    """Give a table that CREATE TABLE AS has just made what its sources say of columns with its columns' names."""
    if any(source["attrs"] for source in sources):
        attrs = origins.inherited(
            [source["attrs"] for source in sources], session.cursor.sql(f"FROM {table.sql}").columns
        )
        session.set_meta(table, TableMeta(attrs=attrs))


def _named(session: Session, names: Set[str]) -> Sources:
    stored = session.part("meta")
    schemas = sorted(names & session.part("schemas").keys() - {"main"}) if stored else []
    sources = []
    tables = names & session.part("tables").keys() | names & session.part("views").keys()
    for name in sorted(tables) if stored or session.temporaries.parts else ():
        for key in [(schema, name) for schema in schemas if (schema, name) in stored] or [("main", name)]:
            own = session.resolve((name,)) if key[0] == "main" and session.temporaries.parts else None
            if (meta := stored.get(key, NO_META) if own is None else session.stored_meta(own)) != NO_META:
                table = name if key[0] == "main" else ".".join(key)
                sources.append(
                    {"table": table, "dims": None if meta.dims is None else list(meta.dims), "attrs": meta.attrs}
                )
    return sources


def _changed(session: Session, query: str, variables: Iterable[str]) -> set[str]:
    with contextlib.suppress(Declined, RecursionError):
        changed = changed_units(parse(session.cursor, query), partial(_view, session))
        return {name for name in variables if fold(name) in changed}
    return set(variables)


def _view(session: Session, name: str) -> Json | None:
    for entry in session.part("views").get(name, ()):
        tokens = Tokens(entry.view_sql)
        return parse(session.cursor, tokens.source(tokens.find(0, "as") + 1, len(tokens)))
    return None
