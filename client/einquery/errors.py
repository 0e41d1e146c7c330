"""The one exception that the client raises."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """A call failed. `code` names the kind of failure; `status` is its HTTP status, if the server refused."""

    def __init__(self, message: str, code: str = "invalid_argument", status: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.status = status


@contextlib.contextmanager
def reported(doing: str) -> Iterator[None]:
    """Turn whatever another library raises into an Error that says what was being done."""
    try:
        yield
    except Error:
        raise
    except ImportError as error:
        raise Error(f"cannot {doing}: {error}; install it with pip", "missing_package") from error
    except Exception as error:
        raise Error(f"cannot {doing}: {str(error) or type(error).__name__}") from error
