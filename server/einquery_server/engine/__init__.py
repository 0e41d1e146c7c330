"""A request in, a result out: the one door for every protocol."""

from .engine import Engine

__all__ = ["Engine"]
