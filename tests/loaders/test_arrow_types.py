"""Every Arrow type is stored with its values, or refused with the cause, by whichever way it is sent."""

import io
import random
import uuid
from decimal import Decimal

import numpy as np
import pandas
import polars
import pyarrow as pa
import pytest
from pyarrow import flight

from einquery import Error, loaders, sizes
from einquery.plain import plain
from support.arrow_values import random_array
from support.servers import ARROW, refusal
from support.uploads import ipc

LEVELS = ["low", "unused", "it's mid", "high"]


def column(db, sql="FROM t"):
    return db.sql(sql).to_arrow().column(0).to_pylist()


@pytest.fixture(params=["client", "flight", "http", "load"])
def send(request, db, http, server, tmp_path):
    def send_table(table):
        db.sql("DROP TABLE IF EXISTS t")
        batches = [piece for batch in table.to_batches() for piece in (batch[:0], batch)]
        if request.param == "client":
            db.upload("t", pa.RecordBatchReader.from_batches(table.schema, batches))
        elif request.param == "flight":
            with flight.connect(server.flight_url) as client:
                writer, _ = client.do_put(flight.FlightDescriptor.for_path("t"), table.schema)
                with writer:
                    for batch in batches:
                        writer.write_batch(batch)
        elif request.param == "http":
            response = http.put("/v1/tables/t", content=ipc(pa.Table.from_batches(batches), compression="zstd"))
            assert response.status_code == 200, response.text
        else:
            (tmp_path / "t.arrow").write_bytes(ipc(pa.Table.from_batches(batches)))
            loaders.load(db, tmp_path / "t.arrow", note=lambda _: None)

    return send_table


def test_any_nesting_of_any_encoding(db, send):
    chance = random.Random(0)
    arrays, values = zip(*(random_array(chance, 12, 1 + n % 3) for n in range(60)), strict=True)
    send(pa.table(list(arrays), [f"c{n}" for n in range(60)]))
    assert [stored.to_pylist() for stored in db.sql("FROM t").to_arrow().columns] == list(values)


def test_names_that_sql_would_confuse_get_a_suffix(db, send):
    struct = pa.StructArray.from_arrays([pa.array([n]) for n in range(3)], ["a", "A", ""])
    send(pa.table([[1], [2], [3], [4], [5], struct], ["t", "T", "t_1", "É", "é", ""]))
    assert db.sql("FROM t").to_arrow().to_pylist() == [
        {"t": 1, "T_2": 2, "t_1": 3, "É": 4, "é": 5, "column5": {"a": 0, "A_1": 1, "element3": 2}}
    ]


def test_a_renamed_column_is_noted_and_is_never_appended_to_its_twin(db, http):
    table = pa.table({"t": [1], "T": [280]})
    reply = http.put("/v1/tables/t?mode=replace&dims=T", content=ipc(table)).json()
    assert ["'T_1'" in note for note in reply["notes"]] == [True]
    assert db.describe("t")["dims"] == ["T_1"]
    db.upload("t", table, mode="append")
    with pytest.raises(Error, match="'t_1'"):
        db.upload("t", table.select(["T", "t"]), mode="append")
    assert column(db, "SELECT T_1 FROM t") == [280, 280]


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (pa.array([Decimal(1200)], pa.decimal128(3, -2)), "1200"),
        (pa.array([Decimal(12)], pa.decimal128(2, 0)).view(pa.decimal128(2, 4)), ".0012"),
        (pa.array([Decimal("1.5")], pa.decimal256(76, 1)), "1.5"),
        (pa.array([[]], pa.list_(pa.int8(), 0)), "[]"),
        (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), "00000000-0000-0000-0000-000000000001"),
        (pa.ExtensionArray.from_storage(pa.opaque(pa.int8(), "hugeint", "DuckDB"), pa.array([7], pa.int8())), "7"),
        (pa.array([-2000], pa.duration("ns")), "-00:00:00.000002"),
        (pa.StructArray.from_arrays([pa.array([1], pa.duration("ns"))], ["a"], mask=pa.array([True])), None),
    ],
    ids=str,
)
def test_types_at_the_edge_of_what_sql_has(db, array, text):
    db.upload("t", pa.table({"c": array}), mode="replace")
    assert column(db, "SELECT c::VARCHAR FROM t") == [text]


