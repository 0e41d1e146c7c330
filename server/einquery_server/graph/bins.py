"""Groups that kernels choose. An axis has a position for each bin, and a mask passes each row in its own bin alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from einquery_kernels.formula import Op, Reduction
from einquery_server.graph.axes import Axis
from einquery_server.graph.inputs import Cells, Input
from einquery_server.graph.terms import Node, Read, Term, apply, is_op, read
from einquery_server.tensor.handle import Tensor

INT32 = np.dtype(np.int32)


@dataclass(frozen=True, eq=False, repr=False)
class Binned(Node):
    """`values` reduced over `over`, each cell into the position of the node's last axis that `bins` gives, if any."""

    op: Reduction
    values: Term
    bins: Term
    over: tuple[Axis, ...]


@dataclass(frozen=True, eq=False, repr=False)
class _BinNumbers(Input):
    """Those that `in_bin` compares with, and nothing else does."""


def in_bin(code: Term, axis: Axis) -> Term:
    """`code` is a position along the axis in every row."""
    numbers = Tensor.of(np.arange(axis.extent))
    return apply(Op.EQ, code, read(_BinNumbers.of(Cells(numbers), numbers), [axis]))


def bin_choice(mask: Term) -> tuple[Axis, Term] | None:
    """The axis and the code of a mask that `in_bin` made."""
    if is_op(mask, Op.EQ) and isinstance(numbers := mask.args[1], Read) and isinstance(numbers.node, _BinNumbers):
        return (numbers.at[0], mask.args[0]) if isinstance(numbers.at[0], Axis) else None
    return None
