"""The values that a loop carries from round to round, and those that it leaves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_server.graph.axes import Axis
from einquery_server.graph.terms import Node, Read, read
from einquery_server.graph.variables import Variable
from einquery_server.tensor.handle import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Carried(Node):
    """A row-major tensor that another program computes. Unlike an input's, its cells are hidden from planning."""

    value: Variable[Tensor]


def carried(axes: Sequence[Axis], dtype: np.dtype, value: Variable[Tensor] | None = None) -> Read:
    """Without a `value`, it is state, which the loop itself fills in."""
    own = tuple(Axis(axis.name, axis.extent) for axis in axes)
    return read(Carried(own, dtype, value or Variable()), axes)
