"""The HTTP API."""

from einquery_server.api.http.app import create_app
from einquery_server.api.http.work import Workers

__all__ = ["Workers", "create_app"]
