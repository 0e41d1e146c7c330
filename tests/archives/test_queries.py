"""Queries over an attached store give DuckDB's answers over its rows, and read only the chunks that they need."""

import datetime

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import einquery
from generate.compare import assert_same
from support.servers import start
from support.stores import on_kernels, reads, weather, write_store

WEATHER = weather()
CHUNKS = {"time": 30, "lat": 4, "lon": 6}  # 14 by 2 by 2, and short at each far edge
MARCH = "time >= '2020-03-01' AND time < '2020-03-31'"  # exactly the third chunk of days
HELPERS = """
    CREATE TABLE sites AS FROM (VALUES ('a', 60.0::DOUBLE, 0::FLOAT), ('b', -40, 90), ('c', 60, 90)) t(site, lat, lon);
    CREATE TABLE weights AS SELECT (10 * range)::FLOAT AS lon, k, (range + k) / 7 AS w FROM range(10), range(3) t(k);
    CREATE VIEW celsius AS SELECT time AS day, lat, heat - 273.15 AS c FROM era;
    CREATE SCHEMA lab; CREATE VIEW lab.wet AS FROM era WHERE rain > 0.5;
    CREATE MACRO during(m) AS TABLE FROM era WHERE month(time) = m"""


@pytest.fixture(scope="module")
def oracle():
    with duckdb.connect() as connection:
        rows = pa.Table.from_pandas(WEATHER.to_dataframe().reset_index())  # noqa: F841
        connection.execute(f"SET TimeZone = 'UTC'; CREATE TABLE era AS FROM rows; {HELPERS}")
        yield connection


