"""Runs a throwaway server in a child process."""

from __future__ import annotations

import contextlib
import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

from einquery_server.cli import CommandError

HOST = "127.0.0.1"
START_TIMEOUT_S = 600  # a first start on a GPU may compile kernels

# The variables that describe this machine. The others describe some other server: its token, its certificate.
INHERITED = {
    "EINQUERY_DEVICE",
    "EINQUERY_DEVICE_MEMORY",
    "EINQUERY_DUCKDB_MEMORY",
    "EINQUERY_DUCKDB_THREADS",
    "EINQUERY_HOST_MEMORY",
    "EINQUERY_KERNEL_DIR",
    "EINQUERY_MEMORY",
    "EINQUERY_TEST_ARCH",
    "EINQUERY_TUNING",
}


@dataclass(frozen=True)
class LocalServer:
    port: int
    flight_port: int
    process: subprocess.Popen[bytes]

    @property
    def http_url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def flight_url(self) -> str:
        return f"grpc://{HOST}:{self.flight_port}"


@contextlib.contextmanager
def local_server(*flags: str, database: str = ":memory:") -> Iterator[LocalServer]:
    """`einquery serve` with these flags, on free loopback ports, ready for requests."""
    port, flight_port = _free_ports()
    command = [sys.executable, "-m", "einquery_server", "serve", "--database", database]
    command += ["--host", HOST, "--port", str(port), "--flight-port", str(flight_port), *flags]
    env = {name: value for name, value in os.environ.items() if name in INHERITED or not name.startswith("EINQUERY_")}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not _is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise CommandError(f"the server did not start:\n{log.read().decode(errors='replace').strip()}")
                time.sleep(0.02)
            yield LocalServer(port, flight_port, process)
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _free_ports() -> tuple[int, int]:
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def _is_ready(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=2)) as connection:
        try:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
