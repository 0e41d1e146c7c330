"""The HTTP API."""

from einquery_server.api.http.app import create_app

__all__ = ["create_app"]
