"""The CUDA backend's memory, threads, failure handling and tuning."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from einquery_kernels.backend import DeviceUnavailable, OutOfMemory
from einquery_kernels.cuda import CudaBackend, device_count, locked, transfer, tuning
from einquery_kernels.cuda.tuning import Tuner
from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.contract import contract
from support.backend_oracles import plain
from support.gpu import contraction_of, kernel_dir, open_cuda, tune_into

pytestmark = pytest.mark.gpu


@pytest.fixture
def opened():
    backends = []
    yield lambda **options: backends.append(open_cuda(**options)) or backends[-1]
    for backend in backends:
        backend.close()


TUNABLE = {"size": 3000, "terms": 60}  # on any card, several native plans are close


def product(backend, size, seed=0, terms=None):
    rng = np.random.default_rng(seed)
    a, b = rng.standard_normal((size, terms or size)), rng.standard_normal((terms or size, size))
    return contraction_of("ik,kj->ij", plain(backend, a), plain(backend, b), np.float64), a @ b


@pytest.mark.parametrize("pinned_limit", [0, 1 << 30])
def test_round_trips(opened, monkeypatch, pinned_limit):
    monkeypatch.setattr(transfer, "_PINNED_LIMIT", pinned_limit)
    backend = opened()
    arrays = [np.random.default_rng(size).integers(0, 255, size, np.uint8) for size in (0, 1, 2**18, 2**18, 41_000_003)]
    arrays[3] = arrays[3][::-1].copy()
    fetched = [backend.download(View(backend.upload(array), row_major(array.shape))) for array in arrays]
    for array, result in zip(arrays, fetched, strict=True):
        np.testing.assert_array_equal(result, array)


def test_strided_panels_travel_up_across_and_down(opened):
    first, second = opened(), opened()
    whole = np.random.default_rng(0).standard_normal((1500, 2000))
    for panel in np.s_[::-1, 300:1700], np.s_[3:5, ::7], np.s_[:0]:
        target, expected = np.zeros_like(whole), np.zeros_like(whole)
        expected[panel] = whole[panel]
        buffer = second.receive(first.upload(whole[panel]), first)
        second.download_into(View(buffer, row_major(target[panel].shape)), target[panel])
        np.testing.assert_array_equal(target, expected)


def test_the_budget_counts_live_buffers_and_the_device_survives_it(opened):
    backend = opened(memory_budget=10 << 20)
    held = backend.upload(np.zeros(1 << 20))
    assert backend.info().memory_used == 8 << 20
    with pytest.raises(OutOfMemory, match="budget"):
        backend.upload(np.zeros(1 << 19))
    del held
    assert backend.info().memory_used == 0
    contraction, expected = product(backend, 300)
    for _ in range(50):
        result = backend.download(contract(backend, contraction).view)
    np.testing.assert_allclose(result, expected, atol=1e-11)


def test_more_than_the_card_has_is_out_of_memory(opened):
    backend = opened(memory_budget=1 << 50)
    vector = plain(backend, np.ones(1 << 20))
    with pytest.raises(OutOfMemory):
        contract(backend, contraction_of("i,j->ij", vector, vector, np.float64))
    assert backend.download(contract(backend, contraction_of("i,i->", vector, vector, np.float64)).view) == 1 << 20


def test_threads_share_a_backend(opened):
    backend = opened()

    def work(seed):
        contraction, expected = product(backend, 190 + seed % 3 * 30, seed)
        np.testing.assert_allclose(backend.download(contract(backend, contraction).view), expected, atol=1e-11)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(48)))


def test_a_faulting_kernel_takes_the_device_out_of_service(opened):
    opened()
    code = f"""
import numpy as np, pytest
from pathlib import PosixPath
from einquery_kernels.backend import DeviceFailed
from einquery_kernels.ops.contract.contraction import Contraction
from einquery_kernels.cuda import CudaBackend
from einquery_kernels.ops.contract import contract
from einquery_kernels.layout import View, row_major
backend = CudaBackend(0, {kernel_dir()!r})
buffer = backend.upload(np.ones(8))
buffer.pointer += 1  # misaligned, which faults without touching other memory
view = View(buffer, row_major([8]))
with pytest.raises(DeviceFailed):
    backend.download(contract(backend, Contraction(view, (0,), view, (0,), (), view.dtype)).view)
with pytest.raises(DeviceFailed, match="out of service"):
    backend.upload(np.ones(8))
assert backend.info().model
backend.close()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_bad_settings_are_named(opened):
    opened()
    with pytest.raises(DeviceUnavailable, match="there is no cuda"):
        CudaBackend(device_count(), kernel_dir())
    with pytest.raises(ValueError, match="fastest"):
        CudaBackend(0, kernel_dir(), tuning="fastest")


def test_a_pinned_variant_runs(opened):
    backend = opened(tuning="direct_f64_f64")
    contraction, expected = product(backend, 512)
    view, kernel = contract(backend, contraction)
    assert kernel.startswith("direct_f64_f64")
    np.testing.assert_allclose(backend.download(view), expected, atol=1e-11)


@pytest.fixture
def records(tmp_path, monkeypatch):
    return tune_into(tmp_path, monkeypatch)


def test_tuning_keeps_the_bits_and_its_choice_outlives_the_process(opened, records):
    backend = opened(tuning="on")
    contraction, _ = product(backend, **TUNABLE)
    before = [backend.download(contract(backend, contraction).view) for _ in range(2)]
    backend.device.part(Tuner).wait()
    np.testing.assert_array_equal(backend.download(contract(backend, contraction).view), before[0])
    ((key, names),) = json.loads(records()[0].read_text()).items()
    assert len(names) > 1

    records()[0].write_text(json.dumps({key: names[::-1]}))
    restarted = opened(tuning="on")
    assert contract(restarted, product(restarted, **TUNABLE)[0]).kernel == names[-1]


def test_nothing_is_tuned_under_load(opened, records):
    backend = opened(tuning="on")
    contraction, _ = product(backend, **TUNABLE)
    with backend.device:
        for _ in range(2):
            contract(backend, contraction)
        threading.Event().wait(10 * tuning.QUIET_SECONDS)
        assert not records()
    backend.device.part(Tuner).wait()
    assert records()


def test_blocks_of_locked_arrays_arrive_whole_and_the_lock_goes_with_the_array(opened, monkeypatch):
    monkeypatch.setattr(locked, "LEAST_BYTES", 0)
    first, second = opened(), opened()
    for seed in range(3):  # the allocator is likely to give the same pages again
        flat = np.random.default_rng(seed).standard_normal(6 * 500 * 2000)
        whole = flat.reshape(6, 500, 2000)
        first.lock_pages(flat)
        second.lock_pages(flat)
        direct = np.s_[:], np.s_[5], np.s_[..., 1001:], np.s_[:, 3:77], np.s_[1, ::3, 5:1000]
        staged = np.s_[::-1], np.s_[:, 3:77, :1000], np.s_[..., ::2], np.s_[..., :100]
        for panel in (*direct, *staged):
            assert (locked.lines_of(whole[panel]) is not None) == (panel in direct)
            view = View(second.upload(whole[panel]), row_major(whole[panel].shape))
            np.testing.assert_array_equal(second.download(view), whole[panel])
        del flat, whole
        assert not locked._tried
