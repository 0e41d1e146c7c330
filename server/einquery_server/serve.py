"""Runs the HTTP and Flight servers in one process, over one engine."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import math
import os
import signal
import socket
import ssl
import sys
import threading
import time
from typing import Self

import pyarrow as pa
import uvicorn

from einquery_kernels.backend import DeviceUnavailable
from einquery_server import logs
from einquery_server.api.flight import FlightServer
from einquery_server.api.http import Connection, Workers, create_app
from einquery_server.api.service import Service
from einquery_server.engine import Engine
from einquery_server.errors import StartupError
from einquery_server.settings import Settings, is_loopback

logger = logging.getLogger(__name__)

GRACE_S = 1  # for connections to close, once no request is running


class Server:
    """A running server, on background threads. Port 0 picks a free one; the URLs say which."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ended_cleanly = self._drained = True
        certificates = _certificates(settings)
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(_listen(settings.host, settings.port, "--port"))
            _listen(settings.host, settings.flight_port, "--flight-port").close()  # gRPC would not say what is wrong
            try:
                self.engine = Engine(settings)
            except DeviceUnavailable as error:
                raise StartupError(f"cannot use the device {settings.device}: {error}") from None
            stack.callback(self._close_engine)
            self.service = Service(settings, self.engine)
            stack.callback(self.service.gate.close)
            self._start_flight(certificates, listener.getsockname()[1])
            stack.callback(self._stop_flight)
            self._start_http(listener)
            stack.callback(self._stop_http)
            self._running = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.stop()

    def stop(self, hurry: threading.Event | None = None) -> None:
        """Refuse new requests, give running ones `drain_s` (or until `hurry` is set), cancel the rest, and close."""
        self._drained = self.service.gate.drain(self.settings.drain_s, hurry or threading.Event())
        self._running.close()

    def _start_flight(self, certificates: list[tuple[bytes, bytes]], http_port: int) -> None:
        scheme, host = "grpc+tls" if certificates else "grpc", self.settings.host
        try:
            location = _url(scheme, host, self.settings.flight_port)
            self._flight = FlightServer(self.service, location, certificates, http_port)
        except pa.ArrowException as error:
            raise StartupError(f"cannot start the Flight server on {location}: {error}") from None
        self.flight_url = _url(scheme, _reachable(host), self._flight.port)

    def _start_http(self, listener: socket.socket) -> None:
        settings = self.settings
        self._pool = Workers(settings.workers + settings.max_queue)
        config = uvicorn.Config(
            create_app(self.service, self._pool, self._flight.port),
            http=functools.partial(Connection, settings.idle_timeout_s),  # type: ignore[arg-type]
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=math.ceil(settings.idle_timeout_s),
            timeout_graceful_shutdown=GRACE_S,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        self._http = uvicorn.Server(config)
        scheme = "https" if settings.tls_cert else "http"
        self.http_url = _url(scheme, _reachable(settings.host), listener.getsockname()[1])
        self._http_thread = threading.Thread(
            target=self._http.run, args=([listener.dup()],), name="einquery-loop", daemon=True
        )
        self._http_thread.start()
        while not self._http.started:
            if not self._http_thread.is_alive():
                raise StartupError("the HTTP server did not start")
            time.sleep(0.005)

    def _stop_http(self) -> None:
        self._http.should_exit = True
        self._http_thread.join(GRACE_S + 2)
        self._pool.close()

    def _stop_flight(self) -> None:
        """Flight's shutdown has no deadline, and a stalled client blocks it for ever."""
        thread = threading.Thread(target=self._flight.shutdown, name="einquery-stop", daemon=True)
        thread.start()
        thread.join(GRACE_S)
        self.ended_cleanly &= not thread.is_alive()

    def _close_engine(self) -> None:
        if self._drained:
            self.engine.close()
        else:  # every acknowledged write is already in DuckDB's log
            logger.warning("some requests did not end, so the database is left to recover at its next start")
            self.ended_cleanly = False


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, then drain. A second signal cuts the drain short."""
    logs.configure(settings)
    # A thread that computes in Python keeps the interpreter this long. The default, 5 ms, starves the event loop.
    sys.setswitchinterval(0.002)
    server = Server(settings)
    gc.freeze()  # or each full collection would stop every thread while it walked the imported modules
    stopping, hurry = threading.Event(), threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: (hurry if stopping.is_set() else stopping).set())
    logger.info("serving", extra={"fields": {"http": server.http_url, "flight": server.flight_url}})
    if settings.token is None and not is_loopback(settings.host):
        logger.warning("there is no token: anyone who can reach %s can read and change every table", settings.host)
    while not stopping.is_set():
        time.sleep(0.05)
    logger.info("draining", extra={"fields": {"running": server.service.gate.running}})
    server.stop(hurry)
    logger.info("stopped")
    if not server.ended_cleanly:  # the interpreter would wait for the threads that are stuck
        logging.shutdown()
        os._exit(0)


def _certificates(settings: Settings) -> list[tuple[bytes, bytes]]:
    if settings.tls_cert is None or settings.tls_key is None:
        return []
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        return [(settings.tls_cert.read_bytes(), settings.tls_key.read_bytes())]
    except OSError as error:
        files = f"{settings.tls_cert} and {settings.tls_key}"
        raise StartupError(f"cannot use {files} as a PEM certificate and its unencrypted key: {error}") from None


def _listen(host: str, port: int, flag: str) -> socket.socket:
    address = host.strip("[]")
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise StartupError(f"cannot listen on {host} port {port} (--host, {flag}): {reason}") from None


def _reachable(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host.strip("[]"), host)


def _url(scheme: str, host: str, port: int) -> str:
    address = host.strip("[]")
    return f"{scheme}://[{address}]:{port}" if ":" in address else f"{scheme}://{address}:{port}"
