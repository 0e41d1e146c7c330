"""Starting and stopping."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pyarrow as pa
import pytest
from pyarrow import flight

import einquery
from einquery_server.errors import StartupError
from einquery_server.settings import Settings
from support.servers import ENDLESS, http_client, query, rows, start


def test_settings_come_from_the_environment(monkeypatch):
    for name, value in {"DEVICE_MEMORY": "40GB", "READ_DIRS": "a, b", "TOKEN": "", "FLIGHT_PORT": "9"}.items():
        monkeypatch.setenv(f"EINQUERY_{name}", value)
    read = Settings(flight_port=10)
    assert (read.device_memory, read.token, read.flight_port) == (40 * 10**9, None, 10)
    assert [folder.name for folder in read.read_dirs] == ["a", "b"]


def test_duckdb_keeps_within_its_memory_and_threads():
    spills = "SELECT count(*), sum(n) FROM (SELECT DISTINCT range % 3_000_000 AS n, hash(n) FROM range(4_000_000))"
    with start(duckdb_memory="64MiB", duckdb_threads=1) as server, http_client(server) as http:
        assert rows(http, "SELECT current_setting('memory_limit'), current_setting('threads')") == [["64.0 MiB", 1]]
        assert [list(map(int, row)) for row in rows(http, spills)] == [[3_000_000, sum(range(3_000_000))]]
        too_much = query(http, "SELECT len(list(range)) FROM range(20_000_000)")
        assert (too_much.status_code, too_much.json()["error"]["code"]) == (422, "out_of_memory")
        assert rows(http, "SELECT 1") == [[1]]


def test_too_little_memory_for_duckdb_is_an_error_at_start():
    with pytest.raises(StartupError, match="Out of Memory"):
        start(duckdb_memory=1000)


@pytest.mark.parametrize("setting", ["port", "flight_port"])
def test_a_port_in_use_is_named(setting):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StartupError, match=f"port {port} .*--{setting.replace('_', '-')}.*in use"):
            start(**{setting: port})


def test_a_device_or_certificate_that_cannot_be_used_is_an_error(tmp_path):
    with pytest.raises(StartupError, match="cuda:99"):
        start(device="cuda:99")
    with pytest.raises(StartupError, match=r"missing\.pem"):
        start(tls_cert=tmp_path / "missing.pem", tls_key=tmp_path / "missing.pem")


def test_sigterm_ends_the_process_despite_an_endless_query_and_a_stalled_upload(tmp_path):
    database = tmp_path / "kept.duckdb"
    flags = ["--database", str(database), "--port", "0", "--flight-port", "0", "--device", "cpu", "--drain-s", "0.1"]
    command = [sys.executable, "-m", "einquery_server", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process, ThreadPoolExecutor() as pool:
        try:
            url = next(line["flight"] for line in map(json.loads, process.stderr) if line["message"] == "serving")
            db, client = einquery.connect(url), flight.connect(url)
            endless = pool.submit(db.sql, ENDLESS)
            writer, _ = client.do_put(flight.FlightDescriptor.for_path("half"), pa.schema([("n", pa.int64())]))
            writer.write_table(pa.table({"n": [1]}))
            db.sql("CREATE TABLE kept AS SELECT 7")
            process.send_signal(signal.SIGTERM)
            assert process.wait(20) == 0
        finally:
            process.kill()
        assert endless.exception().status == 503
        lines = [json.loads(line) for line in process.stderr]
    assert lines[-1]["message"] == "stopped"
    logged = next(line for line in lines if line.get("operation") == "query")
    assert (logged["protocol"], logged["status"], len(logged["request_id"])) == ("flight", 200, 16)
    with duckdb.connect(database) as reopened:
        assert reopened.sql("SHOW TABLES").fetchall() == [("kept",)]
