"""Structured logs: a JSON object on each line, or the same fields as text on a terminal."""

from __future__ import annotations

import logging
import sys
import time

import orjson

from einquery_server.settings import Settings


class Formatter(logging.Formatter):
    """A record's own fields come as `extra={"fields": {...}}`."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03d}Z"
        fields = getattr(record, "fields", {})
        message = record.getMessage().encode(errors="replace").decode()
        trace = self.formatException(record.exc_info).encode(errors="replace").decode() if record.exc_info else ""
        if self._as_json:
            line = {"time": moment, "level": record.levelname.lower(), "logger": record.name, "message": message}
            return orjson.dumps(line | fields | ({"traceback": trace} if trace else {}), default=str).decode()
        words = [moment, record.levelname.lower(), message, *(f"{name}={value}" for name, value in fields.items())]
        return " ".join(words) + (f"\n{trace}" if trace else "")


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler(sys.stderr)
    as_json = settings.log_format == "json" or (settings.log_format == "auto" and not sys.stderr.isatty())
    handler.setFormatter(Formatter(as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False  # unused, and not free
    for package in ("einquery_server", "einquery_kernels"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
