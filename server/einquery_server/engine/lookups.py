"""Run again a small query that DuckDB answered alone, without the policy's and the router's work on it."""

from __future__ import annotations

from dataclasses import dataclass
from time import perf_counter
from typing import Self

from einquery_server.context import Context
from einquery_server.database import Database, Session
from einquery_server.database.catalog.versions import State
from einquery_server.database.failures import DUCKDB_ERRORS
from einquery_server.database.reading import start_reading
from einquery_server.database.sql.parameters import Params
from einquery_server.database.sql.policy import Reach
from einquery_server.database.sql.statements import Statement
from einquery_server.results import Result
from einquery_server.stats import Stats, milliseconds_since

QUICK_MS = 10  # the router may yet find a better way to run a slower one


@dataclass(frozen=True)
class Lookup:
    """Its result is read whole, so it must depend on nothing but `state`, in which it was checked and was small."""

    database: Database
    state: State
    statement: Statement
    params: Params
    timezone: str

    @classmethod
    def of(cls, session: Session, statement: Statement, params: Params, reach: Reach, result: Result) -> Self | None:
        database, stats = session.database, result.stats
        if session.streaming or stats.declined or len(stats.steps) != 1 or stats.steps[0]["elapsed_ms"] > QUICK_MS:
            return None
        if database.read_dirs or reach.opaque or not reach.names.isdisjoint(session.volatile_functions):
            return None
        return cls(database, database.versions.state, statement, params, session.timezone)

    def __call__(self, stats: Stats, context: Context) -> Result | None:
        started = perf_counter()
        try:
            with Session(self.database, context, self.timezone) as session:
                session.begin()
                if self.database.versions.state is not self.state:
                    return None
                types, reader = start_reading(session.cursor, self.statement.parsed, self.params)
                table = reader.read_all()
        except DUCKDB_ERRORS:  # the usual path reports it
            return None
        stats.step("sql", "duckdb", elapsed_ms=milliseconds_since(started))
        return Result.of_table(table, stats, types)
