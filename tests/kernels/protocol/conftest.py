import warnings

import pytest

from einquery_kernels.backend import DeviceUnavailable
from einquery_kernels.cpu import CpuBackend


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "cpu":
        opened = CpuBackend()
    else:
        cuda = pytest.importorskip("einquery_kernels.cuda")
        try:
            opened = cuda.CudaBackend(0, tuning="off")
        except DeviceUnavailable as error:
            pytest.skip(str(error))
    yield opened
    opened.close()


@pytest.fixture(autouse=True)
def numpy_is_quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield
