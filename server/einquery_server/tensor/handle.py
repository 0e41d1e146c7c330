"""The tensor handle: cells on the host, on a device or on both, with a layout and what planning knows of the values."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from einquery_kernels.layout import Strided, row_major
from einquery_server.tensor.host import blocks


class Storage:
    """A flat buffer that never changes. Tensors that view the same cells share it, and devices find copies by it."""

    def __init__(self, data: np.ndarray) -> None:
        self.dtype, self.size = data.dtype, data.size
        self._data = data
        self._download: Callable[[], np.ndarray] | None = None

    @classmethod
    def on_device(cls, size: int, dtype: np.dtype, download: Callable[[], np.ndarray]) -> Storage:
        """Cells that the host does not have yet. `download` keeps them alive where they lie."""
        storage = cls(np.empty(0, dtype))
        storage.size, storage._download = size, download
        return storage

    @property
    def is_on_host(self) -> bool:
        return self._download is None

    def to_host(self) -> np.ndarray:
        """The cells, which the caller must not change."""
        if (download := self._download) is not None:
            self._data = download()
            self._download = None
        return self._data

    @cached_property
    def finite(self) -> bool:
        return self.dtype.kind in "biu" or all(np.isfinite(self.to_host()[b]).all() for b in blocks(self.size))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return (int(self.to_host().min()), int(self.to_host().max())) if self.size else (0, 0)

    @cached_property
    def extremes(self) -> tuple[float, float]:
        parts = (self.to_host()[block] for block in blocks(self.size))
        ends = [(float(own.min()), float(own.max())) for part in parts if (own := part[np.isfinite(part)]).size]
        return (min(ends)[0], max(high for _, high in ends)) if ends else (0, 0)

    @cached_property
    def magnitudes(self) -> tuple[float, float]:
        least, greatest = 1.0, 1.0
        for block in blocks(self.size):
            sizes = np.abs(self.to_host()[block].astype(np.float64))
            sizes[(sizes == 0) | ~np.isfinite(sizes)] = 1
            least, greatest = min(least, float(sizes.min())), max(greatest, float(sizes.max()))
        return least, greatest


class Tensor:
    """A storage under a layout. Tensors are compared by identity.

    `data`, `array` and the statistics download cells that lie on a device alone. Nothing else does.
    """

    def __init__(
        self,
        data: np.ndarray | Storage,
        modes: tuple[Strided, ...],
        name: str = "",
        zero_outside: tuple[Tensor, ...] = (),
    ) -> None:
        self.storage = storage = data if isinstance(data, Storage) else Storage(data)
        self.dtype = storage.dtype
        self.size = storage.size  # elements in the flat buffer
        self.modes = modes
        self.name = name  # empty for labels and masks that planning made
        self.zero_outside = zero_outside  # masks of the same layout; where one is false, the cell holds 0

    @classmethod
    def of(cls, array: np.ndarray, name: str = "") -> Tensor:
        return cls(np.ascontiguousarray(array).reshape(-1), row_major(array.shape), name)

    def viewed(self, modes: tuple[Strided, ...], name: str = "", zero_outside: tuple[Tensor, ...] = ()) -> Tensor:
        """The same cells, wherever they lie, under another layout and name."""
        return Tensor(self.storage, modes, name, zero_outside)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([mode.extent for mode in self.modes])

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def data(self) -> np.ndarray:
        """The flat buffer, which the caller must not change."""
        return self.storage.to_host()

    def array(self) -> np.ndarray:
        """The cells, shaped. They are copied only if the layout is not row-major."""
        shape = self.shape
        if self.modes == row_major(shape):
            return self.data[: math.prod(shape)].reshape(shape)
        return self.data[sum(np.ix_(*(mode.offsets() for mode in self.modes)))]

    @property
    def finite(self) -> bool:
        return self.storage.finite

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest of integer cells."""
        return self.storage.bounds

    @property
    def extremes(self) -> tuple[float, float]:
        """The least and the greatest of the finite cells."""
        return self.storage.extremes

    @property
    def magnitudes(self) -> tuple[float, float]:
        """The least and the greatest absolute value among the finite cells other than zero, widened to hold 1."""
        return self.storage.magnitudes
