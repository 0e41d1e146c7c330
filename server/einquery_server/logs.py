"""Structured logs: a JSON object on each line, or the same fields as text on a terminal."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections import deque

import orjson

from einquery_server.settings import Settings

FLUSH_EVERY_S = 0.1


class Formatter(logging.Formatter):
    """A record's own fields come as `extra={"fields": {...}}`."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03d}Z"
        fields = getattr(record, "fields", {})
        try:
            message = record.getMessage().encode(errors="replace").decode()
        except (TypeError, ValueError):  # a library's arguments do not fit its format
            message = repr(record.msg)
        trace = self.formatException(record.exc_info).encode(errors="replace").decode() if record.exc_info else ""
        if self._as_json:
            line = {"time": moment, "level": record.levelname.lower(), "logger": record.name, "message": message}
            return orjson.dumps(line | fields | ({"traceback": trace} if trace else {}), default=str).decode()
        words = [moment, record.levelname.lower(), message, *(f"{name}={value}" for name, value in fields.items())]
        return " ".join(words) + (f"\n{trace}" if trace else "")


class Handler(logging.Handler):
    """Writes the lines of requests in batches, from its own thread, so that no request waits for standard error."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: deque[logging.LogRecord] = deque(maxlen=100_000)
        self._writing = threading.Lock()
        threading.Thread(target=self._keep_flushing, name="einquery-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        self._waiting.append(record)
        if record.msg != "request":
            self.flush()

    def flush(self) -> None:
        with self._writing, contextlib.suppress(OSError, ValueError):  # standard error may be closed
            if records := [self._waiting.popleft() for _ in range(len(self._waiting))]:
                sys.stderr.write("".join(self.format(record) + "\n" for record in records))
                sys.stderr.flush()

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(FLUSH_EVERY_S)
            self.flush()


def configure(settings: Settings) -> None:
    handler = Handler()
    as_json = settings.log_format == "json" or (settings.log_format == "auto" and not sys.stderr.isatty())
    handler.setFormatter(Formatter(as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False  # unused, and not free
    for package in ("einquery_server", "einquery_kernels"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
