"""Run one planned product: pack what TMA cannot read, multiply, and finish."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.ops.contract.fold import Tensor, offsets
from einquery_kernels.ops.contract.plans import Call
from einquery_kernels.ops.contract.wgmma import arrange
from einquery_kernels.ops.contract.wgmma.arrange import Arrangement, TensorMap
from einquery_kernels.ops.contract.wgmma.geometry import STORE_16, STORE_32, STORE_64, STORE_TMA, TILE_N
from einquery_kernels.ops.contract.wgmma.packing import Packer, Packing
from einquery_kernels.ops.contract.wgmma.schedule import TileSchedule
from einquery_kernels.ops.contract.wgmma.variants import FINISHES, FLOAT_NAMES

_UNUSED_MAP = TensorMap((1, 1, 1, 1, 1), (16, 16, 16, 16))


class Product(NamedTuple):
    """Everything is as the kernel sees it, which is after the exchange of `a` and `b` if `swapped`."""

    variant: Variant
    arithmetic: str
    arranged: Arrangement
    schedule: TileSchedule
    swapped: bool
    a_dtype: np.dtype
    b_dtype: np.dtype
    dtype: np.dtype
    scaled: bool


class Launcher:
    """A plan's runner. It declines data that the split cannot hold."""

    def __init__(self, device: CudaDevice, product: Product) -> None:
        arranged, schedule, dtype = product.arranged, product.schedule, product.dtype
        fold, g = arranged.fold, schedule.geometry
        self._device, self._product = device, product
        self._size = g.batches * g.rows * g.columns
        self._finishes = product.scaled or schedule.parts > 1
        self._part_dtype = np.dtype(np.int64 if product.arithmetic == "int8" else np.float32)

        self._a_packer = self._b_packer = None
        if arranged.a.packed or arranged.b.packed:
            a_depth, b_depth = arrange.depth_offsets(arranged)
            self._a_packer = self._packer("a", product.a_dtype, a_depth) if arranged.a.packed else None
            self._b_packer = self._packer("b", product.b_dtype, b_depth) if arranged.b.packed else None

        written = self._part_dtype if self._finishes else dtype
        out_map = arranged.out_map() if written.itemsize == 2 else None
        store = STORE_TMA if out_map else {2: STORE_16, 4: STORE_32, 8: STORE_64}[written.itemsize]
        self._offsets = None
        if out_map is None:
            rows = arrange.result_offsets(fold.m, arranged.m, schedule.padded_rows)
            columns = arrange.result_offsets(fold.n, arranged.n, g.n_tiles * TILE_N[product.arithmetic])
            self._offsets = device.upload(np.concatenate([rows, columns, offsets(fold.batch, "out")]))
        maps = (*arranged.a.map.words(), *arranged.b.map.words(), *(out_map or _UNUSED_MAP).words())
        self._plan = np.array([*maps, *g._replace(store=store), self._size, schedule.blocks], np.int64)
        self._plan_address = self._plan.ctypes.data

    def _packer(self, tensor: Tensor, dtype: np.dtype, depth_offsets: np.ndarray) -> Packer:
        arranged = self._product.arranged
        packing = Packing(arranged.fold, tensor, dtype, self._product.arithmetic, arranged.padded_depth)
        return Packer(self._device, packing, self._device.upload(packing.tables(depth_offsets)))

    def __call__(self, call: Call) -> bool:
        ranges = self._start(call)
        return ranges is None or self._device.is_clear(ranges)

    def _start(self, call: Call) -> DeviceBuffer | None:
        """Launch everything. For a split, returns the buffer whose first word will say whether it failed."""
        device, product, g = self._device, self._product, self._product.schedule.geometry
        a, b = (address(call.b), address(call.a)) if product.swapped else (address(call.a), address(call.b))
        ranges = device.zeros(1 + g.batches * (g.rows + g.columns), np.int64) if product.arithmetic == "split" else None
        first_range = ranges.pointer if ranges else 0
        packed_a = self._a_packer(a, first_range + 8) if self._a_packer else None
        packed_b = self._b_packer(b, first_range + 8 + 8 * g.batches * g.rows) if self._b_packer else None
        parts = product.schedule.parts
        target = device.empty(parts * self._size, self._part_dtype) if self._finishes else call.out
        device.launch(
            product.variant,
            packed_a.pointer if packed_a else a,
            packed_b.pointer if packed_b else b,
            target.pointer,
            self._offsets.pointer if self._offsets else 0,
            first_range,
            self._plan_address,
        )
        if self._finishes:
            exact = product.arithmetic == "int8"
            factors = [_wrapped(factor) if exact else factor for factor in (call.alpha, call.beta)]
            finish = FINISHES["i64" if exact else FLOAT_NAMES[product.dtype]]
            device.launch(finish, target.pointer, parts, self._size, call.out.pointer, call.c, *factors)
        return ranges


def _wrapped(factor: float) -> int:
    return (int(factor) + 2**63) % 2**64 - 2**63
