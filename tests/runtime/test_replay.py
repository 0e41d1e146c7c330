"""A repeated run is recorded and replayed, and stays right whatever changes around it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from einquery_kernels.cuda import tuning
from einquery_kernels.formula import Op
from einquery_kernels.layout import Strided
from einquery_server.runtime.run import Program
from einquery_server.runtime.steps import FLOAT64, INT64, Gather, Operand, TopK
from einquery_server.tensor.handle import Tensor
from generate.compare import assert_same
from support.blocks import CASES, check_case, serving
from support.gpu import open_cuda, tune_into
from support.programs import CARDS, argument, load, mapped, opened, product, reduced, run

RANDOM = np.random.default_rng(0)
MiB = 1 << 20


@pytest.fixture(params=CARDS)
def kind(request):
    return request.param


@pytest.fixture
def devices(kind):
    with opened(kind, 64 * MiB) as devices:
        yield devices


def count_recordings(devices, monkeypatch):
    backend, made = devices.working[0].backend, []
    record = backend.record
    monkeypatch.setattr(backend, "record", lambda *given: made.append(None) or record(*given))
    return made


def search(rows=500):
    """The five greatest of `f * (a @ x)`, and where they are."""
    scores = mapped((Op.MUL, "0", "1"), product(load("a", rows, 32), argument("x", 32)), argument("f"))
    best = TopK((5,), INT64, (Operand.whole(scores),), True)
    source = Operand(scores, (Strided((5,), (0,)), *scores.modes))
    return Program([Gather((5,), FLOAT64, (source, Operand.whole(best))), best])


def check_search(program, devices, a, seed, check=lambda: None):
    x = np.random.default_rng(seed).standard_normal(32)
    (values, positions), steps = run(program, devices, check, a=a, x=x, f=np.array(seed + 1.0))
    scores = (seed + 1) * (a.array() @ x)
    assert positions.array().tolist() == np.argsort(-scores)[:5].tolist()
    np.testing.assert_allclose(values.array(), np.sort(scores)[:-6:-1], rtol=1e-12)
    return values.array().tobytes(), [step.get("kernel") for step in steps]


def table(rows=500):
    return Tensor.of(RANDOM.standard_normal((rows, 32)))


def test_a_replay_takes_new_arguments_and_gives_the_same_bits(devices, monkeypatch):
    program, a, made = search(), table(), count_recordings(devices, monkeypatch)
    launched = check_search(program, devices, a, 0)
    assert not made
    for seed in range(1, 140):
        check_search(program, devices, a, seed)
    assert check_search(program, devices, a, 0) == launched
    assert len(made) == 1


def test_earlier_results_outlive_later_replays(devices):
    x = load("x", 40_000)
    shifted = mapped((Op.ADD, "0", "1"), x, argument("n"))
    program, zeros = Program([shifted, reduced("max", "0", shifted)]), Tensor.of(np.zeros(40_000))
    results = [run(program, devices, x=zeros, n=np.array(number))[0] for number in range(8)]
    assert len(devices.working[0].recordings) == 1
    assert [(set(large.array()), small.array()) for large, small in results] == [({n}, n) for n in range(8)]


def test_a_large_argument_is_new_on_each_replay(kind):
    program = Program([reduced("sum", "0", argument("x", 600_000))])
    with opened(kind) as devices:
        for number in range(6):
            assert run(program, devices, x=np.full(600_000, number))[0][0].array() == 600_000 * number
        assert len(devices.working[0].recordings) == 1


@pytest.mark.parametrize(("runs_of_each", "tables", "recordings"), [(1, 40, 1), (12, 4, 4), (3, 20, 2)])
def test_a_table_with_new_values_is_never_read_stale(devices, monkeypatch, runs_of_each, tables, recordings):
    program, made, earlier = search(), count_recordings(devices, monkeypatch), []
    for _ in range(tables):
        earlier.append(table())
        for seed in range(runs_of_each):
            check_search(program, devices, earlier[-1], seed)
    assert len(made) == recordings


def test_planned_memory_is_counted_and_given_up_first(devices):
    program, a, device = search(), table(), devices.working[0]
    check_search(program, devices, a, 0)
    before = device.backend.info().memory_used
    for seed in range(4):
        check_search(program, devices, a, seed)
    planned = device.backend.info().memory_used - before
    assert planned >= 4000
    filler = device.with_room(device.backend.upload, np.zeros(device.budget - before - 100, np.uint8))
    assert not device.recordings and device.holds(a)
    del filler
    for seed in range(10):
        check_search(program, devices, a, seed)
    assert len(device.recordings) == 1


def test_an_evicted_table_and_forgotten_tables_spoil_no_replay(kind, devices):
    program, a, device = search(), table(), devices.working[0]
    for seed in range(30):
        check_search(program, devices, a, seed)
        if seed == 15:
            device.resident.evict()
        elif kind == "cuda":
            device.backend.device.forget()
        litter = [device.backend.upload(np.full(size, np.nan)) for size in (8, 64, 512, 16000) * 8]
        del litter


@pytest.mark.gpu
def test_a_recording_goes_with_its_program():
    with opened("cuda") as devices:
        program, a = search(), table()
        for seed in range(4):
            check_search(program, devices, a, seed)
        assert len(devices.working[0].recordings) == 1
        gc.disable()
        try:
            del program
            assert not devices.working[0].recordings
        finally:
            gc.enable()


def test_requests_share_a_program_under_eviction(devices):
    program, tables, device = search(), [table(), table()], devices.working[0]

    def request(seed):
        check_search(program, devices, tables[seed // 150], seed)
        if seed % 40 == 39:
            device.evict()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(request, range(300)))


def test_a_cancelled_run_leaves_the_next_one_right(devices):
    program, a = search(), table()

    def cancelled_after(checks):
        def check():
            if not next(left):
                raise TimeoutError

        left = iter(range(checks, -1, -1))
        return check

    for seed in range(8):
        with pytest.raises(TimeoutError):
            check_search(program, devices, a, seed, cancelled_after(2 if seed == 0 else 0))
        check_search(program, devices, a, seed)
    assert not devices.working[0].users


@pytest.mark.gpu
def test_a_replay_waits_once_and_launches_nothing_itself(monkeypatch):
    class Counting:
        def __getattr__(self, name):
            calls.append(name)
            return getattr(cuda, name)

    with opened("cuda") as devices:
        program, a, device, calls = search(), table(), devices.working[0].backend.device, []
        cuda = device.cuda
        check_search(program, devices, a, 0)
        monkeypatch.setattr(device, "cuda", Counting())
        monkeypatch.setattr(device.transfers, "_cuda", Counting())
        for seed in range(1, 5):
            calls.clear()
            check_search(program, devices, a, seed)
            assert [name for name in calls if "Synchronize" in name] == ["cuEventSynchronize"]
            assert calls.count("cuMemcpyHtoDAsync") == 1 or seed > 1
        assert calls.count("cuGraphLaunch") == 1 and "cuMemsetD8Async" not in calls


@pytest.mark.gpu
def test_replays_keep_their_bits_while_their_kernels_are_tuned(tmp_path, monkeypatch):
    records = tune_into(tmp_path, monkeypatch)
    a, b = (Tensor.of(RANDOM.standard_normal(shape)) for shape in [(3000, 60), (60, 3000)])
    program = Program([reduced("sum", "0", product(load("a", 3000, 60), load("b", 60, 3000)))])
    with opened("cuda", tuning="on") as devices:
        device = devices.working[0].backend.device
        made = count_recordings(devices, monkeypatch)
        before = {run(program, devices, a=a, b=b)[0][0].array().item() for _ in range(5)}
        device.part(tuning.Tuner).wait()
        assert records()
        device.revision += 1  # as if the trials had found a quicker kernel
        assert {run(program, devices, a=a, b=b)[0][0].array().item() for _ in range(10)} == before
        assert len(before) == 1 and len(made) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("folder", ["basics", "operators"])
def test_the_sql_cases_give_the_same_rows_on_every_run(folder):
    open_cuda().close()
    with serving(device="cuda:0") as (_, db):
        for case in sorted((CASES / folder).glob("*.sql")):
            check_case(db, f"{folder}/{case.stem}")
            query = case.read_text().split("\n-- query\n")[1]
            first, *later = (db.sql(query, route="always").to_arrow() for _ in range(5))
            for rows in later:
                assert_same(rows, first, False, 1e-12)
