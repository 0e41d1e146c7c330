"""A table's version changes when its rows may have, and at no other time that can be known."""

import random
import threading

import numpy as np
import pytest

from einquery_server.database import TableName
from einquery_server.errors import RequestError

SETUP = """CREATE SCHEMA s; CREATE TABLE a (i INT PRIMARY KEY, v INT); INSERT INTO a VALUES (1, 1);
CREATE TABLE b AS FROM a; CREATE TABLE c AS FROM a; CREATE TABLE s.a AS FROM a"""


def tables(session):
    return [entry.name for entries in session.part("tables").values() for entry in entries if not entry.nested]


def versions(session):
    return {str(table): session.version(table) for table in tables(session)}


def versions_and_rows(session):
    return {
        (str(table), session.version(table)): session.cursor.execute(f"FROM {table.sql} ORDER BY ALL").fetchall()
        for table in tables(session)
    }


@pytest.mark.parametrize(
    ("script", "written"),
    [
        ("INSERT INTO A VALUES (2, 2)", "a"),
        ("INSERT INTO a FROM b ON CONFLICT DO UPDATE SET v = 3", "a"),
        ('UPDATE memory."main".b AS x SET v = c.v FROM c', "b"),
        ("UPDATE memory.b SET v = 2", "b"),
        ("DELETE FROM s.a USING b", "s.a"),
        ("DELETE FROM 'c'", "c"),
        ("TRUNCATE TABLE b", "b"),
        ("MERGE INTO b USING c USING (i) WHEN MATCHED THEN DELETE", "b"),
        ("WITH x AS (UPDATE b SET v = 2 RETURNING *), y AS (DELETE FROM c RETURNING *) FROM x", "b c"),
        ("EXPLAIN ANALYZE DELETE FROM b", "b"),
        ("EXPLAIN (ANALYZE, FORMAT json) DELETE FROM b", "b"),
        ("PREPARE p AS DELETE FROM b; PREPARE q AS DELETE FROM c; EXECUTE p", "b"),
        ("PREPARE p AS DELETE FROM b; EXPLAIN ANALYZE EXECUTE p", "b"),
        ("CREATE TRIGGER g AFTER DELETE ON b FOR EACH STATEMENT UPDATE c SET v = 0; DELETE FROM b", "b c"),
        ("CREATE OR REPLACE TABLE b AS SELECT i, v + 1 AS v FROM a", "b"),
        ("CREATE TEMP TABLE b (i INT); CREATE OR REPLACE TABLE b AS FROM a", "b"),
        ("ALTER TABLE b ALTER v TYPE INT USING v + 1", "b"),
        ("DROP TABLE c; ALTER TABLE b RENAME TO c", "b c"),
        ("DROP SCHEMA s CASCADE; CREATE SCHEMA s; CREATE TABLE s.a (i INT)", "s.a"),
        ("BEGIN; DELETE FROM b; DELETE FROM c; COMMIT", "b c"),
        ("BEGIN; DELETE FROM b; ROLLBACK", ""),
        ("EXPLAIN DELETE FROM b", ""),
        ("CREATE TEMP TABLE b AS FROM a; DELETE FROM b; DROP TABLE b", ""),
        ("CREATE TABLE IF NOT EXISTS b AS FROM a; DROP TABLE IF EXISTS absent", ""),
        ("CREATE VIEW w AS FROM b; CREATE MACRO m() AS 1; CREATE INDEX x ON b (i); CHECKPOINT", ""),
        ("CREATE TRIGGER g AFTER DELETE ON b FOR EACH STATEMENT UPDATE c SET v = 0", ""),
        ("SELECT 'DELETE FROM b', i AS delete FROM b -- UPDATE c SET v = 0", ""),
    ],
)
def test_a_write_changes_the_versions_of_its_tables_alone(spied, script, written):
    spied.table(SETUP)
    before = spied.peek(versions)
    spied.router.invalidated.clear()
    spied.table(script)
    after = spied.peek(versions)
    assert {name for name in before if after.get(name) != before[name]} == set(written.split())
    dropped = "" if script == "INSERT INTO A VALUES (2, 2)" else written  # tensors follow an append
    assert {name for names in spied.router.invalidated for name in names} == set(dropped.split())
    assert None not in after.values()


def test_uncommitted_and_temporary_rows_have_no_version(spied):
    spied.table(SETUP)
    seen = spied.peek(versions, "CREATE TEMP TABLE x (i INT); BEGIN; DELETE FROM b; PEEK; ROLLBACK")
    assert {name for name, version in seen.items() if version is None} == {"b", "x"}


def test_a_table_in_a_nested_schema_is_not_taken_for_its_namesake(spied):
    spied.table(f"{SETUP}; CREATE SCHEMA outside; CREATE SCHEMA outside.s; CREATE TABLE outside.s.a (i INT)")
    assert spied.peek(versions)["s.a"] is None


