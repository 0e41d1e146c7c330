"""Terms that each run works out on the host, from its arguments and labels, before any kernel starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.graph.axes import Axis, cells, extents, spread, table_over, union
from einquery_server.graph.inputs import Given, Input
from einquery_server.graph.nodes import Gather
from einquery_server.graph.terms import Apply, Const, Node, Read, Term
from einquery_server.graph.variables import Environment, Variable

_LOGIC = {Op.AND: np.logical_and, Op.OR: np.logical_or, Op.NOT: np.logical_not}
_MOST_CELLS = 1 << 22


def is_host_term(term: Term) -> bool:
    """Whether it is logic and gathers over small arrays that no table's values or kernel's results go into."""
    parts = (*term.parts, term)
    return cells(term.axes) <= _MOST_CELLS and all(
        part.op in _LOGIC if isinstance(part, Apply) else not isinstance(part, Read) or _is_host_node(part.node)
        for part in parts
    )


def _is_host_node(node: Node) -> bool:
    if isinstance(node, Gather):
        return all(map(is_host_term, node.terms))
    return isinstance(node, Given) or (isinstance(node, Input) and not node.name)


def varies(term: Term) -> bool:
    """Whether a host term may differ from run to run."""
    return any(isinstance(source.node, Given | Gather) for source in term.reads)


def host_values(term: Term, env: Environment, axes: Sequence[Axis]) -> np.ndarray:
    """Arranged to broadcast over `axes`."""
    if isinstance(term, Const):
        return spread(np.array(term.value), (), axes)
    if isinstance(term, Apply):
        return np.asarray(_LOGIC[term.op](*(host_values(arg, env, axes) for arg in term.args)))
    assert isinstance(term, Read)
    found = _node_values(term.node, env)[tuple(spread(at.table, at.axes, axes) for at in term.at)]
    return np.asarray(found) if term.at else spread(np.asarray(found), (), axes)


def _node_values(node: Node, env: Environment) -> np.ndarray:
    if isinstance(node, Given):
        return np.reshape(env[node.value], extents(node.axes))
    if isinstance(node, Input):
        return env[node.cells].array()
    assert isinstance(node, Gather)
    axes = union([node.axes, node.over])
    source = np.broadcast_to(host_values(node.source, env, axes), extents(axes))
    numbers = np.clip(host_values(node.positions, env, node.axes), 0, cells(node.over) - 1).astype(np.int64)
    at = {axis: table_over(axis, node.axes) for axis in node.axes}
    at.update(zip(node.over, np.unravel_index(numbers.ravel(), extents(node.over)), strict=True))
    at.update((axis, at[axis].reshape(numbers.shape)) for axis in node.over)
    return np.broadcast_to(source[tuple(at[axis] for axis in axes)], extents(node.axes))


@dataclass(frozen=True, eq=False)
class Passing(Variable[np.ndarray]):
    """For each cell of `axes`, whether a host condition holds for any cell of its other axes."""

    condition: Term
    axes: tuple[Axis, ...]

    def evaluate(self, env: Environment) -> np.ndarray:
        axes = union([self.axes, self.condition.axes])
        passes = np.broadcast_to(host_values(self.condition, env, axes), extents(axes))
        return np.asarray(passes.any(tuple(range(len(self.axes), len(axes)))))
