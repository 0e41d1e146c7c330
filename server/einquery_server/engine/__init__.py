"""A request in, a result out: the one door for every protocol."""

from einquery_server.engine.engine import Engine

__all__ = ["Engine"]
