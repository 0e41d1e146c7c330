"""The Python client for an einquery server. Start with `connect`."""

from einquery.client import Client, Session, connect
from einquery.errors import Error
from einquery.result import Result

__all__ = ["Client", "Error", "Result", "Session", "connect"]
