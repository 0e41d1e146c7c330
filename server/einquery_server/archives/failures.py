"""Whatever goes wrong in a store, as an error that says where."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from einquery.errors import Error
from einquery_server.archives.files import Unreadable
from einquery_server.errors import RequestError


@contextlib.contextmanager
def naming(what: str) -> Iterator[None]:
    """A library may raise anything for a damaged file."""
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except Error as error:
        code = "invalid_input" if error.code == "invalid_argument" else error.code
        raise RequestError(code, f"cannot read {what}: {error.message}", error.status or 400) from None
    except ImportError as error:
        message = f"cannot read {what}: the server lacks the package {error.name}; install einquery[files] there"
        raise RequestError("not_supported", message) from None
    except Exception as error:
        known = str(error) if isinstance(error, Unreadable) else getattr(error, "strerror", None)
        reason = known or f"it is damaged ({type(error).__name__}: {str(error)[:200]})"
        raise RequestError("io_error", f"cannot read {what}: {reason}") from None
