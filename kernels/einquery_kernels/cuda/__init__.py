"""The backend for NVIDIA GPUs. It imports without cuda-python, and never imports the compiler."""

from einquery_kernels.cuda.backend import CudaBackend
from einquery_kernels.cuda.driver import device_count, start_early

__all__ = ["CudaBackend", "device_count", "start_early"]
