"""What a session tells the router: when its names and temporary tables change, and that registered rows are freed."""

import pyarrow as pa
import pytest

from einquery_server.context import Context


class InSession:
    def __init__(self, db):
        self.db, self.id = db, db.engine.open_session(Context())

    def run(self, sql):
        return self.db.rows(sql, context=Context(session=self.id))

    def after(self, sql, look):
        seen = []
        self.db.router.look = lambda session, text: seen.append(look(session)) if "peek" in text else None
        self.run(f"{sql}; SELECT 'peek'")
        return seen[0]


def binding(session):
    return session.binding_state


def version(session):
    return session.temporary_version(session.resolve(("w",)))


def test_the_binding_state_changes_when_a_name_may_bind_differently(spied):
    first, second = InSession(spied), InSession(spied)
    seen = [first.after("", binding)]
    assert second.after("", binding) == spied.peek(binding) == seen[0]
    for sql in (
        "CREATE TEMP TABLE w AS SELECT 1 AS v",
        "CREATE OR REPLACE TEMP TABLE w AS SELECT 1.5 AS v",
        "ALTER TABLE w RENAME v TO u",
        "CREATE TEMP VIEW x AS FROM w",
        "DROP VIEW x",
        "SET VARIABLE a = 1",
        "BEGIN; SET VARIABLE a = 2; CREATE TEMP MACRO sum(x) AS 1",
        "ROLLBACK",
        "CREATE TABLE stored (i INT)",
    ):
        state = first.after(sql, binding)
        assert state is not None and state not in seen, sql
        seen.append(state)
    assert first.after("DELETE FROM w; CREATE OR REPLACE TEMP TABLE w AS SELECT 2.5 AS u", binding) == seen[-1]
    assert second.after("CREATE TEMP TABLE w AS SELECT 1 AS v", binding) not in seen
    assert first.after("BEGIN; DROP TABLE stored", binding) is None


def test_a_temporary_tables_version_changes_with_each_write_and_is_no_other_sessions(spied):
    first, second = InSession(spied), InSession(spied)
    create = "CREATE OR REPLACE TEMP TABLE w AS SELECT 1 AS v; CREATE TEMP TABLE IF NOT EXISTS x AS FROM w"
    seen = [second.after(create, version)]
    for sql in (
        create,
        create,
        "INSERT INTO w VALUES (2)",
        "BEGIN; UPDATE temp.w SET v = 3",
        "ROLLBACK",
        "ALTER TABLE w ALTER v TYPE INT USING v + 1",
        "CREATE TRIGGER g AFTER INSERT ON x FOR EACH STATEMENT DELETE FROM w; INSERT INTO x VALUES (1)",
        "DROP TRIGGER g ON x; DROP TABLE w; ALTER TABLE x RENAME TO w",
    ):
        seen.append(first.after(sql, version))
    assert len(set(seen)) == len(seen)
    assert first.after("FROM w; CREATE TEMP TABLE y AS FROM w; DELETE FROM y", version) == seen[-1]


@pytest.mark.parametrize("start", ["", "BEGIN"])
def test_registered_rows_go_with_their_request(spied, start):
    def read_twice(session):
        name = session.register(pa.table({"n": pa.array(range(300_000))}))
        return session.cursor.sql(f"SELECT count(*) FROM {name} a JOIN {name} b USING (n)").fetchall()

    session, before = InSession(spied), pa.total_allocated_bytes()
    session.run(start)
    for later in ("", "; CREATE TEMP TABLE t (i INT)"):
        assert session.after(f"SELECT 1 {later}", read_twice) == [(300_000,)]
    assert pa.total_allocated_bytes() < before + 1_000_000
    assert session.run("SELECT count(*) FROM duckdb_views() WHERE NOT internal") == [(0,)]
