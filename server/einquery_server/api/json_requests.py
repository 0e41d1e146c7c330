"""A request's JSON as Python values, which take many times the room of its text."""

from __future__ import annotations

from typing import Any

import pydantic_core

from einquery_server import memory
from einquery_server.errors import RequestError

SMALL_BYTES = 1 << 17  # a request up to this size is parsed as it arrives, before it has a worker

_NUMBER_BYTES, _CONTAINER_BYTES = 48, 128


def parse_json(text: bytes, what: str) -> Any:
    size = 0
    if len(text) > SMALL_BYTES:
        containers = text.count(b"[") + text.count(b"{")
        size = 4 * len(text) + _NUMBER_BYTES * text.count(b",") + _CONTAINER_BYTES * containers
    try:
        with memory.reserve(size, f"parsing {what}"):
            return pydantic_core.from_json(text)  # keeps large integers exact
    except ValueError as error:
        raise RequestError("invalid_request", f"{what} is not JSON: {error}") from None
