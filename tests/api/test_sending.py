"""Large bodies arrive whole and in order, however the socket splits the writes."""

import json
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPResponse, IncompleteRead

import duckdb
import pyarrow as pa
import pytest

from support.servers import ARROW, eventually, http_client, is_idle, query, rows, start

CELLS = "CREATE TABLE x AS SELECT i, j, (i * 1000 + j)::DOUBLE AS v FROM range(1100) a(i), range(900) b(j) ORDER BY ALL"
DOUBLED = "SELECT i, j, v * 2 AS v FROM x ORDER BY i, j"


@pytest.fixture(scope="module", params=["plain", "tls"])
def served(request):
    given = {}
    if request.param == "tls":
        folder = request.getfixturevalue("authority")
        given = {"tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"}
    with start(**given) as running, http_client(running) as http:
        assert query(http, CELLS).status_code == 200
        yield running


@pytest.fixture(scope="module")
def expected():
    return duckdb.connect().execute(CELLS).sql(DOUBLED).to_arrow_table()


def narrow_connection(server):
    """One whose window is so small that the server's writes are cut short."""
    port = int(server.http_url.rpartition(":")[2])
    end = socket.socket()
    end.settimeout(60)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    end.connect(("127.0.0.1", port))
    connection = HTTPConnection("127.0.0.1", port)
    if certificate := server.settings.tls_cert:
        trust = ssl.create_default_context(cafile=certificate.with_name("ca.pem"))
        end = trust.wrap_socket(end, server_hostname="127.0.0.1")
    connection.sock = end
    return connection


def ask(connection, route):
    body = json.dumps({"sql": DOUBLED, "options": {"route": route}})
    connection.request("POST", "/v1/query", body, {"Content-Type": "application/json", "Accept": ARROW})
    return connection.getresponse()


def test_a_halting_reader_gets_every_row(served, expected):
    connection = narrow_connection(served)
    for route in ("always", "never"):
        reply, body = ask(connection, route), bytearray()
        while piece := reply.read(1_500_001):
            body += piece
            time.sleep(0.005)
        assert pa.ipc.open_stream(body).read_all().equals(expected)
    connection.close()


@pytest.mark.parametrize("route", ["always", "never"])
def test_a_reader_that_leaves_frees_its_worker(served, route):
    connection = narrow_connection(served)
    with ask(connection, route) as reply:
        assert len(reply.read(1 << 20)) == 1 << 20
    connection.close()
    eventually(lambda: is_idle(served))
    with http_client(served) as http:
        assert rows(http, "SELECT 1") == [[1]]


def test_downloads_at_once_all_arrive_whole(served, expected):
    def download(route):
        connection = narrow_connection(served)
        table = pa.ipc.open_stream(ask(connection, route).read()).read_all()
        connection.close()
        return table.equals(expected)

    routes = ["always", "never"] * 4
    with ThreadPoolExecutor(len(routes)) as clients:
        assert all(clients.map(download, routes))


def test_pipelined_requests_are_answered_in_turn(served, expected):
    class Replies:
        """Lets one reply after another read from the same buffer."""

        def __init__(self, end):
            file = end.makefile("rb")
            self.read, self.readline, self.flush, self.end = file.read, file.readline, file.flush, file.close

        def makefile(self, mode):
            return self

        def close(self):
            pass

    def request(sql, route):
        body = json.dumps({"sql": sql, "options": {"route": route}})
        head = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nAccept: {ARROW}\r\nContent-Length: {len(body)}"
        return f"POST /v1/query HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()

    asked = [(DOUBLED, "always"), ("SELECT 7 AS n", "never"), (DOUBLED, "never"), (DOUBLED, "always")]
    connection = narrow_connection(served)
    connection.sock.sendall(b"".join(request(*one) for one in asked))
    replies = Replies(connection.sock)
    for sql, _ in asked:
        reply = HTTPResponse(replies)
        reply.begin()
        got = pa.ipc.open_stream(reply.read()).read_all()
        assert got.equals(expected) if sql == DOUBLED else got.to_pydict() == {"n": [7]}
    replies.end()
    connection.close()


@pytest.mark.parametrize("route", ["always", "never"])
def test_a_reader_that_stalls_is_cut_off_and_can_tell(route):
    with start(idle_timeout_s=0.3) as server, http_client(server) as http:
        assert query(http, CELLS).status_code == 200
        connection = narrow_connection(server)
        reply = ask(connection, route)
        eventually(lambda: is_idle(server))
        with pytest.raises(IncompleteRead):
            reply.read()
        connection.close()
