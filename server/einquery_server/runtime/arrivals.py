"""Results that are still on their way from a device when their program returns, so that sending can begin."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from einquery_kernels.backend import Arrival, Backend
from einquery_kernels.layout import View
from einquery_server.runtime.steps import Step

LEAST_BYTES = 8 << 20  # a smaller result is there before anything could be sent


class Arrivals:
    """Only the results of `steps` may lag. Whoever reads their cells must wait first."""

    def __init__(self, steps: Collection[Step] = ()) -> None:
        self._steps = steps
        self._started: list[Arrival] = []

    def download(self, step: Step, view: View, backend: Backend) -> np.ndarray:
        if step not in self._steps or step.nbytes < LEAST_BYTES:
            return backend.download(view)
        self._started.append(backend.start_download(view))
        return self._started[-1].array

    def wait(self) -> None:
        for array, wait in self._started:
            wait(array.nbytes)

    def wait_for(self, part: np.ndarray) -> None:
        """Until a contiguous array is whole, whether or not it lies in a result."""
        end = part.ctypes.data + part.nbytes
        for array, wait in self._started:
            if 0 < (wanted := end - array.ctypes.data) <= array.nbytes:
                wait(wanted)


NONE_LAG = Arrivals()
