import dataclasses
import json

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import flight

from einquery import wire
from einquery.arrays import dense_from_array
from einquery.dense import Cells, Labels
from support.servers import eventually, is_idle
from support.uploads import exchange, ipc, open_exchange

TABLE = pa.table({"i": [0, 1, 2], "v": [0.5, None, 2.5], "e": pa.array(["x", "y", "x"]).dictionary_encode()})


@pytest.fixture(scope="module")
def client(server):
    with flight.connect(server.flight_url) as connected:
        yield connected


def put(client, name, table):
    writer, _ = client.do_put(flight.FlightDescriptor.for_path(name), table.schema)
    with writer:
        writer.write_table(table)


def names(db):
    return [table["name"] for table in db.tables()]


def test_do_put_creates_a_table_and_do_get_runs_sql(client):
    put(client, "plain", TABLE)
    got = client.do_get(flight.Ticket("FROM plain")).read_all()
    assert got.to_pydict() == TABLE.to_pydict()
    assert json.loads(got.schema.metadata[b"einquery:stats"])["steps"]
    with pytest.raises(flight.FlightServerError, match="already exists"):
        put(client, "plain", TABLE)


def test_an_empty_table_can_be_put_and_got(client):
    put(client, "hollow", TABLE.slice(0, 0))
    assert client.do_get(flight.Ticket("FROM hollow")).read_all().shape == (0, 3)


def test_rows_come_in_small_batches_with_duckdbs_schema(client):
    sql = "SELECT range, repeat('x', 400) AS s, 'b'::ENUM('a', 'b') AS e FROM range(50_000)"
    batches = [chunk.data for chunk in client.do_get(flight.Ticket(sql))]
    assert pa.Table.from_batches(batches).equals(duckdb.sql(sql).to_arrow_table())
    assert max(batch.nbytes for batch in batches) <= 4 << 20


def test_tables_can_be_found_as_flights(client):
    put(client, 'odd "name"', TABLE)
    (listed,) = [info for info in client.list_flights() if info.descriptor.path == [b'odd "name"']]
    for info in (listed, client.get_flight_info(listed.descriptor)):
        assert info.schema.names == TABLE.schema.names
        assert client.do_get(info.endpoints[0].ticket).read_all().num_rows == 3
    assert client.get_schema(flight.FlightDescriptor.for_command("SELECT 1 AS n")).schema.names == ["n"]


def test_options_come_as_headers(client):
    options = flight.FlightCallOptions(headers=[(b"einquery-timezone", b"Asia/Tokyo")])
    assert client.do_get(flight.Ticket("SELECT now()"), options).read_all().schema.types[0].tz == "Asia/Tokyo"


@pytest.mark.parametrize(
    ("ticket", "named"),
    [
        ("SELEC 1", "SELEC"),
        (b"\xff", "UTF-8"),
        (wire.SHARE + b"guess", "already fetched"),
        ("SELECT error('begin ' || repeat('é', 1500) || ' end')", "begin é.* end"),
        ("SELECT if(range = 3_000_000, error('late'), 1) FROM range(4_000_000)", "late"),
    ],
)
def test_errors_name_their_cause_with_no_traceback(client, server, ticket, named):
    with pytest.raises(flight.FlightServerError, match=named) as raised:
        client.do_get(flight.Ticket(ticket)).read_all()
    assert "Traceback" not in str(raised.value)
    eventually(lambda: is_idle(server))


def test_a_put_whose_connection_is_lost_stores_nothing(server, db):
    with flight.connect(server.flight_url) as own:
        options = flight.FlightCallOptions(timeout=0.3)
        writer, _ = own.do_put(flight.FlightDescriptor.for_path("lost"), TABLE.schema, options)
        writer.write_table(TABLE)
        eventually(lambda: not is_idle(server))
        eventually(lambda: is_idle(server))
        with pytest.raises(flight.FlightError):
            writer.close()
    assert "lost" not in names(db)


def test_batches_are_validated(client, db):
    offsets, text = pa.py_buffer(np.array([0, 2], np.int32)), pa.py_buffer(b"\xff\xfe")
    with pytest.raises(flight.FlightServerError, match="UTF8"):
        put(client, "invalid", pa.table({"s": pa.Array.from_buffers(pa.string(), 1, [None, offsets, text])}))
    assert "invalid" not in names(db)


DENSE = dense_from_array(np.arange(6.0).reshape(2, 3))
MANIFEST, SEGMENTS = wire.pack(DENSE)
ROWS = np.frombuffer(ipc(TABLE), np.uint8)


def with_columns(*columns, schema=DENSE.schema):
    return wire.pack(dataclasses.replace(DENSE, columns=columns, schema=schema))


@pytest.mark.parametrize(
    ("manifest", "segments", "commit", "named"),
    [
        (MANIFEST, SEGMENTS, False, "cut off"),
        (MANIFEST, [SEGMENTS[0][:-8]], True, "ended before"),
        (MANIFEST, SEGMENTS * 2, True, "more bytes"),
        (MANIFEST | {"shape": [2, -3]}, SEGMENTS, True, "extent"),
        (MANIFEST | {"shape": [0, 2**60]}, [], True, "max-dense-bytes"),
        (*with_columns(*DENSE.columns[:2], Cells(np.ones((2, 3), np.int64))), True, "its cells are int64"),
        (*with_columns(DENSE.columns[0], *DENSE.columns[::2]), True, "one key column for each axis"),
        (*with_columns(Labels(0, pa.array([5])), *DENSE.columns[1:]), True, "needs 2 labels"),
        (None, [ROWS], False, "cut off"),
        (None, [ROWS[:-8]], True, "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_upload_that_is_cut_off_or_false_changes_nothing(client, db, manifest, segments, commit, named):
    db.sql("CREATE OR REPLACE TABLE old AS SELECT 7 AS n")
    with pytest.raises(flight.FlightError, match=named):
        exchange(client, segments, commit, op="upload", name="old", mode="replace", tables=[{"dense": manifest}])
    assert db.sql("FROM old").to_arrow().to_pydict() == {"n": [7]}


def test_repeated_labels_are_duplicate_keys(client, db):
    manifest, segments = with_columns(Labels(0, pa.array([5, 5])), *DENSE.columns[1:])
    exchange(client, segments, op="upload", name="twice", tables=[{"dense": manifest}])
    assert db.einsum("ij->ij", "twice").to_numpy().tolist() == [[3, 5, 7]]


def test_the_shares_of_a_result_go_with_its_call(client, server, db):
    db.upload("wide", np.ones(2048))
    request = {"equation": "i,j->ij", "operands": ["wide", "wide"]}
    writer, reader = open_exchange(client, op="einsum", request=request, streams=4)
    tickets = [
        wire.SHARE + text.encode() for text in json.loads(reader.read_chunk().app_metadata.to_pybytes())["tickets"]
    ]
    assert len(tickets) == 3
    fetched = client.do_get(flight.Ticket(tickets[0])).read_all().num_rows
    assert 8 << 20 < fetched <= 32 << 20  # more than an even share, as no other stream is being read
    reader.cancel()
    with pytest.raises(flight.FlightCancelledError):
        writer.close()
    eventually(lambda: is_idle(server) and not server._flight._exchanges._shares)
    with pytest.raises(flight.FlightServerError, match="ended"):
        client.do_get(flight.Ticket(tickets[1]))
