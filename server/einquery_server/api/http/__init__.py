"""The HTTP API."""

from einquery_server.api.http.app import create_app
from einquery_server.api.http.connection import Connection
from einquery_server.api.http.work import Workers

__all__ = ["Connection", "Workers", "create_app"]
