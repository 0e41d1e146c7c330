"""Find, load and call compiled kernels, through NVIDIA's small runtime library."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import struct
import threading
from pathlib import Path
from typing import Any

from einquery_kernels.backend import DeviceFailed, DeviceUnavailable, OutOfMemory
from einquery_kernels.cuda import build, catalogue, store
from einquery_kernels.cuda.catalogue import Variant

_SLOT_FORMATS = {"i32": "i4x", "i64": "q", "f32": "f4x", "f64": "d"}
_OUT_OF_MEMORY = 2
_NAMES_SHOWN = 3

# A module's first launch sets it up, and its arguments are staged in one block, so launches take turns.
_launching = threading.Lock()


class Kernel:
    """A loaded variant. Each argument has an eight-byte slot, and the runtime takes the slots' addresses."""

    def __init__(self, runtime: ctypes.CDLL, variant: Variant, blob: bytes) -> None:
        self._name = variant.name
        self._runtime = runtime
        self._module, self._function = ctypes.c_void_p(), ctypes.c_void_p()
        size, no_libraries = ctypes.c_size_t(len(blob)), ctypes.c_size_t(0)
        status = runtime.CuteDSLRT_Module_Create_From_Bytes(ctypes.byref(self._module), blob, size, None, no_libraries)
        status = status or runtime.CuteDSLRT_Module_Get_Function(
            ctypes.byref(self._function), self._module, variant.name.encode()
        )
        if status:
            raise DeviceFailed(f"kernel {variant.name} did not load: {self._error_name(status)}")
        formats = ["Q" if word[0] == "*" else _SLOT_FORMATS[word] for word in variant.signature.split()]
        self._pack = struct.Struct(f"<{''.join(formats)}Qq").pack_into  # then the stream, then CUDA's status
        count = len(formats) + 2
        self._slots = (ctypes.c_int64 * count)()
        first = ctypes.addressof(self._slots)
        self._addresses = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self._count = ctypes.c_size_t(count)

    def launch(self, arguments: tuple[float, ...], stream: Any) -> None:
        with _launching:
            self._pack(self._slots, 0, *arguments, int(stream), 0)
            status = self._runtime.CuteDSLRT_Function_Run(self._function, self._addresses, self._count)
            cuda_status = self._slots[-1]
        if cuda_status == _OUT_OF_MEMORY:
            raise OutOfMemory(f"the device has no memory left to start kernel {self._name}")
        if status or cuda_status:
            raise DeviceFailed(f"kernel {self._name} failed: {self._error_name(status)}, CUDA error {cuda_status}")

    def _error_name(self, status: int) -> str:
        return str(self._runtime.CuteDSLRT_GetErrorName(status).decode())


class KernelPool:
    """The kernels of one architecture. Each is loaded on first use, from the kernel folder or else the cache.

    With no compiler to make good a missing kernel, every object is read at the start, and none may be missing.
    """

    def __init__(self, arch: str, kernel_dir: Path | None) -> None:
        self._arch = arch
        self._kernels: dict[Variant, Kernel] = {}
        self._locks: dict[Variant, threading.Lock] = {}
        self._blobs: dict[Variant, bytes | None] = {}
        installed = store.installed_version()
        if kernel_dir is not None:
            if not all((kernel_dir / name).is_file() for name in (store.VERSION_FILE, store.RUNTIME_LIBRARY)):
                raise DeviceUnavailable(f"{kernel_dir} holds no kernels: fill it with `einquery kernels build --out`")
            self._version = (kernel_dir / store.VERSION_FILE).read_text().strip()
            self._folders = [kernel_dir, store.cache_folder(self._version)]
            library = kernel_dir / store.RUNTIME_LIBRARY
        elif installed is not None:
            self._version, self._folders = installed, [store.cache_folder(installed)]
            library = store.installed_runtime()
        else:
            raise DeviceUnavailable(f"{build.NO_COMPILER}, or pass --kernel-dir")
        self._can_build = installed == self._version
        if not self._can_build and not (self._folders[0] / arch).is_dir():
            raise DeviceUnavailable(f"{kernel_dir} has no kernels for this card: build them with --arch {arch}")
        if not self._can_build:
            self._blobs = {variant: self._stored(variant) for variant in catalogue.variants(arch)}
            if lacking := [variant.name for variant, blob in self._blobs.items() if blob is None]:
                others = f" and {len(lacking) - _NAMES_SHOWN} more" if len(lacking) > _NAMES_SHOWN else ""
                raise DeviceUnavailable(
                    f"{kernel_dir} lacks the kernel {', '.join(lacking[:_NAMES_SHOWN])}{others} for {arch}, or has it "
                    "damaged or from another version of einquery: fill it again with `einquery kernels build --out`"
                )
        self._runtime = _open_runtime(library.resolve())

    def get(self, variant: Variant) -> Kernel:
        kernel = self._kernels.get(variant)
        if kernel is None:
            with self._locks.setdefault(variant, threading.Lock()):
                kernel = self._kernels.get(variant) or Kernel(self._runtime, variant, self._read(variant))
                self._kernels[variant] = kernel
        return kernel

    def named(self, name: str) -> Variant | None:
        return next((variant for variant in catalogue.variants(self._arch) if variant.name == name), None)

    def version(self) -> str:
        """Changes whenever any kernel does."""
        paths = (store.object_path(Path(), v, self._arch, self._version) for v in catalogue.variants(self._arch))
        return hashlib.sha256(" ".join(map(str, paths)).encode()).hexdigest()[:12]

    def loaded(self) -> tuple[str, ...]:
        return tuple(sorted(variant.name for variant in list(self._kernels)))

    def _stored(self, variant: Variant) -> bytes | None:
        for folder in self._folders:
            with contextlib.suppress(OSError):
                if _is_whole(blob := store.object_path(folder, variant, self._arch, self._version).read_bytes()):
                    return blob
        return None

    def _read(self, variant: Variant) -> bytes:
        return self._blobs.get(variant) or self._stored(variant) or build.build([variant], self._arch)[0].read_bytes()


def _is_whole(blob: bytes) -> bool:
    """Whether this is an ELF object that reaches to the end of its table of sections, which comes last."""
    if len(blob) < 64 or blob[:4] != b"\x7fELF":
        return False
    table, entry_size, entries = struct.unpack_from("<Q10xHH", blob, 40)
    return bool(len(blob) >= table + entry_size * entries)


@functools.cache
def _open_runtime(path: Path) -> ctypes.CDLL:
    try:
        runtime = ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceUnavailable(f"the kernel runtime does not load: {error}") from error
    runtime.CuteDSLRT_GetErrorName.restype = ctypes.c_char_p
    # The library exports this but does not offer it to the objects it loads, and a missing symbol aborts the process.
    runtime.CuteDSLRT_RegisterGlobalFunction(b"_cuTensorMapEncodeTiled", runtime._cuTensorMapEncodeTiled)
    return runtime
