"""Open the CUDA backend for a test, or skip it with the reason."""

import os
from pathlib import Path

import numpy as np
import pytest

from einquery_kernels.backend import DeviceUnavailable
from einquery_kernels.cuda import CudaBackend, store, tuning
from einquery_kernels.ops.contract.contraction import Contraction


def kernel_dir():
    folder = os.environ.get("EINQUERY_KERNEL_DIR")
    return Path(folder) if folder else None


def open_cuda(tuning="off", memory_budget=None):
    """Every buffer that a kernel is to fill starts as NaN."""
    try:
        backend = CudaBackend(0, kernel_dir(), memory_budget, tuning)
    except DeviceUnavailable as error:
        pytest.skip(str(error))
    backend.device.poison = True
    return backend


def tune_into(tmp_path, monkeypatch):
    """Tune soon, and keep the records here. Gives a function that lists them."""
    kernels = store.cache_folder(store.installed_version() or "")
    monkeypatch.setattr(store, "cache_root", lambda: tmp_path)
    monkeypatch.setattr(store, "cache_folder", lambda version: kernels)
    monkeypatch.setattr(tuning, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(tuning, "_MOST_SPREAD", float("inf"))  # other tests may be sharing the card
    return lambda: list((tmp_path / "tuning").glob("*.json"))


def require_hopper(backend):
    if backend.device.arch != "sm_90a":
        pytest.skip("needs a Hopper card")


def contraction_of(equation, a, b, dtype, **options):
    a_indices, b_indices, out = (tuple(map(ord, term)) for term in equation.replace("->", ",").split(","))
    return Contraction(a, a_indices, b, b_indices, out, np.dtype(dtype), **options)
