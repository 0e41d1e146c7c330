"""The nodes that ask for a gradient. The pass `differentiate` replaces both kinds by ordinary ones."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from einquery_kernels.layout import Strided
from einquery_server.graph.rewrite import Graph
from einquery_server.graph.terms import Node, Read, Term


@dataclass(frozen=True, eq=False, repr=False)
class Tracked(Node):
    """A term that a gradient is taken with respect to.

    It is no input, so planning cannot look at its cells. No rule can therefore turn them into constants, through which
    the gradient would silently be 0.
    """

    term: Term
    name: str  # no other has it, so two of equal value stay apart

    @cached_property
    def modes(self) -> tuple[Strided, ...]:
        is_whole = isinstance(self.term, Read) and self.term.at == self.axes
        return self.term.reads[0].node.modes if is_whole else super().modes


@dataclass(frozen=True, eq=False, repr=False)
class Gradient(Node):
    """The derivative of the scalar `loss` by each cell of the `Tracked` that `variable` reads."""

    loss: Term
    variable: Term


def is_tracked(term: Term) -> bool:
    """Whether a gradient may be taken through it."""
    return any(isinstance(node, Tracked) for node in Graph((term,)).nodes)
