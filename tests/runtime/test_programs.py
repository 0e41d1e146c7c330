"""Programs with slots, fallbacks and results that stay on their device, against NumPy."""

import time

import numpy as np
import pytest

from einquery_kernels.formula import Op
from einquery_kernels.layout import Strided, row_major
from einquery_server.runtime import measure
from einquery_server.runtime.blocks.choose import BlockOptions
from einquery_server.runtime.cost import NOMINAL_GPU, Rates
from einquery_server.runtime.device import TensorLost
from einquery_server.runtime.run import Program
from einquery_server.runtime.steps import FLOAT32, FLOAT64, INT64, Fallback, Gather, Load, Operand
from einquery_server.stats import Stats
from einquery_server.tensor.handle import Tensor
from support.gpu import require_hopper
from support.programs import CARDS, argument, has_no_number, load, mapped, opened, ops, product, reduced, run

RANDOM = np.random.default_rng(0)
MiB = 1 << 20


@pytest.fixture(params=["cpu", *CARDS])
def devices(request):
    with opened(request.param) as devices:
        yield devices


@pytest.fixture(params=CARDS)
def card(request):
    with opened(request.param, 3 * MiB) as devices:
        yield devices


def guarded():
    """The sum of twice `x`, or if a cell is not finite, of its finite cells times `w`. Beside it, the sum of `y`."""
    x, planned = argument("x", 50), []

    def plan():
        planned.append(None)
        return mapped((Op.SELECT, (Op.IS_FINITE, "0"), (Op.MUL, "0", "1"), 0), x, load("w", 50))

    fast = mapped((Op.MUL, "0", 2), x)
    either = Fallback((50,), FLOAT64, (Operand.whole(fast), Operand.whole(has_no_number(fast))), plan_fallback=plan)
    return Program([reduced("sum", "0", either), reduced("min", "0", load("y", 9))]), planned


def test_each_run_binds_its_own_values(devices):
    program = Program([mapped((Op.MUL, "0", "1"), product(load("a", 20, 30), argument("x", 30)), argument("f"))])
    for number in range(12):
        if number % 5 == 0:
            a = Tensor.of(RANDOM.standard_normal((20, 30)))
        x = RANDOM.standard_normal(30)
        (result,), steps = run(program, devices, a=a, x=x, f=np.array(number))
        np.testing.assert_allclose(result.array(), number * (a.array() @ x), atol=1e-12)
        assert [(step["op"], step.get("cached")) for step in steps] == [
            ("load", number % 5 > 0),
            ("contract", None),
            ("map", None),
            ("emit", None),
        ]
    assert len(devices.working[0].resident) == 1


def test_a_value_that_does_not_fit_its_slot_is_refused(devices):
    program, a = Program([product(load("a", 2, 3), argument("x", 3))]), Tensor.of(np.ones((2, 3)))
    for tensor, x in (a, np.ones(2)), (Tensor.of(np.ones(5)), np.ones(3)), (Tensor.of(np.ones(6, "f4")), np.ones(3)):
        with pytest.raises(ValueError, match="was given"):
            run(program, devices, a=tensor, x=x)


def test_a_slot_can_be_a_result(devices):
    array = np.arange(6.0).reshape(2, 3)
    turned = Load((3, 2), FLOAT64, (), layout=row_major((2, 3))[::-1], size=6, source="a")
    program = Program([load("a", 2, 3), turned, argument("x", 2, 3)])
    for number in range(5):
        results, _ = run(program, devices, a=Tensor.of(array), x=array + number)
        assert [r.array().tolist() for r in results] == [x.tolist() for x in (array, array.T, array + number)]


@pytest.mark.parametrize("options", [BlockOptions(), BlockOptions(7)], ids=["whole", "blocks"])
def test_a_window_is_chosen_when_the_program_runs(devices, options):
    cube, at = load("cube", 20, 30), argument("at", 12, dtype=INT64)
    rows, columns = cube.modes
    source = Operand(cube, (rows, Strided((12,), (0,)), columns))
    program = Program([Gather((20, 12), FLOAT64, (source, Operand(at, (Strided((20,), (0,)), *at.modes))))])
    tensor = Tensor.of(RANDOM.standard_normal((20, 30)))
    for first in range(6):
        values = {"cube": tensor, "at": np.arange(first, first + 12)}
        (result,) = program.run(lambda slot, v=values: v[slot.source], devices, Stats(), lambda: None, options)
        np.testing.assert_array_equal(result.array(), tensor.array()[:, first : first + 12])


def test_a_fallback_follows_its_flag_whatever_came_before(devices):
    (program, planned), w, y = guarded(), RANDOM.standard_normal(50), np.arange(3.0, 12)
    tensors = {"w": Tensor.of(w), "y": Tensor.of(y)}
    for number, trips in enumerate([0] * 5 + [1] * 7 + [0, 1, 0, 1, 1, 0, 0, 0, 0, 0]):
        x = RANDOM.standard_normal(50)
        x[7] = np.inf if trips else x[7]
        (total, least), _ = run(program, devices, x=x, **tensors)
        assert total.array() == pytest.approx(np.delete(x * w, 7).sum() if trips else 2 * x.sum()), number
        assert least.array() == 3
        assert len(planned) == (number >= 5)


def test_a_wrong_guess_redoes_only_what_depends_on_it_and_is_not_made_again(card):
    (program, _), values = (
        guarded(),
        {"x": np.full(50, np.nan), "w": Tensor.of(np.ones(50)), "y": Tensor.of(np.ones(9))},
    )
    first, *later = (ops(run(program, card, **values)[1]) for _ in range(6))
    assert first == ["map", "reduce", "reduce", "reduce", "map", "reduce"]
    assert [sorted(each) for each in later] == [["map", "map", "reduce", "reduce", "reduce"]] * 5


