import os
import warnings
from pathlib import Path

import pytest

from einquery_kernels.backend import DeviceUnavailable
from einquery_kernels.cpu import CpuBackend


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "cpu":
        opened = CpuBackend()
    else:
        cuda = pytest.importorskip("einquery_kernels.cuda")
        folder = os.environ.get("EINQUERY_KERNEL_DIR")
        try:
            opened = cuda.CudaBackend(0, Path(folder) if folder else None, tuning="off")
        except DeviceUnavailable as error:
            pytest.skip(str(error))
        opened.device.poison = True
    yield opened
    opened.close()


@pytest.fixture(autouse=True)
def numpy_is_quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield
