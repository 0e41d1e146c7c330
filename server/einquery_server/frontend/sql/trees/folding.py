"""Find whether the binder may have folded the clock, a variable or a random number into a statement's plan.

It makes a constant of `now()` inside any other call, and of `random()` among a table function's arguments. The plan
does not show that. Only the text does, with the macros, views and generated columns that it reaches.
"""

from __future__ import annotations

from einquery_server.database import Session, TableName
from einquery_server.database.analysis.generated import generated_sql
from einquery_server.database.catalog.entries import body_mentions
from einquery_server.database.sql.names import fold, words
from einquery_server.frontend.bound.bound_plan import Json, parts_of

_KEYWORDS = words("current_date current_time current_timestamp localtime localtimestamp current_schema current_catalog")
_RANDOM = words("random uuid gen_random_uuid uuidv4 uuidv7")
_RUN_TEXT = words("query query_table")


class Folding:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._seen: set[str] = set()
        self.possible = False  # so the plan serves only the request that it was made for
        self.random = False  # so not even that request's second binding would be the same

    def visit_tree(self, tree: Json) -> None:
        for part in parts_of(tree):
            if part.get("type") == "TABLE_FUNCTION":
                self._note({fold(inner.get("function_name", "")) for inner in parts_of(part)} & _RANDOM)
            elif "function_name" in part:
                self._note({fold(part["function_name"])} - _RANDOM)
            elif len(names := part.get("column_names", ())) == 1:
                self.possible |= fold(names[0]) in _KEYWORDS

    def visit_text(self, sql: str) -> None:
        mentions, views = body_mentions(sql), self._session.part("views")
        self.possible |= not mentions.names.isdisjoint(_KEYWORDS)
        self._note(mentions.calls)
        for entry in (entry for name in mentions.names & views.keys() for entry in views[name]):
            self._follow(entry.view_sql)

    def visit_table(self, table: TableName) -> None:
        if sql := generated_sql(self._session, table):
            self._follow(sql)

    def _note(self, calls: set[str] | frozenset[str]) -> None:
        self.possible |= not (calls.isdisjoint(self._session.volatile_functions) and calls.isdisjoint(_RUN_TEXT))
        self.random |= not calls.isdisjoint(_RANDOM)
        for body in (body for name in calls for body in self._session.part("macros").get(name, ())):
            self._follow(body)

    def _follow(self, sql: str) -> None:
        if sql not in self._seen:
            self._seen.add(sql)
            self.visit_text(sql)