def test_the_catalogue_version_follows_binding(spied):
    def catalog_version(session):
        return session.catalog_version

    spied.table(f"{SETUP}; CREATE TABLE words AS SELECT 'a' AS w")
    version = spied.peek(catalog_version, "CREATE OR REPLACE TABLE b AS FROM c")
    assert spied.peek(catalog_version, "CREATE OR REPLACE TABLE b AS FROM c; DELETE FROM a") == version
    for private in ("CREATE TEMP TABLE a (i INT)", "CREATE TEMP MACRO sum(x) AS 1", "SET VARIABLE x = 1"):
        assert spied.peek(catalog_version, private) is None
    assert spied.peek(catalog_version, "BEGIN; DROP TABLE b; PEEK; ROLLBACK") is None
    seen = {version, None}
    for change in (
        "CREATE OR REPLACE TABLE b AS SELECT i, v::BIGINT AS v FROM c",
        "CREATE OR REPLACE TABLE b AS FROM b; CREATE OR REPLACE TABLE b AS SELECT v, i FROM b",
        "CREATE OR REPLACE TABLE words AS SELECT 'a' COLLATE nocase AS w",
        "CREATE OR REPLACE TABLE b (i INT, v BIGINT AS (i))",
        "CREATE OR REPLACE TABLE b (i INT, v BIGINT)",
        "CREATE OR REPLACE TABLE b (i INT PRIMARY KEY, v BIGINT)",
        "CREATE OR REPLACE TABLE B (i INT, v BIGINT)",
        "CREATE VIEW w AS FROM a",
        "CREATE OR REPLACE VIEW w AS FROM b",
        "CREATE MACRO sum(x) AS 1",
        "CREATE TYPE mood AS ENUM ('up')",
        "ALTER TABLE c RENAME v TO u",
    ):
        version = spied.peek(catalog_version, change)
        assert version not in seen, change
        seen.add(version)
    assert spied.peek(lambda session: session.user_macros) == {"sum"}
    assert "FROM b" in spied.peek(lambda session: session.view_sql(session.resolve(("W",))))
    assert spied.peek(lambda session: session.meta(session.resolve(("a",))).primary_key) == ("i",)
    volatile = spied.peek(lambda session: session.volatile_functions)
    assert volatile & {"random", "now", "age", "nextval", "+", "hour"} == {"random", "now", "age", "nextval"}


def test_a_new_tables_array_is_handed_to_the_cache_only_if_it_is_still_the_table(spied):
    spied.upload("a", np.ones(2))
    spied.router.detour_through("FROM a", np.ones(2))
    spied.table("CREATE TABLE b AS SELECT sum(v) FROM a")
    assert spied.router.stores == sorted(spied.peek(versions).items())
    spied.router.stores.clear()
    spied.table("BEGIN; CREATE TABLE c AS SELECT sum(v) FROM a; DELETE FROM c; COMMIT")
    spied.table("CREATE TABLE IF NOT EXISTS b AS SELECT sum(v) FROM a; CREATE TABLE d (x, y) AS SELECT sum(v) FROM a")
    spied.table("CREATE TABLE e AS SELECT sum(v) FROM a WITH NO DATA; CREATE TEMP TABLE a AS SELECT sum(v) FROM a")
    assert spied.router.stores == []


def random_write(rng):
    table, other = rng.choices(["a", "b", "c", "s.a", "main.B"], k=2)
    n = rng.randrange(10**6)
    return rng.choice(
        [
            f"INSERT INTO {table} VALUES ({n}, {n})",
            f"INSERT INTO {table} SELECT {n}, sum(v) % 999 FROM {other}",
            f"UPDATE {table} SET v = {n}",
            f"WITH x AS (DELETE FROM {table} WHERE v % 2 = 0 RETURNING *) SELECT count(*) FROM x",
            f"CREATE OR REPLACE TABLE {table} AS SELECT {n} AS i, {n} AS v",
            f"CREATE TABLE IF NOT EXISTS {table} AS SELECT {n} AS i, {n} AS v",
            f"CREATE OR REPLACE TEMP TABLE {table[-1]} AS SELECT {n} AS i, {n} AS v",
            f"DROP TABLE IF EXISTS {table}",
            f"ALTER TABLE {table} RENAME TO {other[-1]}",
            f"PREPARE p AS UPDATE {table} SET v = $1; EXECUTE p({n})",
            f"CREATE TRIGGER g{n} AFTER INSERT ON {table} FOR EACH STATEMENT UPDATE {other} SET v = v + 1",
        ]
    )


def random_script(rng):
    script = "; ".join(random_write(rng) for _ in range(rng.randint(1, 3)))
    return rng.choice([script, script, f"BEGIN; {script}; SELECT 'peek'; {rng.choice(['COMMIT', 'ROLLBACK'])}"])


@pytest.mark.parametrize("threads", [1, 4])
def test_a_version_always_means_the_same_rows(spied, threads):
    spied.table(SETUP)
    seen, faults, succeeded = {}, [], []

    def look(session, sql):
        if "peek" not in sql:
            return
        listed = session.cursor.sql("SELECT database_name, schema_name, table_name FROM duckdb_tables()").fetchall()
        differences = set(tables(session)) ^ {TableName(*row) for row in listed}
        faults.extend(table for table in differences if "_einquery" not in str(table))
        for key, rows in versions_and_rows(session).items():
            if key[1] is not None and seen.setdefault(key, rows) != rows:
                faults.append((key, seen[key], rows))

    def work(seed):
        rng = random.Random(seed)
        for _ in range(160 // threads):
            try:
                succeeded.append(spied.table(random_script(rng)))
            except RequestError as error:
                if error.status >= 500:
                    faults.append(error)
            spied.table("SELECT 'peek'")

    spied.router.look = look
    workers = [threading.Thread(target=work, args=(seed,)) for seed in range(threads)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert faults == []
    assert len(succeeded) > 40
    assert len(seen) > 30
