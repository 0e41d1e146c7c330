"""The server's side of the console: its pages, and the routes that only they call."""

from einquery_server.api.http.console.routes import add_console

__all__ = ["add_console"]