def test_an_interval_of_days_and_milliseconds(db, http):
    """pyarrow cannot make this type, so the unit is changed in a stream's schema."""
    months = pa.schema([("c", pa.month_day_nano_interval())]).serialize().to_pybytes()
    at = months.rindex(b"\2\0")
    schema = pa.ipc.read_schema(pa.py_buffer(months[:at] + b"\1" + months[at + 1 :]))
    assert str(schema[0].type) == "day_time_interval"
    integers = pa.record_batch({"c": np.array([-3, 1500], "i4").view("i8")})
    body = b"".join(part.serialize().to_pybytes() for part in (schema, integers)) + b"\xff" * 4 + bytes(4)
    reply = http.put("/v1/tables/t?mode=replace", content=body)
    if pa.cpp_version_info.major < 27:
        assert "has no arrays of day_time_interval" in reply.json()["error"]["message"]
    else:
        assert reply.status_code == 200
        assert column(db, "SELECT c::VARCHAR FROM t") == ["-3 days 00:00:01.5"]


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (pa.array([2**62], pa.timestamp("s")), "beyond the range"),
        (pa.array([[-(2**62)]], pa.list_(pa.duration("ms"))), "beyond the range"),
        (pa.array([86_400_000 << 33], pa.date64()), "beyond the range"),
        (pa.array([1500], pa.duration("ns")), "whole microseconds"),
        (pa.array([(1, 2, 3)], pa.month_day_nano_interval()), "whole microseconds"),
        (pa.array([Decimal(10**40)], pa.decimal256(50, 0)), "38 digits"),
        (pa.array([Decimal(0)], pa.decimal256(50, 45)), "38 digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else str(value.type),
)
def test_a_value_that_sql_cannot_hold_is_refused_and_the_database_still_writes(db, http, array, cause):
    response = http.put(
        "/v1/tables/t?mode=replace", content=ipc(pa.table({"c": array})), headers={"Content-Type": ARROW}
    )
    message = refusal(response, 400)
    assert "'c'" in message
    assert cause in message
    db.sql("CREATE OR REPLACE TABLE t AS SELECT 1")


def ordered(values, categories):
    return pa.array(pandas.Categorical(values, categories, ordered=True))


def test_ordered_categories_sort_in_their_order(db, send):
    send(pa.table({"p": ordered(["high", None, "low", "it's mid"], LEVELS)}))
    assert column(db, "FROM t ORDER BY p") == ["low", "it's mid", "high", None]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_ordered_categories_from_frames_and_their_parquet_files(db, http, library):
    columns, file = {"p": ["high", "low", "it's mid"], "v": [1.0, 2.0, 3.0]}, io.BytesIO()
    if library == "pandas":
        frame = pandas.DataFrame(columns).astype({"p": pandas.CategoricalDtype(LEVELS, ordered=True)})
        frame.to_parquet(file, row_group_size=2)
    else:
        frame = polars.DataFrame(columns, schema_overrides={"p": polars.Enum(LEVELS)})
        frame.write_parquet(file, row_group_size=2)
    http.put("/v1/tables/t?mode=replace", content=file.getvalue())
    db.upload("u", frame[:0], dims=["p"], mode="replace")
    db.upload("u", frame, mode="append")
    for name in "tu":
        sums = db.sql(f"SELECT p, sum(v) AS v FROM {name} GROUP BY p ORDER BY p", route="always")
        assert sums.to_arrow().to_pydict() == {"p": ["low", "it's mid", "high"], "v": [2, 3, 1]}


def test_categories_that_arrive_late_take_their_place(db, monkeypatch):
    monkeypatch.setattr("einquery_server.database.ingest.uploads._CHUNK_BYTES", 1)
    chunks = [ordered(["high", "low"], ["low", "high"]), ordered(["mid"], ["low", "mid", "high"])]
    db.upload("t", pa.table({"p": pa.chunked_array(chunks)}), mode="replace")
    assert column(db, "FROM t ORDER BY p") == ["low", "mid", "high"]
    with pytest.raises(Error, match="disagree on the order"):
        db.upload("u2", pa.table({"p": pa.chunked_array([*chunks, ordered(["low"], ["high", "low"])])}))


def test_categories_with_no_order_stay_text(db):
    db.upload("t", pandas.DataFrame({"p": pandas.Categorical(["b"])}), mode="replace")
    db.upload("t", pandas.DataFrame({"p": pandas.Categorical(["a"])}), mode="append")
    assert column(db, "FROM t ORDER BY p") == ["a", "b"]


def test_an_enum_inside_a_list_is_written_as_its_text(db):
    text = io.StringIO()
    db.sql("SELECT ['b', 'a']::ENUM('a', 'b')[2] AS c FROM range(2)").to_csv(text)
    assert text.getvalue() == 'c\n"[b, a]"\n"[b, a]"\n'


def test_a_size_is_known_without_decoding():
    word = pa.array(["x" * 996])
    runs = pa.RunEndEncodedArray.from_arrays([10**12], word)
    codes = pa.DictionaryArray.from_arrays(np.zeros(300_000, "i1"), word)
    views = pa.ListViewArray.from_arrays([0] * 10, [300_000] * 10, codes)
    for array, size in ((runs, 10**15), (runs[5:8], 3000), (codes, 3 * 10**8), (views, 3 * 10**9 + 40)):
        assert sizes.decoded_bytes(pa.record_batch({"c": array})) == size


def test_pieces_cover_the_rows_and_fit_once_decoded(monkeypatch):
    monkeypatch.setattr(sizes, "PIECE_BYTES", 10_000)
    codes = pa.DictionaryArray.from_arrays([0] * 900 + [1] * 100, ["a", "b" * 3000])
    pieces = [plain(piece.column(0)) for piece, _ in sizes.pieces(pa.record_batch({"c": codes}))]
    assert max(piece.nbytes for piece in pieces) <= 10_000
    assert pa.concat_arrays(pieces) == codes.dictionary_decode()
