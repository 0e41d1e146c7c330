"""The backend protocol on NumPy and BLAS."""

from __future__ import annotations

import math
import platform
from collections.abc import Callable, Sequence

import numpy as np

from einquery_kernels.axes import common_axes
from einquery_kernels.backend import Arrival, Computed, Contraction, DeviceInfo, Precision, row_limits
from einquery_kernels.cpu.attention import attention_into
from einquery_kernels.cpu.blocks import BLOCK_CELLS, Workers, readers
from einquery_kernels.cpu.contract import contract_into, result_shape
from einquery_kernels.cpu.memory import HostBuffer, HostMemory
from einquery_kernels.cpu.pointwise import copy_into, map_into, reduce_into
from einquery_kernels.cpu.top_k import top_k_into
from einquery_kernels.formula import Formula, Reduction, simplified
from einquery_kernels.layout import View, row_major
from einquery_kernels.rows import reduce_rows_first

_LONGEST_ROW = 4 * BLOCK_CELLS  # a longer one is reduced in a pass of its own, to keep temporaries small


class CpuBackend:
    """`memory_budget` bounds the bytes of live buffers, by default to half the host's memory."""

    name = "cpu"

    def __init__(self, memory_budget: int | None = None) -> None:
        self._memory = HostMemory(memory_budget)
        self._workers = Workers()

    def upload(self, array: np.ndarray) -> HostBuffer:
        return self._memory.adopt(np.require(array, requirements=["C", "A"]).reshape(-1))

    def download(self, view: View) -> np.ndarray:
        shape = view.shape
        if 0 in shape:
            return np.empty(shape, view.dtype)
        axes = common_axes([view.modes])
        if not axes or (len(axes) == 1 and isinstance(step := axes[0].steps[0], int) and step == 1):
            shared = readers([view], axes)[0].array.reshape(shape)
            shared.flags.writeable = False
            return shared
        return self.download(self.copy(view, view.dtype).view)

    def start_download(self, view: View) -> Arrival:
        return Arrival(self.download(view), lambda nbytes: None)

    def copy(self, view: View, dtype: np.dtype) -> Computed:
        out, result = self._result(view.shape, dtype)
        if out.size:
            copy_into(out, view, self._workers)
        return Computed(result, "numpy_copy")

    def contract(self, contraction: Contraction) -> Computed:
        out, result = self._result(result_shape(contraction), contraction.dtype)
        return Computed(result, f"numpy_{contract_into(out, contraction) if out.size else 'empty'}")

    def map(self, formula: Formula, inputs: Sequence[View], dtype: np.dtype, row_modes: int = 0) -> Computed:
        shape = inputs[0].shape
        out, result = self._result(shape, dtype)
        if out.size:
            if math.prod(shape[len(shape) - row_modes :]) > _LONGEST_ROW:
                formula, inputs = reduce_rows_first(self.reduce, formula, inputs, row_modes)
                row_modes = 0
            map_into(out, simplified(formula), inputs, row_modes, self._workers)
        return Computed(result, "numpy_map")

    def reduce(self, reduction: Reduction, formula: Formula, inputs: Sequence[View], kept: int) -> Computed:
        out, result = self._result(inputs[0].shape[:kept], np.dtype(np.float64))
        if out.size:
            reduce_into(out, reduction, simplified(formula), inputs, kept, self._workers)
        return Computed(result, "numpy_reduce")

    def top_k(self, view: View, k: int, largest: bool) -> Computed:
        *rows, length = view.shape
        out, result = self._result((*rows, min(k, length)), np.dtype(np.int64))
        if out.size:
            top_k_into(out.reshape(-1, min(k, length)), self.download(view).reshape(-1, length), largest, self._workers)
        return Computed(result, "numpy_top_k")

    def attention(
        self, q: View, k: View, v: View, scale: float, limits: np.ndarray | None = None, precision: Precision = "full"
    ) -> Computed:
        shape = (*q.shape[:2], v.shape[2])
        out, result = self._result(shape, np.dtype(np.float64))
        if out.size:
            arrays = [self.download(view).astype(np.float64, copy=False) for view in (q, k, v)]
            attention_into(
                out.reshape(shape), arrays[0], arrays[1], arrays[2], scale, row_limits(limits, shape[1], k.shape[1])
            )
        return Computed(result, "numpy_attention")

    def mark(self) -> Callable[[], None]:
        return self.synchronize

    def synchronize(self) -> None:
        """Every call has finished its work when it returns."""

    def info(self) -> DeviceInfo:
        memory = self._memory
        return DeviceInfo(platform.machine(), memory.total, memory.budget, memory.used, ("numpy",))

    def close(self) -> None:
        self._workers.close()

    def _result(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, View]:
        buffer = self._memory.allocate(math.prod(shape), np.dtype(dtype))
        return buffer.array, View(buffer, row_major(shape))
