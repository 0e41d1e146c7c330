"""Dates of every CF calendar load, come back, and are taken apart as cftime and xarray take them."""

import cftime
import numpy as np
import pytest
import xarray

import einquery
from einquery import calendars, loaders

pytestmark = pytest.mark.filterwarnings("ignore::cftime.CFWarning", "ignore::xarray.SerializationWarning")

CALENDARS = ["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"]
PARTS = ("year", "month", "day", "dayofyear")


def series(calendar, start, days):
    times = cftime.num2date(np.asarray(days) + 0.75, f"days since {start}", calendar)
    return xarray.DataArray(np.arange(len(times)) % 17.0, {"time": times}, name="x")


def store(db, array):
    db.upload("t", array, mode="replace")


def parts(db, calendar):
    calls = ", ".join(f"cf_{part}(time, '{calendar}')" for part in PARTS)
    return [tuple(row.values()) for row in db.sql(f"SELECT {calls} FROM t ORDER BY time").to_arrow().to_pylist()]


@pytest.mark.parametrize("calendar", CALENDARS)
@pytest.mark.parametrize(
    ("start", "days"),
    [("1968-01-01", range(1900)), ("1580-01-01", range(1200)), ("1500-02-20", range(20)), ("1300-03-01", range(20)),
     ("0001-01-01", range(-1900, 400)), ("0001-01-01", range(-360, 0)), ("0001-01-01", range(0, 5_000_000, 4999))],
    ids=["1970", "the reform", "a Julian leap day", "after one", "year 0", "1 BC", "millennia"],
)  # fmt: skip
def test_any_date_comes_back_and_has_its_parts(db, calendar, start, days):
    array = series(calendar, start, days)
    store(db, array)
    xarray.testing.assert_identical(db.sql("FROM t").to_xarray(), array)
    assert parts(db, calendar) == [(t.year, t.month, t.day, t.dayofyr) for t in array.time.values]


@pytest.mark.parametrize("calendar", [*CALENDARS, "gregorian", "365_day", "366_day"])
def test_a_climatology_on_kernels_is_xarrays(db, tmp_path, calendar):
    series(calendar, "1999-06-01", range(1200)).to_netcdf(tmp_path / "a.nc")
    array = xarray.load_dataarray(tmp_path / "a.nc")
    if array.time.dtype == object:
        db.sql("DROP MACRO IF EXISTS cf_year")  # which the load must add
    else:
        db.sql(calendars.macros())
    loaders.load(db, tmp_path / "a.nc", "t", mode="replace", note=print)
    expected = array[array.time.dt.year.isin([2000, 2001])].groupby("time.dayofyear").mean()
    sql = f"""SELECT cf_dayofyear(time, '{calendar}') AS dayofyear, avg(x) AS x FROM t
        WHERE cf_year(time, '{calendar}') BETWEEN 2000 AND 2001 GROUP BY ALL"""
    result = db.sql(sql, route="always")
    xarray.testing.assert_allclose(result.to_xarray(), expected)
    assert not result.stats["declined"]
    assert any(step["op"] not in ("duckdb", "load", "view", "emit") for step in result.stats["steps"])


@pytest.mark.parametrize("calendar", CALENDARS)
def test_the_type_of_the_column(db, calendar):
    db.upload("t", series(calendar, "2000-02-27", range(5)), mode="replace")
    is_timestamp = calendar in ("standard", "proleptic_gregorian", "noleap")
    assert db.describe("t")["columns"][0]["type"] == ("TIMESTAMP" if is_timestamp else "BIGINT")


@pytest.mark.parametrize(("stored", "named"), [("360_day", "noleap"), ("noleap", "360_day"), ("julian", "lunar")])
def test_a_calendar_that_the_column_cannot_have_is_an_error(db, stored, named):
    store(db, series(stored, "2000-01-01", range(3)))
    for part in PARTS:
        with pytest.raises(einquery.Error, match=f"no time of a calendar named {named}"):
            db.sql(f"SELECT cf_{part}(time, '{named}') FROM t")


@pytest.mark.parametrize("calendar", ["noleap", "360_day"])
def test_years_that_take_the_name_of_the_time_stay_years(db, calendar):
    store(db, series(calendar, "2000-01-01", [0, 400]))
    yearly = db.sql(f"SELECT cf_year(time, '{calendar}') AS time, avg(x) AS x FROM t GROUP BY 1").to_xarray()
    assert yearly.time.values.tolist() == [2000, 2001]


def test_times_of_another_calendar_are_not_appended(db):
    store(db, series("360_day", "2000-01-01", range(3)))
    db.upload("t", series("360_day", "2001-01-01", range(3)), mode="append")
    with pytest.raises(einquery.Error, match=r"360_day calendar.*julian"):
        db.upload("t", series("julian", "2002-01-01", range(3)), mode="append")