def test_a_fallback_after_another_is_judged_by_the_right_values(devices):
    """The second flag is set only by what the first fallback replaces, so its own fallback must never be planned."""
    fast = mapped((Op.DIV, 1, "0"), argument("x", 4))
    operands = Operand.whole(fast), Operand.whole(has_no_number(fast))
    first = Fallback((4,), FLOAT64, operands, plan_fallback=lambda: mapped((Op.MIN, "0", 9), fast))
    after = mapped((Op.NEG, "0"), first)
    second = Fallback((4,), FLOAT64, (Operand.whole(after), Operand.whole(has_no_number(after))), plan_fallback=None)
    program = Program([second])
    for _ in range(6):
        assert run(program, devices, x=np.array([1, 2, 0, 4.0]))[0][0].array().tolist() == [-1, -0.5, -9, -0.25]


@pytest.mark.gpu
def test_data_that_a_quick_kernel_does_not_suit_is_still_right():
    """On Hopper, float32 is split into 16-bit parts, which cannot hold so wide a range."""
    program = Program([product(argument("a", 512, 256, dtype=FLOAT32), load("b", 256, 512, dtype=FLOAT32))])
    b, attempts = Tensor.of(np.eye(256, 512, dtype=np.float32)), []
    with opened("cuda") as devices:
        require_hopper(devices.working[0].backend)
        devices.working[0].backend.device.tuning = "wgmma_split"
        for wide in [0, 0, 0, 0, 1, 1, 1, 0, 0]:
            a = RANDOM.uniform(1, 2, (512, 256)).astype(np.float32)
            a[:, ::2] *= 1e-30 if wide else 1
            (result,), steps = run(program, devices, a=a, b=b)
            np.testing.assert_allclose(result.array()[:, :256], a, rtol=1e-6)
            attempts.append([step["kernel"].startswith("wgmma_split") for step in steps if "kernel" in step])
    assert attempts == [*[[True]] * 4, [True, False], [False], [False], [True], [True]]


def test_the_steps_times_add_up_to_the_runs(devices):
    square = load("a", 300, 300)
    program, a = Program([reduced("sum", "0", product(square, square))]), Tensor.of(np.ones((300, 300)))
    for _ in range(6):
        started = time.perf_counter()
        _, steps = run(program, devices, a=a)
        elapsed_ms = (time.perf_counter() - started) * 1e3
        assert all(step["elapsed_ms"] > 0 for step in steps if step["op"] != "load")
        assert sum(step["elapsed_ms"] for step in steps) <= elapsed_ms + 0.01


def test_a_large_result_is_the_next_programs_input_where_it_lies(card):
    doubled, device = Program([mapped((Op.MUL, "0", 2), load("x", 200, 200))]), card.working[0]
    start = RANDOM.standard_normal((200, 200))
    x = Tensor.of(start)
    for number in range(10):
        (result,), steps = run(doubled, card, x=x)
        assert steps[0]["cached"] == (number > 0)
        assert not result.storage.is_on_host and device.holds(result)
        x = result.viewed(result.modes, "x")
    assert device.backend.info().memory_used >= x.nbytes
    np.testing.assert_array_equal(x.array(), 1024 * start)


def test_results_move_to_the_host_when_room_is_needed(card):
    program = Program([mapped((Op.ADD, "0", "1"), load("x", 50_000), argument("n"))])
    x = Tensor.of(np.arange(50_000.0))
    results = [run(program, card, x=x, n=np.array(number))[0][0] for number in range(20)]
    assert results[0].storage.is_on_host and not results[-1].storage.is_on_host
    assert card.working[0].backend.info().memory_used <= 3 * MiB
    for number, result in enumerate(results):
        np.testing.assert_array_equal(result.array(), x.array() + number)


def test_a_result_on_a_card_that_has_failed_is_reported_lost(monkeypatch):
    with opened("mock") as devices:
        (result,), _ = run(Program([mapped("0", argument("x", 50_000))]), devices, x=np.ones(50_000))
        backend = devices.working[0].backend
        backend.broken = True
        monkeypatch.setattr(backend, "download", lambda view: backend.synchronize())
        with pytest.raises(TensorLost, match="cuda:0"):
            result.array()
        assert devices.working == [devices.cpu]


def test_the_estimate_counts_steps_products_and_transfers():
    program = Program([mapped("0", product(load("a", 100, 200), argument("b", 200, 300)))])

    def counted(rate):
        return program.seconds(Rates(*[0] * len(NOMINAL_GPU))._replace(**{rate: 1}))

    counts = [counted(rate) for rate in ("step", "multiply_add", "float32_multiply_add", "upload", "download")]
    assert counts == [2, 100 * 200 * 300, 0, 200 * 300 * 8, 100 * 300 * 8]


@pytest.mark.parametrize("kind", ["cpu", CARDS[1]])
def test_a_device_is_measured_only_while_it_is_idle(kind, monkeypatch):
    monkeypatch.setattr(measure, "_MOST_SPREAD", float("inf"))  # other tests share the machine
    with opened(kind) as devices:
        (device,) = devices.working
        rates = measure.measure(device)
        assert [rate > 0 for rate in rates] == [rate > 0 for rate in device.rates] and rates != device.rates
        device.users.append(None)
        with pytest.raises(measure.Disturbed):
            measure.measure(device)
