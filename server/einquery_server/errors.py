"""Failures that a client is told about."""

from __future__ import annotations


class RequestError(Exception):
    """A request failed, for a reason that its message names. `status` is the HTTP status."""

    def __init__(self, code: str, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.status = status


class StartupError(Exception):
    """The server cannot start, for a reason that its message names."""
