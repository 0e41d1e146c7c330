"""A parameter reaches DuckDB with the type and value that it would have in this process."""

import datetime
import decimal

import duckdb
import numpy as np
import pandas
import pytest

import einquery
from support.servers import start

MATRIX = np.random.default_rng(0).standard_normal((5, 7))
SHOW = "SELECT typeof($1), $1::TEXT"


def shown(db, value):
    return tuple(column[0].as_py() for column in db.sql(SHOW, [value]).to_arrow().columns)


@pytest.mark.parametrize(
    "value",
    [
        *(MATRIX[0].astype(kind) for kind in ("f2", "f4", ">f8", "i1", "i8", "?")),
        MATRIX.T[::2],
        MATRIX.reshape(5, 7, 1),
        MATRIX[:, :0],
        np.ma.masked_less(MATRIX[0], 0),
        np.array([2**64 - 1], "u8"),
        MATRIX.tolist(),
        [float("inf"), -0.0, float("nan")],
        [[1.0], [2.0, 3.0]],
        [[1.0], None],
        [1.5, None],
        [2**70, 1],
        [],
        {"a": [1.5]},
        np.float32(0.1),
        decimal.Decimal("1.50"),
        datetime.datetime(2020, 1, 2, 3, 4, 5, 6),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_parameter_binds_as_in_duckdb(db, value):
    plain = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    assert shown(db, value) == duckdb.execute(SHOW, [plain]).fetchall()[0]


def test_vectors_keep_their_places_among_other_parameters(db):
    params = {"a": MATRIX[0].astype("f4")[:1], "n": 2, "b": MATRIX[1].tolist(), "d": datetime.date(2020, 1, 2)}
    (row,) = db.sql("SELECT $a AS a, $n AS n, $b AS b, $d AS d", params).to_arrow().to_pylist()
    assert row == {**params, "a": params["a"].tolist()}


def test_large_arrays_arrive_whole_and_within_the_limit():
    wide = np.random.default_rng(1).standard_normal((40, 300)).T
    with start(max_request_bytes=200_000) as server, einquery.connect(server.flight_url) as db:
        (row,) = db.sql("SELECT ? AS a, ? AS b", [np.arange(3, dtype="i1"), wide]).to_arrow().to_pylist()
        assert row == {"a": [0, 1, 2], "b": wide.tolist()}
        assert db.explain("SELECT len(?)", [wide])["steps"]
        with pytest.raises(einquery.Error, match="max-request-bytes"):
            db.sql("SELECT len(?)", [np.zeros(3_000_000)])


@pytest.mark.parametrize("route", ["always", "never"])
def test_nanoseconds_are_kept_or_refused(db, route):
    text = "2020-01-02 03:04:05.000000007"
    assert shown(db, np.datetime64(text)) == shown(db, pandas.Timestamp(text)) == ("TIMESTAMP_NS", text)
    assert shown(db, pandas.Timestamp(text, tz="Asia/Tokyo"))[1] == "2020-01-01 18:04:05.000000007+00"
    assert shown(db, [pandas.Timestamp(text), None])[1] == f"['{text}', NULL]"
    db.sql("CREATE OR REPLACE TABLE ticks AS SELECT make_timestamp_ns(range) AS t, 1.0e0 AS v FROM range(10)")
    for last in (3, 7):
        total = db.sql("SELECT sum(v) FROM ticks WHERE t < ?", [np.datetime64(last, "ns")], route=route)
        assert total.to_numpy() == last
    with pytest.raises(einquery.Error, match="microseconds"):
        shown(db, pandas.Timedelta(1001))
