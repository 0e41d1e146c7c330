"""The CUDA driver, with its status codes turned into exceptions."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable
from typing import Any

from einquery_kernels.backend import DeviceFailed, DeviceUnavailable, OutOfMemory

INSTALL_HINT = "install the gpu extra, with pip install '.[gpu]' in the checkout"

_OUT_OF_MEMORY = 2
_OLDEST_DRIVER = 13000


@functools.cache
def load() -> Any:
    """`cuda.bindings.driver`, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceUnavailable(f"cuda-python is not installed: {INSTALL_HINT}") from error
    try:
        (status,) = driver.cuInit(0)
    except Exception as error:  # each release of the bindings has its own class for a missing library
        raise DeviceUnavailable("no NVIDIA driver was found (libcuda.so.1 does not load)") from error
    if status:
        raise DeviceUnavailable(f"the NVIDIA driver found no usable GPU: {status.name}")
    version = check(driver.cuDriverGetVersion())
    if version < _OLDEST_DRIVER:
        raise DeviceUnavailable(f"the NVIDIA driver supports CUDA {version // 1000}; the kernels need CUDA 13")
    return driver


def device_count() -> int:
    return int(check(load().cuDeviceGetCount()))


def start_early(indices: Iterable[int]) -> None:
    """Start the driver and these cards' contexts on another thread. A server can spend that second on its imports."""

    def start() -> None:
        with contextlib.suppress(DeviceUnavailable, DeviceFailed, OutOfMemory):  # opening a device raises it again
            for index in indices:
                check(load().cuDevicePrimaryCtxRetain(check(load().cuDeviceGet(index))))

    threading.Thread(target=start, name="einquery-driver").start()


def check(returned: tuple[Any, ...]) -> Any:
    """The value that a driver call returned after its status, if it had one."""
    status = returned[0]
    if status:
        raise (OutOfMemory if status == _OUT_OF_MEMORY else DeviceFailed)(f"the CUDA driver reported {status.name}")
    return returned[1] if len(returned) > 1 else None
