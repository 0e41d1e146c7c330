import warnings

import pytest

from einquery_kernels.cpu import CpuBackend
from support.gpu import open_cuda


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    opened = CpuBackend() if request.param == "cpu" else open_cuda()
    yield opened
    opened.close()


@pytest.fixture(autouse=True)
def numpy_is_quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield
