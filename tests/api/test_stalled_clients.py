"""A client that stops in the middle of a request loses its connection, and a slow one does not."""

import contextlib
import json
import socket
import time

import psutil
import pyarrow as pa
import pytest
from pyarrow import flight

from support.servers import eventually, http_client, rows, start

HEAD = "POST /v1/query HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def server():
    with start(idle_timeout_s=0.3, max_request_bytes=1000) as running:
        yield running


def port_of(url):
    return int(url.rpartition(":")[2])


def connections_to(url):
    found = psutil.Process().net_connections("tcp")
    return [each for each in found if each.laddr.port == port_of(url) and each.status != psutil.CONN_LISTEN]


def request(sql):
    body = json.dumps({"sql": sql})
    return f"{HEAD}Content-Length: {len(body)}\r\n\r\n{body}"


@pytest.mark.parametrize(
    "sent",
    [
        "",
        "POST /v1/qu",
        HEAD,
        f"{HEAD}Content-Length: 100\r\n\r\n{{",
        f"{HEAD}Content-Length: 100000\r\n\r\n{{",
        request("SELECT 1") + HEAD,
        request("SELECT repeat('x', 30_000_000)"),
    ],
    ids=["nothing", "line", "head", "body", "refused body", "second head", "unread answer"],
)
def test_a_stopped_http_client_is_disconnected(server, sent):
    with socket.create_connection(("127.0.0.1", port_of(server.http_url))) as link:
        link.sendall(sent.encode())
        eventually(lambda: connections_to(server.http_url))
        eventually(lambda: not connections_to(server.http_url), seconds=5)


def test_a_head_that_trickles_in_gets_no_more_time(server):
    with socket.create_connection(("127.0.0.1", port_of(server.http_url))) as link, pytest.raises(ConnectionError):
        link.sendall(HEAD.encode())
        for _ in range(100):
            link.sendall(b"X-More: 1\r\n")
            time.sleep(0.05)


def test_a_long_query_and_a_slow_body_are_not_stalls(server, monkeypatch):
    def slowly(text):
        for letter in text.partition(":"):
            time.sleep(0.15)
            yield letter.encode()

    run = server.engine.query
    monkeypatch.setattr(server.engine, "query", lambda *asked: time.sleep(0.6) or run(*asked))
    with http_client(server) as http:
        assert http.post("/v1/query", content=slowly('{"sql": "SELECT 1"}')).json()["rows"] == [[1]]
        assert rows(http, "SELECT 2") == [[2]]


@pytest.mark.parametrize("direction", ["upload", "download"])
def test_a_stopped_flight_client_is_disconnected(server, direction):
    table = pa.table({"n": [1]})
    with contextlib.closing(flight.connect(server.flight_url)) as client:
        if direction == "upload":
            writer, _ = client.do_put(flight.FlightDescriptor.for_path("half"), table.schema)
            writer.write_table(table)
        else:
            reader = client.do_get(flight.Ticket("FROM range(1_000_000_000_000)"))
        eventually(lambda: connections_to(server.flight_url))
        eventually(lambda: not connections_to(server.flight_url))
        with pytest.raises(flight.FlightError):
            writer.close() if direction == "upload" else reader.read_all()
    assert server.engine.tables() == []
