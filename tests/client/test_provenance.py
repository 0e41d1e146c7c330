"""What a result, and a table made from one, keep of an uploaded Dataset."""

import numpy as np
import pytest
import xarray

KELVIN = {"units": "K", "standard_name": "air_temperature", "source": "a model"}
WEATHER = xarray.Dataset(
    {"t": (("level", "lat", "lon"), np.arange(24.0).reshape(3, 2, 4) ** 2, KELVIN)},
    {
        "level": ("level", ["low", "mid", "high"], {"axis": "Z"}),
        "lat": ("lat", [60.0, 30.0], {"units": "degrees_north"}),
        "lon": [0.0, 90.0, 180.0, 270.0],
        "area": ("lat", [0.5, 0.9]),
    },
    {"title": "Weather"},
)


@pytest.fixture(scope="module", autouse=True)
def tables(db):
    db.upload("weather", WEATHER)
    db.sql("CREATE VIEW spread AS SELECT level, lat, var_pop(t) AS t FROM weather GROUP BY ALL")


@pytest.mark.parametrize("route", ["always", "never"])
@pytest.mark.parametrize("kind", ["", "TEMP"])
def test_a_table_made_by_a_query_keeps_order_and_attributes(db, kind, route):
    with db.session() as session:
        session.sql(
            f"CREATE OR REPLACE {kind} TABLE zonal AS SELECT level, lat, avg(t) AS t FROM weather GROUP BY ALL",
            route=route,
        )
        for _ in range(2):
            made = session.sql("FROM zonal", route=route).to_xarray(value=["t"])
            xarray.testing.assert_identical(made, WEATHER.mean("lon", keep_attrs=True))
            session.sql(f"CREATE OR REPLACE {kind} TABLE zonal AS FROM zonal", route=route)


def test_a_replaced_table_is_no_source(db):
    db.sql("CREATE OR REPLACE TABLE made AS FROM weather; CREATE OR REPLACE TABLE made AS SELECT 1 AS lat, 2.5e0 AS t")
    assert db.describe("made")["attrs"] is None


def attrs_of(db, sql):
    for _ in range(3):  # a kept plan answers the later ones
        attrs = db.sql(sql, route="always").to_xarray(value="t").attrs
    db.sql(f"CREATE OR REPLACE TABLE made AS {sql}")
    assert db.sql("FROM made").to_xarray(value="t").attrs == attrs
    return attrs


@pytest.mark.parametrize(
    "call",
    [
        "avg(t)",
        "stddev(t)::FLOAT",
        "max(t) - min(t)",
        "sum(t * cos(radians(lat))) / sum(cos(radians(lat)))",
        "sqrt(sum(t ** 2) / count(*))",
        "percentile_cont(0.9) WITHIN GROUP (ORDER BY t)",
        "coalesce(max(CASE WHEN t > 3 THEN t END), 0)",
    ],
)
def test_a_column_in_the_same_units_keeps_them(db, call):
    assert attrs_of(db, f"SELECT lon, {call} AS t FROM weather GROUP BY lon") == KELVIN


@pytest.mark.parametrize(
    "call", ["var_pop(t)", "variance(t)", "avg(t * t)", "count(t)", "avg(t) - 273.15", "max(t) / 100", "corr(t, lat)"]
)
def test_a_column_in_other_units_does_not(db, call):
    assert attrs_of(db, f"SELECT lon, {call} t FROM weather GROUP BY lon") == {"source": "a model"}


@pytest.mark.parametrize(
    ("sql", "keeps"),
    [
        ("FROM spread", False),
        ("SELECT level, lat, sqrt(s.t) AS t FROM spread s", True),
        ("WITH v(lat, t) AS (SELECT lat, var_samp(t) FROM weather GROUP BY lat) SELECT * FROM v", False),
        ("SELECT * REPLACE (t * t AS t) FROM weather", False),
        ("SELECT w.* REPLACE (w.t - m AS t) FROM weather w, (SELECT avg(t) AS m FROM weather)", True),
    ],
)
def test_units_are_followed_through_views_and_subqueries(db, sql, keeps):
    assert ("units" in attrs_of(db, sql)) == keeps
