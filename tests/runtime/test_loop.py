"""Loops built by hand, beside the same loops in NumPy."""

import itertools
from unittest import mock

import numpy as np
import pytest

from einquery_kernels.formula import Op
from einquery_server.runtime.blocks.choose import NO_BLOCK_OPTIONS
from einquery_server.runtime.loop import Body, Guarded, Loop, Runner, stacked
from einquery_server.runtime.run import Program
from einquery_server.stats import Stats
from einquery_server.tensor.handle import Tensor
from support.programs import CARDS, argument, load, mapped, opened, reduced


def counting(size, ends=False, guarded=False, keeps_most=False):
    """Each round adds twice `step` to every cell. A flag is set once one passes `limit`."""
    state, step, limit = load("state", size), load("step", size), argument("limit")
    following = mapped((Op.ADD, "0", "1"), state, mapped((Op.ADD, "0", "0"), step))
    passed = reduced("max", (Op.ABS, "0"), mapped((Op.LT, "1", "0"), following, limit))
    body = Body(["state"], [following], passed if ends else None, [passed] * guarded)
    return Loop([argument("start", size)], [], body, keeps_most)


def run(loop, devices, wanted, **values):
    """The last round, its state, the rounds kept, and how many programs it took."""
    kept = {}
    runner = Runner(lambda slot: values[slot.source], devices, Stats(), lambda: None, NO_BLOCK_OPTIONS)
    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as programs:
        last, (state,) = loop.run(runner, iter(wanted), kept.__setitem__)
    return last, state.array(), kept, programs.call_count


@pytest.mark.parametrize("size", [100, 50_000])
@pytest.mark.parametrize("card", CARDS)
def test_a_long_loop_waits_a_few_times_and_is_replayed(card, size):
    loop, step = counting(size), Tensor.of(np.arange(size) / 2)
    with opened(card) as devices:
        for first in range(5):
            start = np.full(size, float(first))
            last, state, kept, programs = run(loop, devices, [n == 300 for n in range(601)], start=start, step=step)
            np.testing.assert_array_equal(state, start + 600 * np.arange(size))
            np.testing.assert_array_equal(kept.pop(300)[0].array(), start + 300 * np.arange(size))
            assert (last, kept) == (600, {}) and programs <= 10
        assert len(devices.all[0].recordings) >= 3


@pytest.mark.parametrize("keeps_most", [False, True])
@pytest.mark.parametrize("card", CARDS)
def test_the_rounds_past_its_end_leave_no_trace(card, keeps_most):
    loop, values = counting(40_000, ends=True, keeps_most=keeps_most), {"step": Tensor.of(np.full(40_000, 0.5))}
    with opened(card) as devices:
        for limit in (0, 1, 3, 4, 5, 12, 37, 37, 37, 100):
            wanted = itertools.repeat(keeps_most)
            last, state, kept, programs = run(loop, devices, wanted, start=np.zeros(40_000), limit=limit, **values)
            assert last == limit and (state == limit).all() and programs < 16
            if keeps_most:
                rounds = stacked([state for (state,) in kept.values()], devices.all[0]).array()
                np.testing.assert_array_equal(rounds[:, -1], np.arange(limit + 1))


def test_a_guard_counts_only_in_a_round_that_runs():
    loop, values = counting(9, guarded=True), {"step": Tensor.of(np.full(9, 0.5)), "start": np.zeros(9), "limit": 20}
    with opened("mock") as devices:
        assert run(loop, devices, [False] * 21, **values)[0] == 20
        with pytest.raises(Guarded):
            run(loop, devices, [False] * 22, **values)
