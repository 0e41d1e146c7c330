"""Talks to a server as a plain HTTP client would, and watches its memory."""

from __future__ import annotations

import json
import math
import re
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from http.client import HTTPConnection, HTTPResponse, IncompleteRead
from pathlib import Path
from typing import Any, Self

import duckdb
import pyarrow as pa

from benchmarks.harness import Skip
from einquery_server.cli.launch import HOST, LocalServer

ARROW = "application/vnd.apache.arrow.stream"
ARROW_LZ4 = f"{ARROW}; codecs=lz4"


class Refused(Exception):
    pass


class Http:
    """One kept-alive connection."""

    def __init__(self, server: LocalServer) -> None:
        self._connection = HTTPConnection(HOST, server.port)
        self._good_until = 0.0

    def ping(self) -> None:
        with self._reply("GET", "/healthz", None, {}):
            pass

    def query(self, sql: str, accept: str = ARROW, **options: Any) -> pa.Table:
        with self._post(sql, options, accept) as reply:
            if reply.length is None:
                return pa.ipc.open_stream(reply).read_all()
            body = pa.allocate_buffer(reply.length)
            if reply.readinto(memoryview(body).cast("B")) < body.size:
                raise IncompleteRead(b"")
            return pa.ipc.open_stream(body).read_all()

    def query_json(self, sql: str, **options: Any) -> dict[str, Any]:
        with self._post(sql, options, "application/json") as reply:
            return json.load(reply)

    def _post(self, sql: str, options: dict[str, Any], accept: str) -> AbstractContextManager[HTTPResponse]:
        body = json.dumps({"sql": sql, "options": options}).encode()
        return self._reply("POST", "/v1/query", body, {"Content-Type": "application/json", "Accept": accept})

    @contextmanager
    def _reply(self, method: str, path: str, body: bytes | None, headers: dict[str, str]) -> Iterator[HTTPResponse]:
        if time.monotonic() > self._good_until:  # the server may have closed an idle connection
            self._connection.close()
        self._good_until = 0
        self._connection.request(method, path, body, headers)
        response = self._connection.getresponse()
        if response.status != 200:
            raise Refused(json.load(response)["error"]["message"])
        yield response
        response.read()
        self._good_until = time.monotonic() + 2


def stats_of(table: pa.Table) -> dict[str, Any]:
    return json.loads(table.schema.metadata[b"einquery:stats"])


def kernel_steps(stats: dict[str, Any]) -> list[dict[str, Any]]:
    return [s for s in stats["steps"] if s["device"] != "duckdb" and s["op"] not in ("load", "view", "emit")]


def ran_on(stats: dict[str, Any]) -> str:
    return ", ".join(sorted({step["device"] for step in kernel_steps(stats)})) or "duckdb"


def plain_duckdb(database: str = ":memory:", **config: Any) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(database, config=config)
    connection.execute("SET enable_progress_bar = false")
    return connection


def peak_mb(process: int | str) -> float:
    """The most memory that a process has had resident."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(kilobytes) * 1024 / 1e6


class MemoryWatch:
    """While entered, samples a server's resident memory, in MB, and kills the server if it passes `cap_mb`."""

    def __init__(self, server: LocalServer, cap_mb: float = math.inf, every_s: float = 0.002) -> None:
        self._status = Path(f"/proc/{server.process.pid}/status")
        if not self._status.exists():
            raise Skip("measuring memory needs Linux's /proc")
        self._server, self._cap_mb, self._every_s = server, cap_mb, every_s
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self.start_mb = self.peak_mb = self._resident_mb()

    @property
    def capped(self) -> bool:
        return self.peak_mb > self._cap_mb

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self.capped and not self._done.wait(self._every_s):
            self.peak_mb = max(self.peak_mb, self._resident_mb())
        if self.capped:
            self._server.process.kill()
            self._server.process.wait()

    def _resident_mb(self) -> float:
        lines = self._status.read_text().splitlines()
        return next((int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith("VmRSS")), 0.0)
