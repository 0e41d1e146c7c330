"""Run our kernels and PyTorch on the same device memory, and time both the same way."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.harness import Bench, Skip
from einquery_kernels.cuda import CudaBackend
from einquery_kernels.cuda.device import address
from einquery_kernels.layout import Strided, View
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.contraction import Contraction

_TOLERANCES = {"float64": 1e-12, "float32": 3e-6}


class Card:
    """A backend whose stream is also PyTorch's current one, so the work of both runs in program order."""

    def __init__(self, bench: Bench, tuning: str = "off") -> None:
        bench.require_gpu()
        torch = bench.torch()
        if torch is None:
            raise Skip("needs PyTorch as the peer")
        self.torch: ModuleType = torch
        index, folder = int(bench.device.partition(":")[2]), os.environ.get("EINQUERY_KERNEL_DIR")
        self.backend = CudaBackend(index, Path(folder) if folder else None, tuning=tuning)
        torch.cuda.set_device(index)
        torch.cuda.set_stream(torch.cuda.ExternalStream(int(self.backend.device.stream)))
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.manual_seed(0)

    def random(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.torch.randn(shape, dtype=getattr(self.torch, dtype), device="cuda")

    def view(self, tensor: Any) -> View:
        """A tensor's own memory, as the backend's input."""
        name = str(tensor.dtype).removeprefix("torch.")
        dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
        nbytes = tensor.untyped_storage().nbytes()
        buffer = _Borrowed(tensor, tensor.untyped_storage().data_ptr(), dtype, nbytes // dtype.itemsize, nbytes)
        modes = tuple(Strided((size,), (stride,)) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return View(buffer, modes, tensor.storage_offset())

    def tensor(self, view: View) -> Any:
        """A compact result's own memory, as a tensor."""
        nbytes = int(np.prod(view.shape)) * view.dtype.itemsize
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address(view), False), "version": 2}
        raw = self.torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=view), device="cuda")
        return raw.view(getattr(self.torch, view.dtype.name)).reshape(view.shape)

    def contraction(self, equation: str, a: Any, b: Any, dtype: Any = None) -> Contraction:
        """One that converts its operands anew on every call."""
        a_indices, b_indices, out = (tuple(map(ord, term)) for term in equation.replace("->", ",").split(","))
        left = self.view(a)
        return Contraction(left, a_indices, self.view(b), b_indices, out, np.dtype(dtype or left.dtype), keep=False)

    def error(self, result: Any, reference: Any) -> float:
        """The norm of the difference over the norm of a float64 reference."""
        return float((result.double() - reference).norm() / reference.norm())

    def seconds(self, work: Callable[[], object], repeats: int = 7) -> float:
        """The median time from one call's end to the next one's, so host time counts wherever the card waits."""
        events = [self.torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        work()
        for event in events:
            work()
            event.record()
        events[-1].synchronize()
        return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(repeats)) / 1e3

    def race(self, ours: Callable[[], object], peer: Callable[[], object], rounds: int = 4, repeats: int = 3) -> Any:
        """Both median times. The card slows as it warms, so the two take turns, and turns at going first."""
        times: list[list[float]] = [[], []]
        for turn in range(rounds):
            for side in (0, 1) if turn % 2 else (1, 0):
                times[side].append(self.seconds((ours, peer)[side], repeats))
        return statistics.median(times[0]), statistics.median(times[1])

    def compare(self, equation: str, extents: dict[str, int], dtype: str, rounds: int = 4) -> tuple[float, float, str]:
        """Our seconds, those of `torch.einsum`, and our kernel, on random data. Raises if our answer is wrong."""
        terms = equation.partition("->")[0].split(",")
        a, b = (self.random(tuple(extents[index] for index in term), dtype) for term in terms)
        contraction = self.contraction(equation, a, b)
        view, kernel = contract(self.backend, contraction)
        error = self.error(self.tensor(view), self.torch.einsum(equation, a.double(), b.double()))
        if not error < _TOLERANCES[dtype]:
            raise AssertionError(f"{kernel} is off by {error:.1e} on {equation} in {dtype}")
        ours, peer = self.race(
            lambda: contract(self.backend, contraction), lambda: self.torch.einsum(equation, a, b).contiguous(), rounds
        )
        return ours, peer, kernel


class _Borrowed:
    def __init__(self, owner: Any, pointer: int, dtype: np.dtype, size: int, nbytes: int) -> None:
        self.owner, self.pointer, self.dtype, self.size, self.nbytes = owner, pointer, dtype, size, nbytes
