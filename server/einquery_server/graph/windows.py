"""A slice whose positions are known only when a plan runs, as that of `WHERE day BETWEEN $1 AND $2` is."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from einquery_server.graph.axes import Axis, content, intern
from einquery_server.graph.inputs import Given
from einquery_server.graph.nodes import Gather
from einquery_server.graph.terms import INT64, Node, Read, Term, map_reads, read
from einquery_server.graph.variables import Environment, Variable


@dataclass(frozen=True, eq=False, repr=False)
class Window(Given):
    """A fixed number of positions along an axis. Those past the ones wanted repeat one of them."""

    def through(self, table: np.ndarray) -> Window:
        """The positions that a table gives for these."""
        looked_up = _LookedUp(self.value, table)
        return intern((Window, id(self), content(table)), Window(self.axes, INT64, looked_up))


@dataclass(frozen=True, eq=False)
class _LookedUp(Variable[np.ndarray]):
    positions: Variable[np.ndarray]
    table: np.ndarray

    def evaluate(self, env: Environment) -> np.ndarray:
        return self.table[env[self.positions]].astype(np.int64, copy=False)


def narrowed(term: Term, axis: Axis, window: Window, onto: Axis) -> Term:
    """The term at a window's positions along an axis, over the shorter axis `onto`."""

    def gathered(source: Read) -> Term:
        if axis not in source.axes:
            return source
        axes = tuple(onto if own is axis else own for own in source.axes)
        node = Gather(axes, source.node.dtype, source, (axis,), read(window, [onto]))
        return read(intern((Gather, id(source), id(axis), id(window), id(onto)), node), axes)

    return map_reads(term, gathered)


def window_of(node: Node) -> Window | None:
    """The window that a node gathers through, if it does."""
    positions = node.positions if isinstance(node, Gather) else None
    return positions.node if isinstance(positions, Read) and isinstance(positions.node, Window) else None
