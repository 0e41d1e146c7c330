"""SQL stays inside the database, but for the folders that it may read. Every file here is the test's own."""

import duckdb
import pyarrow as pa
import pytest

from einquery_server.context import Context
from einquery_server.errors import RequestError
from einquery_server.requests import EinsumRequest, QueryRequest

PRIVATE = [
    "FROM _einquery.tables",
    'DELETE FROM "_EINQUERY".format',
    "FROM\u00a0_einquery\u2003.\u00a0format",
    "FROM db._einquery /* */ . format",
    "DROP SCHEMA '_einquery' CASCADE",
    "DROP SCHEMA IF EXISTS e'\\x5feinquery' CASCADE",
    "DROP SCHEMA '_ein'\n'query' CASCADE",
    "DROP SCHEMA $$_einquery$$ CASCADE",
    "CREATE TABLE _einquery.mine (i INT)",
    "CREATE VIEW peek AS FROM _einquery.format",
    "PRAGMA storage_info('_einquery.format')",
    "FROM pragma_storage_info('_ein' || 'query.format')",
    "FROM query('FROM _einquery.format')",
    "FROM query('FROM _ein' || 'query.format')",
    "FROM query($$FROM query_table('_einquery.format')$$)",
    "FROM query_table(['t', '\"_einquery\".format'])",
    "SET VARIABLE n = '_ein' || 'query.format'; FROM query_table(getvariable('n'))",
    "SELECT count(*) FROM rows_of('_ein' || 'query.format')",
    "SET VARIABLE x = (FROM rows_of('_ein' || 'query.format'))",
    "EXPLAIN ANALYZE FROM rows_of('_ein' || 'query.format')",
    "PREPARE p AS FROM query_table($1); EXECUTE p('_ein' || 'query.format')",
    "FROM histogram('_einquery.format', version)",
]
SETTINGS = [
    "SET threads = 1",
    "SET TimeZone = 'Asia/Tokyo'",
    "SET GLOBAL TimeZone = 'Asia/Tokyo'",
    "SET search_path = 'main'",
    "RESET lock_configuration",
    "USE main",
    "PRAGMA enable_progress_bar",
    "PRAGMA disable_optimizer",
    "PRAGMA threads = 1",
    "EXPLAIN ANALYZE SET TimeZone = 'Asia/Tokyo'",
    "CALL enable_logging()",
    "FROM system.main.enable_profiling()",
    "FROM query('FROM enable_logging()')",
    "ATTACH ':memory:' AS other",
    "DETACH db",
    "CONNECT 'other'",
    "CREATE EXTERNAL RESOURCE 'kind' AS other",
    "DESTROY EXTERNAL RESOURCE other",
    "LOAD json",
    "CREATE TEMPORARY SECRET s (TYPE http)",
    "FROM json_execute_serialized_sql(json_serialize_sql('SELECT 1'))",
    "SELECT json_serialize_plan('SELECT 1')",
]
FILES = [
    "FROM read_text('{outside}')",
    "FROM '{outside}'",
    "FROM read_csv('{data}/../outside.csv')",
    "FROM read_csv('{data}/link.txt')",
    "FROM read_csv(['{data}/a.csv', '{outside}'])",
    "COPY t FROM '{outside}'",
    "FROM glob('{root}/*')",
    "FROM read_blob('{database}')",
    "FROM \"READ_BLOB\"\u00a0('{database}')",
    "FROM t, x: system.main.read_blob('{database}' || '.wal')",
    "FROM read_blob('{data}/db.duck*')",
    "FROM read_blob('{data}/*.recovery')",
    "FROM read_blob(e'{database}')",
    "FROM read_blob(if(random() < 2, '{database}', ''))",
    "FROM query('FROM read_blob(''{database}'')')",
    "CREATE VIEW leak AS FROM read_blob('{database}')",
    "CREATE MACRO leak(path) AS TABLE FROM read_blob(path)",
    "CREATE MACRO run(text) AS TABLE FROM query(text)",
    "PREPARE p AS FROM read_blob($1)",
    "FROM planted",
    "SELECT planted_size()",
    "COPY t TO '{data}/out.csv'",
    "COPY (FROM t) TO '{database}.tmp/out.csv'",
    "WITH c AS (COPY t TO '{data}/out.csv') FROM c",
    "EXPLAIN ANALYZE COPY t (a) TO '{data}/out.csv'",
    "PREPARE p AS COPY t TO '{data}/out.csv'; EXECUTE p",
    "CREATE TRIGGER w AFTER INSERT ON t FOR EACH STATEMENT WITH c AS (COPY t TO '{data}/out.csv') DELETE FROM t",
    "EXPORT DATABASE '{data}/out'",
    "IMPORT DATABASE '{data}'",
    "COPY FROM DATABASE db TO temp",
    "ATTACH '{data}/new.duckdb'",
]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("policy")
    data = root / "data"
    data.mkdir()
    (root / "outside.csv").write_text("a\n99\n")
    (data / "a.csv").write_text("a\n1\n")
    (data / "b.csv").write_text("a\n2\n")
    (data / "link.txt").symlink_to(root / "outside.csv")
    return {"root": root, "data": data, "outside": root / "outside.csv", "database": data / "db.duckdb"}


