"""What runs blocks: the devices of this machine, or the workers of a cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from einquery_server.runtime.blocks.choose import Target
from einquery_server.runtime.blocks.stage import Stage, Task
from einquery_server.tensor.handle import Tensor


class Done(NamedTuple):
    """A finished task."""

    where: tuple[tuple[str, Any], ...]  # for stats: its "device", and its "worker" or "slot" if there are several
    kernel: str
    block: Any  # a handle on the result, if the site has kept it


class Site(Protocol):
    """It serves one run of one program."""

    target: Target
    home: int  # the place for steps that are not cut
    shipped: Counter[Tensor]  # the bytes of each input that were not resident

    def where(self, place: int) -> Mapping[str, Any]:
        """The place that a task is meant for, as stats name it."""

    def holds(self, tensor: Tensor) -> bool:
        """Whether any block of the tensor is resident."""

    def host_bytes(self, stage: Stage) -> int:
        """The memory of this process that running a stage takes, beside a result that is written to the host."""

    def run(self, stage: Stage, tasks: Sequence[Task], result: np.ndarray | None) -> list[Done]:
        """Write each task's block into its slices of `result`; without one, keep the blocks."""

    def fetch(self, block: Any, into: np.ndarray | None) -> np.ndarray:
        """A kept block's cells: in `into` if there is one, else in a flat array."""
