"""A database that a release stored opens whole. Run this file to store one for a new format version."""

import gzip
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pytest
import xarray as xr

import einquery
from einquery_server.database.catalog.meta import FORMAT_VERSION
from support.servers import start
from support.stores import write_store

RELEASED = Path(__file__).parent / "released"

HALVES = np.arange(6, dtype=np.float16).reshape(2, 3) / 4
WEATHER = xr.Dataset(
    {"heat": (("day", "lat"), [[1.5, np.nan, 3.0], [4.0, 5.0, 6.5]], {"units": "K", "range": np.float32([0, 400])})},
    {"day": np.array(["2020-02-28", "2020-02-29"], "datetime64[ns]"), "lat": [60.0, 0.0, -60.0], "height": 2},
    {"title": "Tromsø", "version": (1, 2)},
)
OBJECTS = """
CREATE SCHEMA lab; CREATE TYPE mood AS ENUM ('up', 'down'); CREATE SEQUENCE ids;
CREATE TABLE lab.days (id INT PRIMARY KEY DEFAULT nextval('ids'), m mood); INSERT INTO lab.days (m) VALUES ('down');
CREATE MACRO twice(x) AS 2 * x; CREATE VIEW total AS SELECT twice(sum(v)) AS v FROM halves
"""
STORE = "/tmp/einquery-released/weather.zarr"  # a file of format 2 or later has it attached


def store():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "db.duckdb")
        write_store(STORE, WEATHER.drop_vars("height").drop_attrs(), day=1)
        with start(database=str(path), read_dirs=[STORE]) as server, einquery.connect(server.flight_url) as db:
            db.attach("in_place", STORE)
            db.upload("halves", HALVES, dims=("row", "col"))
            db.upload("weather", WEATHER)
            db.sql(OBJECTS)
        with open(RELEASED / f"format-{FORMAT_VERSION}.duckdb.gz", "xb") as file:
            file.write(gzip.compress(path.read_bytes(), mtime=0))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_database_opens_whole(tmp_path, version):
    path = tmp_path / "db.duckdb"
    path.write_bytes(gzip.decompress((RELEASED / f"format-{version}.duckdb.gz").read_bytes()))
    with start(database=str(path)) as server, einquery.connect(server.flight_url) as db:
        described = db.describe("halves")
        assert (described["dims"], described["element_types"]) == (["row", "col"], {"v": "float16"})
        np.testing.assert_array_equal(db.sql("FROM halves").to_numpy(), HALVES)
        xr.testing.assert_identical(db.sql("FROM weather").to_xarray(value=["heat"]), WEATHER)
        assert db.sql("FROM total").to_arrow().to_pylist() == [{"v": 7.5}]
        days = db.sql("INSERT INTO lab.days (m) VALUES ('up'); SELECT id, m::VARCHAR AS m FROM lab.days ORDER BY id")
        assert days.to_arrow().to_pylist() == [{"id": 1, "m": "down"}, {"id": 2, "m": "up"}]


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_its_attached_table_is_read_again(tmp_path, version):
    path = tmp_path / "db.duckdb"
    path.write_bytes(gzip.decompress((RELEASED / f"format-{version}.duckdb.gz").read_bytes()))
    with duckdb.connect(path) as offline:
        query = "UPDATE _einquery.tables SET meta = replace(meta, ?, ?)"
        offline.execute(
            query, [STORE, write_store(tmp_path / "moved.zarr", WEATHER.drop_vars("height").drop_attrs(), day=1)]
        )
    with start(database=str(path), read_dirs=[tmp_path]) as server, einquery.connect(server.flight_url) as db:
        assert db.describe("in_place")["dims"] == ["day", "lat"]
        assert db.sql("SELECT sum(heat) FROM in_place").to_numpy() == 20


if __name__ == "__main__":
    store()