@pytest.fixture(scope="module")
def guarded(open_shared_engine, paths):
    """Its database lies in the folder that it may read, and holds a view and a macro that another program made."""
    with duckdb.connect(paths["database"]) as plain:
        plain.execute(
            f"""CREATE TABLE t AS SELECT 1 AS a;
            CREATE MACRO rows_of(name) AS TABLE FROM query_table(name);
            CREATE VIEW planted AS FROM read_blob('{paths["database"]}');
            CREATE VIEW unwanted AS FROM planted;
            CREATE MACRO planted_size() AS (SELECT size FROM planted)"""
        )
    return open_shared_engine(paths["database"], read_dirs=[paths["data"]])


@pytest.mark.parametrize("sql", PRIVATE + SETTINGS + FILES)
def test_it_is_refused(guarded, paths, sql):
    before = sorted(paths["root"].rglob("*.csv"))
    error = guarded.error(sql.format(**paths))
    assert (error.status, error.code) == (403, "forbidden"), error.message
    assert sorted(paths["root"].rglob("*.csv")) == before


def test_every_way_in_is_checked(guarded, paths):
    assert guarded.error("FROM read_blob(?)", [str(paths["database"])]).status == 403
    assert guarded.error("SELECT ? FROM query(?)", [1, "FROM _einquery.format"]).status == 403
    engine = guarded.engine
    for attempt in (
        lambda: engine.explain(QueryRequest(sql="FROM planted"), Context()),
        lambda: engine.einsum(EinsumRequest(equation="->", operands=["planted"]), Context()),
        lambda: engine.prepare("FROM planted", Context()),
        lambda: engine.describe("planted", Context()),
        lambda: engine.describe("_einquery.tables", Context()),
        lambda: engine.drop(("_einquery", "format"), Context()),
        lambda: guarded.upload("_einquery.format", pa.table({"version": [9]}), "replace"),
    ):
        with pytest.raises(RequestError) as caught:
            attempt()
        assert caught.value.status == 403


def test_a_refused_statement_stops_the_whole_script(guarded):
    guarded.error("DELETE FROM t; SET threads = 1")
    assert guarded.rows("FROM t") == [(1,)]


def test_a_view_that_breaks_the_policy_can_be_dropped(guarded):
    guarded.engine.drop("unwanted", Context())
    assert guarded.error("FROM unwanted").code == "unknown_name"


@pytest.mark.parametrize(
    "sql",
    [
        "FROM read_csv('{data}/*.csv')",
        "FROM read_csv(['{data}/a.csv', '{data}/b.csv'], header = true)",
        "FROM '{data}/[ab].csv'",
        "SET VARIABLE folder = '{data}'; FROM read_csv(getvariable('folder') || '/?.csv')",
        "CREATE TEMP VIEW files AS FROM read_csv('{data}/*.csv'); FROM files",
        "CREATE TEMP TABLE x AS FROM t; COPY x FROM '{data}/b.csv'; FROM x",
    ],
)
def test_files_in_a_named_folder_can_be_read(guarded, paths, sql):
    assert guarded.rows(sql.format(**paths)) == [(1,), (2,)]


def test_with_no_folder_named_no_file_can_be_read(db, paths):
    for sql in ("FROM read_csv('{data}/a.csv')", "FROM '{data}/a.csv'"):
        error = db.error(sql.format(**paths))
        assert (error.status, "--read-dirs" in error.message) == (403, True)


def test_a_read_only_request_changes_nothing(db):
    db.table("CREATE TABLE t AS SELECT 1 AS a; CREATE SEQUENCE s")
    for sql in (
        "INSERT INTO t VALUES (2)",
        "WITH x AS (DELETE FROM t RETURNING *) FROM x",
        "EXPLAIN ANALYZE DELETE FROM t",
        "PREPARE p AS DELETE FROM t; EXECUTE p",
        "BEGIN READ WRITE; DROP TABLE t; COMMIT",
        "CREATE OR REPLACE TABLE t AS SELECT 2",
        "CREATE MACRO m() AS 1",
        "SELECT nextval('s')",
        "CHECKPOINT",
    ):
        error = db.error(sql, context=Context(read_only=True))
        assert (error.status, error.code) == (403, "read_only"), sql
    for attempt in (
        lambda context: db.upload("u", pa.table({"a": [1]}), context=context),
        lambda context: db.engine.drop("t", context),
        lambda context: db.engine.backup(context),
    ):
        with pytest.raises(RequestError, match="read-only"):
            attempt(Context(read_only=True))
    scratch = "CREATE TEMP TABLE x AS FROM t; INSERT INTO x VALUES (5); FROM x"
    assert db.rows(scratch, context=Context(read_only=True)) == [(1,), (5,)]
    assert db.rows("SELECT a, nextval('s') FROM t") == [(1, 1)]
