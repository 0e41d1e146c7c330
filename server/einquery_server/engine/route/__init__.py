"""Decides what of a request runs on kernels, and runs that part."""

from einquery_server.engine.route.router import Router
from einquery_server.engine.route.statement_plan import Routed

__all__ = ["Routed", "Router"]
