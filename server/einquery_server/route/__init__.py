"""Decides what of a request runs on kernels, and runs that part."""

from einquery_server.route.router import Router
from einquery_server.route.statement_plan import Routed

__all__ = ["Routed", "Router"]
