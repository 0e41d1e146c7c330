"""What is inferred of a table, what stays resident, and what explain says of it."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import einquery
from einquery_server.tensor import scatter, source
from support.servers import start
from support.statements import first_run, scans

PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j"


@pytest.mark.parametrize(
    ("order", "where", "axes", "layout", "repacked"),
    [
        ("i, k", "true", "ik", "(6,8):(8,1)", False),
        ("k, i", "true", "ki", "(8,6):(6,1)", False),
        ("i DESC, hash(k)", "true", "ik", "(6,8):(8,1)", False),
        ("i // 3, k // 4, i, k", "true", "ik", "((3,2),(4,2)):((4,24),(1,12))", False),
        ("k // 2, i // 2, i, k", "true", "ik", "(6,(2,4)):(2,(1,12))", False),
        ("i // 4, k // 3, i, k", "true", "ik", "(6,8):(8,1)", True),
        ("i, k", "k <= i + 2", "ik", "(6,8):(8,1)", True),
    ],
)
def test_layout_of_the_rows(cpu_twins, order, where, axes, layout, repacked):
    cpu_twins.grid("a", i=6, k=8, order=order, where=where)
    cpu_twins.grid("b", k=8, j=3)
    assert "contract" in cpu_twins.kernels(PRODUCT)
    described = cpu_twins.db.describe("a")
    assert "".join(axis["name"] for axis in described["axes"]) == axes
    assert (described["layout"], described["repacked"]) == (layout, repacked)
    assert described["density"] == (1 if where == "true" else 33 / 48)


def test_a_primary_key_is_a_hint_and_wrong_dims_are_harmless(cpu_twins):
    cpu_twins.grid("a", i=6, k=8, value="INTEGER", order="hash(i, k)")
    cpu_twins.run("CREATE TABLE keyed (v INT, k INT, i INT, PRIMARY KEY (i, k)); INSERT INTO keyed BY NAME FROM a")
    assert {axis["name"] for axis in cpu_twins.db.describe("keyed")["axes"]} == {"i", "k"}
    cpu_twins.db.upload("a", cpu_twins.oracle.sql("FROM a").to_arrow_table(), dims=["i"], mode="replace")
    assert cpu_twins.kernels("SELECT k, SUM(v) FROM a GROUP BY k")


def test_tensors_stay_resident_until_their_table_is_rewritten(twins):
    twins.grid("a", i=6, k=8)
    twins.grid("b", k=8, j=3)
    assert scans(twins.check(PRODUCT)) == ["a", "b"]
    warm = twins.check(PRODUCT)
    assert scans(warm) == []
    assert all(step["cached"] for step in warm["steps"] if step["op"] == "load")
    assert twins.device in twins.db.describe("a")["resident"]
    twins.run("UPDATE b SET v = v + 1")
    assert scans(twins.check(PRODUCT)) == ["b"]


def test_a_slice_is_a_view(twins):
    twins.grid("a", n=3, i=6, k=8)
    twins.grid("b", k=8, j=3)
    twins.check("SELECT n, i, j, SUM(a.v * b.v) FROM a JOIN b USING (k) GROUP BY ALL")
    stats = twins.check(PRODUCT.replace("GROUP", "WHERE n = 1 AND i BETWEEN 2 AND 4 AND k % 2 = 0 GROUP"))
    assert scans(stats) == []
    [contract] = [step for step in stats["steps"] if step["op"] not in ("load", "emit")]
    assert contract["layouts"] == ["(3,4):(8,2)", "(4,3):(6,1)"]


def test_uploads_and_results_need_no_scan(device_db):
    a, b = np.arange(12.0).reshape(3, 4), np.arange(8.0).reshape(4, 2)
    device_db.upload("a", a, dims=("i", "k"), mode="replace")
    device_db.upload("b", b, dims=("k", "j"), mode="replace")
    assert scans(device_db.sql(f"CREATE OR REPLACE TABLE c AS {PRODUCT}", route="always").stats) == []
    result = device_db.sql("SELECT j, SUM(v) FROM c GROUP BY j", route="always")
    assert scans(result.stats) == []
    np.testing.assert_array_equal(result.to_numpy(), (a @ b).sum(0))


def test_sixteen_bit_uploads_stay_two_bytes_a_cell(device_db):
    half = np.arange(12, dtype=np.float16).reshape(3, 4)
    device_db.upload("h", half, dims=("i", "k"), mode="replace")
    for _ in ("as uploaded", "scanned again"):
        result = device_db.sql("SELECT i, SUM(v) FROM h GROUP BY i", route="always")
        assert [step["dtype"] for step in result.stats["steps"] if step.get("tensor") == "h.v"] == ["float16"]
        np.testing.assert_array_equal(result.to_numpy(), half.sum(1))
        device_db.sql("ALTER TABLE h RENAME TO h2; ALTER TABLE h2 RENAME TO h")


def test_the_host_budget_evicts_and_refuses_nothing():
    with start(host_memory=300_000) as server, einquery.connect(server.flight_url, progress=False) as db:
        arrays = {f"t{n}": np.full((100, 100), float(n)) for n in range(8)}
        for name, array in arrays.items():
            db.upload(name, array, dims=("i", "k"))
        for name, array in arrays.items():
            total = db.sql(f"SELECT i, SUM(v) FROM {name} GROUP BY i", route="always").to_numpy()
            np.testing.assert_array_equal(total, array.sum(1))
            assert 0 < server.engine.counters()["host_cache_bytes"] <= 300_000
        outer = db.sql(
            "SELECT SUM(s) FROM (SELECT SUM(x.v * y.v) s FROM t1 x, t2 y WHERE x.k < 9 AND y.k < 9 "
            "GROUP BY x.i, x.k, y.i, y.k HAVING s > random())",
            route="always",
        )
        assert outer.to_numpy() == 2 * 900 * 900
        assert any("memory" in reason for reason in outer.stats["declined"])


def test_explain_shows_the_fold_and_runs_nothing(http, cpu_twins):
    cpu_twins.grid("a", n=2, i=6, k=8)
    cpu_twins.grid("b", n=2, k=8, j=3)
    sql = "CREATE TABLE never_made AS SELECT n, i, j, SUM(a.v * b.v) FROM a JOIN b USING (n, k) GROUP BY ALL"
    plan = http.post("/v1/explain", json={"sql": sql, "options": {"route": "always"}}).json()
    [contract] = [step for step in plan["steps"] if step["op"] == "contract"]
    assert contract["fold"] == {"M": "i=6", "N": "j=3", "K": "k=8", "batch": "n=2"}
    assert contract["layouts"] == ["(2,6,8):(48,8,1)", "(2,8,3):(24,3,1)"]
    assert "elapsed_ms" not in contract
    assert "never_made" not in [table["name"] for table in cpu_twins.db.tables()]


@pytest.mark.parametrize(("chunks", "repacked"), [({"time": 4, "lat": 3}, False), ({"time": 5, "lon": 3}, True)])
def test_tables_from_xarray_sql(cpu_twins, chunks, repacked):
    xarray_sql = pytest.importorskip("xarray_sql")
    rng = np.random.default_rng(0)
    temperature = np.where(rng.random((12, 6, 4, 2)) < 0.1, np.nan, rng.normal(280, 5, (12, 6, 4, 2)))
    dims = ("time", "lat", "lon", "lead")
    dataset = xr.Dataset(
        {"t": (dims, temperature.astype("f4")), "q": (dims, rng.random((12, 6, 4, 2)))},
        {
            "time": pd.date_range("2020-01-01", periods=12, freq="6h", unit="ns"),
            "lat": np.linspace(60, 10, 6, dtype="f4"),
            "lon": ["w", "c", "e", "x"],
            "lead": pd.to_timedelta([6, 12], unit="h"),
        },
    )
    rows = xarray_sql.read_xarray(dataset, chunks=chunks).read_all()
    cpu_twins.db.upload("grid", rows, mode="replace")
    cpu_twins.oracle.register("rows", rows)
    cpu_twins.oracle.execute("CREATE OR REPLACE TABLE grid AS FROM rows")
    described = cpu_twins.db.describe("grid")
    assert {axis["name"]: axis["extent"] for axis in described["axes"]} == dict(dataset.sizes)
    assert described["repacked"] == repacked
    for sql in [
        "SELECT lat, hour(time), AVG(t), MAX(q) FROM grid WHERE lon <> 'x' GROUP BY ALL",
        "SELECT time + lead, SUM(t * q * cos(radians(lat))) / SUM(q) FROM grid GROUP BY ALL",
        "SELECT a.lat, b.lat, SUM(a.q * b.q) FROM grid a JOIN grid b USING (time, lon, lead) GROUP BY ALL",
    ]:
        assert cpu_twins.kernels(sql)


@pytest.mark.parametrize(
    "sql",
    [
        PRODUCT,
        "SELECT i, j, SUM(a.v * b.v) FROM a JOIN b USING (k) WHERE a.v > b.v OR j < 2 GROUP BY ALL",
        "SELECT i, j, SUM(a.v * b.v) FROM a JOIN b USING (k) WHERE b.v > 0 GROUP BY ALL",
        "SELECT i, b.v, SUM(a.v) FROM a JOIN b USING (k) GROUP BY ALL",
        "SELECT i, j, SUM(a.v * atan(b.v)) FROM a JOIN b USING (k) GROUP BY ALL",
    ],
)
def test_a_plan_reused_over_new_values_sees_them(twins, sql):
    twins.grid("a", i=6, k=8)
    twins.grid("b", k=8, j=3)
    changes = ["v + 1 AS v", "v * v AS v", "-v AS v", "1 / v AS v", "floor(v) AS v", "7 - k AS k", "nullif(v, 1) AS v"]
    for change in changes:
        twins.run(f"CREATE OR REPLACE TABLE b AS SELECT * REPLACE ({change}) FROM b")
        twins.check(sql)


@pytest.mark.parametrize(("one_in", "operation"), [(5, "contract"), (100, "segments")])
def test_a_table_is_a_grid_or_is_compressed_by_how_full_it_is(cpu_twins, one_in, operation):
    cpu_twins.grid("a", i=400, k=400, where=f"hash(i, k) % {one_in} = 0")
    cpu_twins.grid("b", k=400, j=3)
    assert operation in cpu_twins.kernels(PRODUCT)


@pytest.mark.parametrize("table", ["a", "(FROM a LIMIT 19999) a"])
@pytest.mark.parametrize("kind", ["BIGINT", "VARCHAR", "FLOAT"])
def test_sparse_keys_of_any_type_share_one_compressed_axis(cpu_twins, kind, table):
    keys = ", ".join(f"(hash(n, '{key}') % 200)::{kind} AS {key}" for key in "ijk")
    cpu_twins.run(f"CREATE OR REPLACE TABLE a AS SELECT {keys}, n::DOUBLE AS v FROM range(20000) t(n)")
    cpu_twins.run(f"CREATE OR REPLACE TABLE b AS SELECT n::{kind} AS k, n::DOUBLE AS v FROM range(200) t(n)")
    stats = cpu_twins.check(PRODUCT.replace("FROM a", f"FROM {table}"))
    assert ["entries"] in [[axis.split("=")[0] for axis in step.get("axes", ())] for step in stats["steps"]]


@pytest.mark.parametrize("sample", [16, 1 << 16])
@pytest.mark.parametrize(("rows", "extent"), [(3000, 9), (3000, 50), (3000, 300), (300, 300)])
def test_rows_that_share_cells_all_count_at_any_density(cpu_twins, monkeypatch, sample, rows, extent):
    monkeypatch.setattr(scatter, "_SAMPLE", sample)
    keys = f"hash(n, 1) % {extent} AS i, hash(n, 2) % {extent} AS k, hash(n, 3) % 3 AS j"
    cpu_twins.run(f"CREATE OR REPLACE TABLE a AS SELECT {keys}, n::DOUBLE AS v FROM range({rows}) t(n)")
    for by in ("i, k", "i, k, j"):
        assert cpu_twins.kernels(f"SELECT {by}, SUM(v), COUNT(*) FROM a GROUP BY {by}")


@pytest.mark.parametrize(("others", "route", "stages"), [(3, "auto", 1), (3000, "auto", 2), (3, "always", 2)])
def test_auto_lets_duckdb_finish_the_little_that_follows_a_top_k(cpu_twins, others, route, stages):
    cpu_twins.grid("a", i=200, k=200)
    cpu_twins.grid("b", k=200, j=50)
    cpu_twins.grid("c", j=50, n=others)
    best = f"{PRODUCT} QUALIFY row_number() OVER (PARTITION BY i ORDER BY SUM(a.v * b.v) DESC, j) = 1"
    sql = f"WITH best AS ({best}) SELECT n, SUM(c.v) FROM best JOIN c ON best.j || '' < c.j || '' GROUP BY n"
    steps = cpu_twins.check(first_run(sql), route=route)["steps"]
    assert "nearest" in [step["op"] for step in steps]
    assert 1 + sum(step.get("computes") == "best" for step in steps) == stages


def test_a_repeated_query_runs_its_kernels_and_sees_every_write(twins):
    twins.grid("a", i=6, k=8)
    twins.grid("b", k=8, j=3)
    twins.run("CREATE OR REPLACE VIEW seen AS FROM b; CREATE OR REPLACE TABLE log (n INT)")
    sql = PRODUCT.replace("JOIN b", "JOIN seen b")
    for write in [
        "UPDATE a SET v = v + 1",
        "CREATE OR REPLACE VIEW seen AS FROM b WHERE j > 0",
        "DELETE FROM b WHERE k = 0",
    ]:
        assert [twins.kernels(sql) for _ in range(3)] == [["contract"]] * 3
        twins.run(write)
    for _ in range(3):
        twins.check(f"INSERT INTO log VALUES (1); {sql}")
    twins.check("SELECT COUNT(*) FROM log")
    twins.run("DROP TABLE a")
    with pytest.raises(einquery.Error, match="does not exist"):
        twins.db.sql(sql, route="always")


@pytest.mark.parametrize("order", ["n, k", "n DESC, k", "hash(n, k)"])
@pytest.mark.parametrize(
    "key",
    [
        "n * 1000",
        "(30 - n) * 1000",
        "n * n * n * n * n * n",
        "(9 - n) * 100_000_000",
        "(n * 1e17)::UBIGINT",
        "nullif(n - 20, 7)::INTEGER",
        "make_timestamp(n * n * 1_000_000)",
        "(n * 7.5)::DECIMAL(12, 2)",
    ],
)
def test_keys_that_outgrow_their_first_rows(cpu_twins, monkeypatch, key, order):
    monkeypatch.setattr(source, "_READ_WHOLE", 0)
    monkeypatch.setattr(source, "_BATCH", 2048)
    cells = f"SELECT {key} AS i, k, (n + k % 7)::DOUBLE AS v FROM range(100) a(n), range(90) b(k) ORDER BY {order}"
    cpu_twins.run(f"CREATE OR REPLACE TABLE a AS {cells}")
    assert cpu_twins.kernels("SELECT i, SUM(v * k) FROM a GROUP BY i")


def test_shuffled_keys_that_span_their_whole_type(cpu_twins):
    cells = "SELECT n::TINYINT AS i, k, (n * k)::DOUBLE AS v FROM range(-128, 128) a(n), range(5) b(k)"
    cpu_twins.run(f"CREATE OR REPLACE TABLE a AS {cells} ORDER BY hash(n, k)")
    assert cpu_twins.kernels("SELECT i, SUM(v) FROM a GROUP BY i")


def test_a_norm_joined_back_reads_its_table_once(twins):
    twins.grid("x", t=6, d=8)
    twins.grid("gain", d=8)
    stats = twins.check(
        """WITH energy AS (SELECT t, AVG(v * v) AS ms FROM x GROUP BY t)
        SELECT t, d, x.v * gain.v / sqrt(ms + 1e-5) AS v FROM x JOIN energy USING (t) JOIN gain USING (d)"""
    )
    on_device = [step for step in stats["steps"] if step["device"] == twins.device]
    assert sorted(step["tensor"] for step in on_device if step["op"] == "load") == ["gain.v", "x.v"]
    assert [step["op"] for step in on_device if "kernel" in step] == ["map"]
