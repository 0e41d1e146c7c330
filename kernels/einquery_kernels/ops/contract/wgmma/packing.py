"""Turn an operand that TMA cannot read, or that has the wrong type, into packed rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.ops.contract.fold import Fold, Tensor, extent
from einquery_kernels.ops.contract.wgmma.arrange import ceil_div, row_tables, runs_along_k
from einquery_kernels.ops.contract.wgmma.geometry import PACK_TILE
from einquery_kernels.ops.contract.wgmma.variants import FLOAT_NAMES, PACKS

CELL_BYTES = {"int8": 1, "f16": 2, "bf16": 2, "split": 4}
MAX_TABLE = 1 << 24  # entries; beyond this the tables cost too much to make and to keep


class Packing(NamedTuple):
    fold: Fold
    tensor: Tensor
    dtype: np.dtype
    arithmetic: str
    padded_depth: int

    def tables(self, depth_offsets: np.ndarray) -> np.ndarray:
        rows, places = row_tables(self.fold, self.tensor)
        itemsize, count = self.dtype.itemsize, len(rows)
        tables = [(rows * itemsize, count), (places, count), (depth_offsets * itemsize, self.padded_depth)]
        # Repeating the last entry up to whole tiles means that the kernel reads only real cells, with no bounds.
        return np.concatenate([np.pad(x, (0, ceil_div(n, PACK_TILE) * PACK_TILE - len(x)), "edge") for x, n in tables])

    def passes(self) -> tuple[Variant, ...]:
        if self.arithmetic == "int8":
            return (PACKS["int", "int8"],)
        source = FLOAT_NAMES[self.dtype]
        if self.arithmetic == "split":
            return PACKS[source, "peak"], PACKS[source, "split"]
        return (PACKS["f16", "copy"] if source == self.arithmetic else PACKS[source, "bf16"],)


class Packer:
    def __init__(self, device: CudaDevice, packing: Packing, tables: DeviceBuffer) -> None:
        fold, tensor = packing.fold, packing.tensor
        rows = extent(fold.m if tensor == "a" else fold.n) * extent(fold.batch)
        self._device, self._tables, self._passes = device, tables, packing.passes()
        self._shape = (rows, extent(fold.k), packing.padded_depth, int(runs_along_k(fold, tensor)))
        self._nbytes = rows * packing.padded_depth * CELL_BYTES[packing.arithmetic]

    def __call__(self, source: int, ranges: int = 0) -> DeviceBuffer:
        """A split records each row's range at `ranges`, which must hold zeros."""
        packed = self._device.empty(self._nbytes, np.uint8)
        for variant in self._passes:
            self._device.launch(variant, source, self._tables.pointer, packed.pointer, ranges, *self._shape)
        return packed
