"""Prepared statements: what of a request runs on kernels, its plans, and the choice between kernels and DuckDB."""

from einquery_server.engine.route.plan import Route
from einquery_server.engine.route.router import Router

__all__ = ["Route", "Router"]
