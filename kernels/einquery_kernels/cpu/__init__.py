"""The default backend without a GPU."""

from einquery_kernels.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