@pytest.fixture(scope="module", params=["whole", "streamed"])
def db(request, device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    budget = {"host_memory": 1 << 20} if request.param == "streamed" else {}
    with start(device=device, read_dirs=[folder], **budget) as server, einquery.connect(server.flight_url) as client:
        client.attach("era", write_store(folder / "era.zarr", WEATHER, **CHUNKS))
        client.sql(HELPERS)
        yield client


def check(db, oracle, sql, params=None, **options):
    result = db.sql(sql, params, **options)
    assert_same(result.to_arrow(), oracle.sql(sql, params=params).to_arrow_table(), tolerance=1e-6)
    return result.stats


ON_KERNELS = {
    "SELECT avg(heat), max(heat), count(heat), min(heat) FROM era": {"heat": 56},
    "SELECT lat, lon, avg(heat), stddev(rain) FROM era GROUP BY ALL": {"heat": 56, "rain": 56},
    "SELECT month(time) m, lat, avg(heat) FROM era GROUP BY ALL": {"heat": 56},
    "SELECT dayofweek(time) d, sum(kind), min(kind), avg(kind) FROM era GROUP BY ALL": {"kind": 56},
    f"SELECT lon, sum(heat) FROM era WHERE {MARCH} GROUP BY ALL": {"heat": 4},
    f"SELECT time, avg(heat * rain) FROM era WHERE {MARCH} AND lat > 0 GROUP BY ALL": {"heat": 2, "rain": 2},
    "SELECT time, heat * 2 FROM era WHERE lat = -60 AND lon = 90": {"heat": 14},
    "SELECT max(rain) FROM era WHERE year(time) = 2021 AND lon IN (0, 50)": {"rain": 4},
    "SELECT count(*) FROM era WHERE heat > 290 AND day(time) = 1 AND month(time) < 3": {"heat": 16},
    "SELECT site, avg(heat) FROM era JOIN sites USING (lat, lon) GROUP BY ALL": {"heat": 56},
    f"SELECT time, lat, k, sum(rain * w) FROM era JOIN weights USING (lon) WHERE {MARCH} GROUP BY ALL": {"rain": 4},
    "SELECT lat, avg(c) FROM celsius WHERE day < '2020-01-20' GROUP BY ALL": {"heat": 4},
    f"SELECT lat, avg(heat) FROM lab.wet WHERE {MARCH} GROUP BY ALL": {"heat": 4, "rain": 4},
    "SELECT sum(rain) FROM during(7)": {"rain": 8},
    "SELECT time, avg(rain) OVER (ORDER BY time ROWS 6 PRECEDING) FROM era WHERE lat = 60 AND lon = 0": {"rain": 14},
    "SELECT lat, arg_max(time, rain) FROM era WHERE lon = 0 GROUP BY ALL": {"rain": 28},
    """WITH m AS (SELECT lat, lon, avg(heat) mean FROM era GROUP BY ALL)
       SELECT time, max(heat - mean) FROM era JOIN m USING (lat, lon) GROUP BY ALL""": {"heat": 56},
}


@pytest.mark.parametrize("sql", ON_KERNELS)
def test_kernels_read_the_chunks_that_filters_and_columns_choose(db, oracle, sql):
    stats = check(db, oracle, sql)
    assert on_kernels(stats), stats["declined"]
    assert reads(stats) == reads(db.explain(sql)) == ON_KERNELS[sql]


@pytest.mark.parametrize("sql", ON_KERNELS)
def test_duckdb_reads_the_same_chunks(db, oracle, sql):
    stats = check(db, oracle, sql, route="never")
    assert not on_kernels(stats) and reads(stats) == ON_KERNELS[sql]


IN_DUCKDB = {
    f"FROM era WHERE {MARCH} AND lon > 55": {"heat": 2, "rain": 2, "kind": 2},
    "SELECT DISTINCT time, lat FROM era": {},
    "SELECT lat, mad(rain) FROM era WHERE month(time) = 3 GROUP BY ALL": {"rain": 8},
    "SELECT count(DISTINCT kind) FROM era WHERE lat = 20 AND kind IN (1, 2, 5)": {"kind": 28},
    "SELECT lon FROM era WHERE kind = 3 AND time = '2020-06-01'": {"kind": 4},
    """SELECT count(DISTINCT rain)
       FROM (FROM era WHERE time < '2020-01-09' UNION ALL FROM era WHERE lat = 60 AND lon = 0)""": {"rain": 17},
    """WITH e AS (FROM era) SELECT mad(a.rain - b.rain) FROM e a JOIN e b USING (lat, lon)
       WHERE a.time = '2020-03-01' AND b.time = '2021-02-01'""": {"rain": 8},
    f"SELECT site, mad(rain) FROM sites s LEFT JOIN era e ON s.lat = e.lat AND {MARCH} GROUP BY ALL": {"rain": 4},
    f"SELECT mad(e.rain), count(*) FROM era e LEFT JOIN sites s ON s.lat = e.lat AND {MARCH}": {"rain": 56},
    f"SELECT count(*) FROM sites s LEFT JOIN era e USING (lat) WHERE e.time IS NULL OR ({MARCH})": {},
    f"SELECT mad(r) FROM (SELECT time, lag(rain) OVER (ORDER BY time, lat, lon) r FROM era) WHERE {MARCH}": {
        "rain": 56
    },
    "SELECT mad(rain) FROM (FROM era ORDER BY rain LIMIT 999) WHERE lat > 0": {"rain": 56},
    f"SELECT * FROM (SELECT time, mad(rain) FROM era GROUP BY ROLLUP (time)) WHERE time IS NULL OR ({MARCH})": {
        "rain": 56
    },
    f"SELECT * FROM (SELECT time, mad(rain) FROM era GROUP BY time) WHERE {MARCH}": {"rain": 4},
    f"SELECT site, (SELECT mad(rain) FROM era e WHERE e.lat = s.lat AND {MARCH}) FROM sites s": {"rain": 4},
    f"SELECT sum(rain) FROM (FROM era WHERE {MARCH}) e ASOF JOIN sites s ON e.lat >= s.lat": {"rain": 4},
    "SELECT sum(rain) FROM era WHERE time > '2030-01-01'": {"rain": 0},
    "SELECT mad(rain) FROM era WHERE time::DATE < current_date AND time >= '2021-02-01'": {"rain": 4},
}


@pytest.mark.parametrize("sql", IN_DUCKDB)
def test_a_scan_leaves_out_only_rows_that_cannot_matter(db, oracle, sql):
    check(db, oracle, sql)
    chosen = reads(check(db, oracle, sql, route="never"))
    assert {name: count for name, count in chosen.items() if count} == {k: n for k, n in IN_DUCKDB[sql].items() if n}


@pytest.mark.parametrize("route", ["auto", "never"])
@pytest.mark.parametrize(
    "select",
    [
        "SELECT lat, avg(heat) FROM era WHERE {} GROUP BY ALL",
        "SELECT month(time) m, lat, lon, avg(heat) FROM era WHERE {} GROUP BY ALL",
        "SELECT dayofweek(time) m, lon, max(heat) FROM era WHERE {} GROUP BY ALL",
        "SELECT date_trunc('week', time) w, count(heat) FROM era WHERE {} GROUP BY ALL",
        "SELECT time, lat, heat + 1 FROM era WHERE {}",
        "SELECT day, avg(c) FROM celsius WHERE {} GROUP BY ALL",
    ],
)
def test_a_range_of_parameters_chooses_the_chunks_and_is_planned_once(db, oracle, select, route):
    sql = select.format(f"{'day' if 'celsius' in select else 'time'} BETWEEN $1 AND $2")
    for run, (first, chunks) in enumerate([(60, 8), (100, 8), (239, 12), (380, 8)]):
        days = [datetime.datetime(2020, 1, 1) + datetime.timedelta(first + n) for n in (0, 40)]
        stats = check(db, oracle, sql, days, route=route)
        assert reads(stats) == {"heat": chunks}
        assert not (run and stats["planned"]) and (route == "never" or on_kernels(stats))
    assert not any(reads(check(db, oracle, sql, days[::-1], route=route)).values())


def test_einsum_reads_it_as_any_table(db):
    heat, rain = np.nan_to_num(WEATHER.heat.values), WEATHER.rain.values
    named = {name: {"table": "era", "value": name} for name in WEATHER.data_vars}
    weights = np.arange(10.0)
    result = db.einsum("tyx,x->ty", named["rain"], WEATHER.lon.copy(data=weights))
    np.testing.assert_allclose(result.to_numpy(), rain @ weights)
    assert reads(result.stats) == {"rain": 56}
    sums = db.einsum("tyx->xy", named["heat"]).to_numpy()
    assert sums.dtype == np.float32
    np.testing.assert_allclose(sums, heat.sum(0, np.float64).T, rtol=1e-5)
    np.testing.assert_array_equal(db.einsum("tyx->y", named["kind"]).to_numpy(), WEATHER.kind.sum(["time", "lon"]))
    db.einsum("tyx->tyx", named["heat"], into="copied")
    np.testing.assert_array_equal(db.einsum("tyx->tyx", "copied").to_numpy(), heat)
    inside = db.sql(f"SELECT v FROM einsum('tyx->', (SELECT time, lat, lon, rain FROM era WHERE {MARCH}))")
    assert inside.to_numpy() == pytest.approx(rain[60:90].sum()) and reads(inside.stats) == {"rain": 4}
    view = db.einsum("ty->y", {"table": "celsius", "dims": ["day", "lat"], "value": "c"}).to_xarray()
    np.testing.assert_allclose(
        view.sortby(view.dims[0]), (WEATHER.heat - 273.15).sum(["time", "lon"]).sortby("lat"), rtol=1e-4
    )


def test_a_copy_of_part_of_it_reads_only_that_part(db):
    assert reads(db.sql(f"CREATE TABLE march AS SELECT time, lat, lon, rain FROM era WHERE {MARCH}").stats) == {
        "rain": 4
    }
    assert db.sql("SELECT sum(rain) FROM march").to_numpy() == pytest.approx(WEATHER.rain[60:90].sum().item())


def test_a_gradient_sees_all_of_its_loss_whatever_rows_are_asked_for(db):
    loss = "WITH loss AS (SELECT sum(rain) ** 2 FROM era WHERE lat = 60)"
    slopes = db.sql(f"{loss} SELECT grad(loss, rain) AS v FROM era WHERE {MARCH} AND lat = 60").to_arrow()["v"]
    np.testing.assert_allclose(slopes, np.full(300, 2 * WEATHER.rain.sel(lat=60).sum()))


def test_duckdb_adds_a_small_table_up_in_the_same_order_every_time(db):
    sums = {db.sql("SELECT sum(rain / 7) FROM era", route="never").to_numpy().item() for _ in range(20)}
    assert len(sums) == 1
