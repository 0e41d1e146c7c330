"""How many keys each row of an attention sees, kept on the device from one launch to the next."""

from __future__ import annotations

import numpy as np

from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.ops.attention.reference import row_limits


class _ByValue:
    """A key for an array that will not change. Hashing all of its cells would take too long."""

    def __init__(self, cells: np.ndarray) -> None:
        self.cells = cells

    def __hash__(self) -> int:
        return hash(self.cells[:: len(self.cells) // 64 | 1].tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByValue) and (self.cells is other.cells or np.array_equal(self.cells, other.cells))


def limits_on(device: CudaDevice, limits: np.ndarray | None, rows: int, keys: int, multiple: int = 1) -> DeviceBuffer:
    """As int32, with the last repeated up to a multiple. A read-only array that owns its cells is not copied."""
    if limits is not None and (limits.flags.writeable or limits.base is not None):
        limits = limits.copy()
    return device.table(
        ("limits", None if limits is None else _ByValue(limits), rows, keys, multiple),
        lambda: np.pad(row_limits(limits, rows, keys).astype(np.int32), (0, -rows % multiple), "edge"),
    )
