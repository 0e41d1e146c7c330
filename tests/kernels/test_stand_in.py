"""The setting that holds a card to a smaller one's limits does hold it to them."""

import numpy as np
import pytest

from einquery_kernels.cuda import stand_in
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.ozaki import variants
from support.backend_oracles import plain
from support.gpu import contraction_of, open_cuda


@pytest.fixture(params=stand_in.ARCHITECTURES)
def backend(request, monkeypatch):
    monkeypatch.setenv(stand_in.VARIABLE, request.param)
    opened = open_cuda()
    yield opened
    opened.close()


def test_an_unknown_card_is_refused(monkeypatch):
    monkeypatch.setenv(stand_in.VARIABLE, "sm_90a")
    with pytest.raises(ValueError, match="must be sm_80 or sm_120a"):
        stand_in.asked_for()


@pytest.mark.gpu
def test_a_launch_past_the_limits_is_refused(backend):
    with backend.device as device:
        shared = stand_in.SHARED_LIMIT + 16
        with pytest.raises(RuntimeError, match=f"ozaki_decide asks for {shared:,} bytes"):
            device.launch(variants.DECIDE, 1, shared, 0, 0, 0, 0, 0, 0)


@pytest.mark.gpu
def test_a_large_product_leaves_the_slow_float64_units(backend):
    a = np.random.default_rng(0).standard_normal((1024, 1024))
    view, kernel = contract(backend, contraction_of("ik,jk->ij", plain(backend, a), plain(backend, a), np.float64))
    assert kernel == "ozaki_mma"
    np.testing.assert_allclose(backend.download(view), a @ a.T, rtol=1e-13, atol=1e-12)
