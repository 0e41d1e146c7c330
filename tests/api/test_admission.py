"""The pool and its queue, cancellation, stalled clients, limits and the drain, on servers small enough to fill."""

import base64
import contextlib
import gzip
import io
import json
import socket
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from pyarrow import flight

import einquery
from einquery import wire
from einquery.arrays import dense_from_array
from einquery_server.api.flight import messages
from support.servers import ARROW, ENDLESS, eventually, http_client, is_idle, query, refusal, rows, start
from support.uploads import exchange, ipc, npy, open_exchange

LONG_STREAM = "FROM range(1_000_000_000_000)"
LIMITS = {
    "max_request_bytes": 20_000,
    "max_upload_bytes": 100_000,
    "max_json_bytes": 10_000,
    "max_dense_bytes": 200_000,
    "max_inline_cells": 1000,
    "max_einsum_operands": 4,
    "max_sql_bytes": 5000,
    "max_sql_depth": 40,
}


@pytest.fixture(scope="module")
def server():
    with start(workers=1, max_queue=1, idle_timeout_s=0.4, allowed_hosts="gpu.example", **LIMITS) as running:
        yield running


@pytest.fixture(autouse=True)
def idle_between_tests(server):
    yield
    eventually(lambda: is_idle(server))


def send(server, method, path, body, accept="*/*", length=None):
    """A request on a socket of its own, whose answer is not read."""
    address = urllib.parse.urlsplit(server.http_url)
    link = socket.create_connection((address.hostname, address.port), timeout=10)
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nAccept: {accept}\r\nContent-Length: {length or len(body)}"
    link.sendall(f"{head}\r\n\r\n{body}".encode())
    return link


@contextlib.contextmanager
def occupied(server, sql=ENDLESS, accept="*/*"):
    gate = server.service.gate
    before = gate.running + gate.queued
    with send(server, "POST", "/v1/query", json.dumps({"sql": sql}), accept) as link:
        eventually(lambda: gate.running and gate.running + gate.queued > before)
        yield link


def test_past_the_queue_both_protocols_refuse_and_the_probes_still_answer(server, http, db):
    with occupied(server), occupied(server):
        response = query(http, "SELECT 1")
        assert "--max-queue" in refusal(response, 429)
        assert int(response.headers["retry-after"]) > 0
        with pytest.raises(einquery.Error, match="busy") as raised:
            db.sql("SELECT 1")
        assert raised.value.status == 429
        assert [http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
        assert "einquery_requests_queued 1.0" in http.get("/metrics").text


def test_a_queued_request_runs_once_the_client_before_it_leaves(server, http):
    with ThreadPoolExecutor() as pool:
        with occupied(server):
            waiting = pool.submit(rows, http, "SELECT 1")
            eventually(lambda: server.service.gate.queued == 1)
        assert waiting.result(10) == [[1]]


def test_a_write_whose_client_leaves_the_queue_never_runs(server, http):
    with occupied(server):
        with occupied(server, "CREATE TABLE ghost (n INT)"):
            pass
        eventually(lambda: server.service.gate.queued == 0)
    refusal(http.get("/v1/tables/ghost"), 404)


def test_a_timeout_ends_a_request_that_runs_or_that_waits(server, http, db):
    assert "timeout_s" in refusal(query(http, ENDLESS, timeout_s=0.05), 408)
    with occupied(server), pytest.raises(einquery.Error) as raised:
        db.sql("SELECT 1", timeout_s=0.05)
    assert raised.value.code == "timeout"


def test_a_write_that_commits_as_its_time_runs_out_is_acknowledged(server, http, db, monkeypatch):
    db.sql("CREATE TABLE late (n INT)")
    run, insert = server.engine.query, "INSERT INTO late VALUES (1)"

    def then_time_out(request, context):
        result = run(request, context)
        context.limit(1e-9)
        for job in server.service.gate._snapshot():
            job.watch(60)
        return result

    monkeypatch.setattr(server.engine, "query", then_time_out)
    assert rows(http, insert) == [[1]]
    assert db.sql(insert).to_numpy() == 1
    with flight.connect(server.flight_url) as client:
        assert client.do_get(flight.Ticket(insert)).read_all()["Count"].to_pylist() == [1]


def test_a_flight_client_that_leaves_frees_its_worker(server):
    with flight.connect(server.flight_url) as client:
        with pytest.raises(flight.FlightTimedOutError):
            client.do_get(flight.Ticket(ENDLESS), flight.FlightCallOptions(timeout=0.1))
        eventually(lambda: is_idle(server))
        reader = client.do_get(flight.Ticket(LONG_STREAM))
        assert reader.read_chunk().data["range"][0].as_py() == 0
        reader.cancel()


def test_a_client_that_stops_reading_loses_its_worker_and_is_not_given_a_short_answer(server):
    with occupied(server, LONG_STREAM, ARROW) as link:
        eventually(lambda: is_idle(server))
        received = b"".join(iter(lambda: link.recv(1 << 20), b""))
        assert received.startswith(b"HTTP/1.1 200")
        assert not received.endswith(b"\r\n0\r\n\r\n")
    with flight.connect(server.flight_url) as client:
        for begin in (
            lambda: (None, client.do_get(flight.Ticket(LONG_STREAM))),
            lambda: open_exchange(client, op="query", request={"sql": LONG_STREAM}),
        ):
            _writer, stream = begin()
            stream.read_chunk()
            eventually(lambda: is_idle(server))
            with pytest.raises(flight.FlightTimedOutError, match="--idle-timeout-s"):
                stream.read_all()


def test_a_stalled_upload_loses_its_worker_and_its_hold_on_the_table(server, db):
    table = pa.table({"n": [1]})
    with flight.connect(server.flight_url) as client:
        writer, _ = client.do_put(flight.FlightDescriptor.for_path("slow"), table.schema)
        writer.write_table(table)
        eventually(lambda: not is_idle(server))
        assert db.upload("slow", np.ones(2)) == 2
        with pytest.raises(flight.FlightTimedOutError):
            writer.close()
        request, manifest = {"equation": "i", "operands": [{"array": 0}]}, wire.pack(dense_from_array(np.ones(2)))[0]
        writer, _ = open_exchange(client, op="einsum", request=request, arrays=[manifest])
        eventually(lambda: not is_idle(server))
        assert db.sql("SELECT count(*) FROM slow").to_numpy() == 2
        with pytest.raises(flight.FlightTimedOutError):
            writer.close()
    with send(server, "PUT", "/v1/tables/slower", "abc", length=100) as link:
        assert link.recv(100).startswith(b"HTTP/1.1 408")


ZEROS = pa.table({"n": np.zeros(20_000)})


def parquet(table):
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("body", "headers", "flag"),
    [
        (ipc(ZEROS), {}, "--max-upload-bytes"),
        (iter([ipc(ZEROS)]), {}, "--max-upload-bytes"),
        (gzip.compress(ipc(ZEROS)), {"Content-Encoding": "gzip"}, "--max-upload-bytes"),
        (ipc(ZEROS, compression="zstd"), {}, "--max-upload-bytes"),
        (ipc(pa.table({"n": np.zeros(30_000)}), pa.ipc.new_file, "lz4"), {}, "--max-dense-bytes"),
        (ipc(pa.table({"n": pa.Array.from_buffers(pa.null(), 10**9, [None])})), {}, "--max-upload-bytes"),
        (parquet(ZEROS), {}, "--max-upload-bytes"),
        (npy(np.zeros(0)).replace(b"(0,), }" + b" " * 14, b"(0, 1000000000000), }"), {}, "--max-dense-bytes"),
    ],
    ids=["declared", "chunked", "gzip", "zstd", "one batch", "nulls", "Parquet", "npy header"],
)
def test_an_upload_past_a_limit_is_refused_by_name(http, body, headers, flag):
    assert flag in refusal(http.put("/v1/tables/big", content=body, headers=headers), 413)
    refusal(http.get("/v1/tables/big"), 404)


def test_a_request_past_a_limit_is_refused_by_name(http):
    def einsum(equation, *arrays):
        return http.post("/v1/einsum", json={"equation": equation, "operands": [{"array": a} for a in arrays]})

    cases = {
        "max-request-bytes": query(http, "SELECT ?", ["x" * 20_000]),
        "max-json-bytes": query(http, "FROM range(5000)"),
        "max-sql-bytes": query(http, "SELECT 1" + " " * 5000),
        "max-sql-depth": query(http, "SELECT " + "abs(" * 100 + "1" + ")" * 100),
        "max-einsum-operands": einsum("i,i,i,i,i", *[[1]] * 5),
        "max-inline-cells": einsum("i", [1] * 1001),
        "max-dense-bytes": einsum("i,j", [1] * 400, [1] * 400),
    }
    for flag, response in cases.items():
        assert 400 <= response.status_code < 500, flag
        assert flag in response.json()["error"]["message"].replace("_", "-").lower()


def test_the_limits_hold_over_flight_too(db):
    cases = [
        ("max-upload-bytes", lambda: db.upload("big", ZEROS)),
        ("max-upload-bytes", lambda: db.upload("big", np.zeros((150, 100)))),
        ("max-dense-bytes", lambda: db.upload("big", np.zeros((3000, 3000)))),
        ("max-inline-cells", lambda: db.einsum("i", np.ones(1001))),
        ("max-request-bytes", lambda: db.sql("SELECT ?", ["x" * 20_000])),
    ]
    for flag, call in cases:
        with pytest.raises(einquery.Error, match=flag) as raised:
            call()
        assert raised.value.status == 413


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_one_flight_batch_is_held_to_the_limit_however_it_is_sent(server, db, compression):
    table, packing = pa.table({"n": np.zeros(30_000)}), pa.ipc.IpcWriteOptions(compression=compression)
    with flight.connect(server.flight_url) as client:
        with pytest.raises(flight.FlightServerError, match="--max-dense-bytes"):
            path, options = flight.FlightDescriptor.for_path("big"), flight.FlightCallOptions(write_options=packing)
            with client.do_put(path, table.schema, options)[0] as writer:
                writer.write_table(table)
        with pytest.raises(flight.FlightServerError, match="--max-dense-bytes"):
            stream = np.frombuffer(ipc(table, compression=compression), np.uint8)
            exchange(client, [stream], op="upload", name="big", tables=[{}])
    assert "big" not in [each["name"] for each in db.tables()]


@pytest.mark.parametrize(
    "stream",
    [
        ipc(pa.table({"": [np.zeros(100_000)]}), compression="zstd"),
        ipc(pa.table({"": pa.ListArray.from_arrays([0, 10**9], pa.Array.from_buffers(pa.null(), 10**9, [None]))})),
    ],
    ids=["compressed", "nulls"],
)
def test_a_parameter_is_held_to_the_limit_once_decoded(server, stream):
    command = messages.pack("CommandPreparedStatementQuery", prepared_statement_handle=stream)
    with flight.connect(server.flight_url) as client:
        with pytest.raises(pa.ArrowInvalid, match="--max-request-bytes"):
            client.do_get(flight.Ticket(command))
        with pytest.raises(flight.FlightServerError, match="--max-request-bytes"):
            typed = [(0, base64.b64encode(stream).decode())]
            exchange(client, op="query", request={"sql": "SELECT ?", "params": [None]}, typed=typed)


def test_a_named_host_is_allowed(http):
    assert http.get("/v1/tables", headers={"Host": "gpu.example:8000"}).status_code == 200


def test_a_drain_lets_work_finish_refuses_new_work_and_cancels_at_its_deadline():
    server, hurry, release = start(drain_s=60, timeout_s=50), threading.Event(), threading.Event()
    listing = server.engine.tables
    server.engine.tables = lambda context: release.wait(10) and listing(context)
    with ThreadPoolExecutor() as pool, http_client(server) as http, einquery.connect(server.flight_url) as db:
        short, endless = pool.submit(http.get, "/v1/tables"), pool.submit(db.sql, ENDLESS)
        eventually(lambda: server.service.gate.running == 2)
        stopping = pool.submit(server.stop, hurry)
        eventually(lambda: http.get("/readyz").status_code == 503)
        response = query(http, "SELECT 1")
        assert "shutting down" in refusal(response, 503)
        assert "retry-after" in response.headers
        release.set()
        assert short.result(10).json() == {"tables": []}
        hurry.set()
        assert endless.exception(10).code == "shutting_down"
        stopping.result(10)
    assert server.ended_cleanly
