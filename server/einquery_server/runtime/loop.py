"""Run a loop: one round's steps, again and again, each round on the state that the last one left.

Rounds are run in *batches*. A batch is an ordinary program that holds the steps of several rounds one after another,
so it waits for the device once, and is replayed as a CUDA graph. Each round leaves a few flags, which are read when
the batch ends. If one is set, the rounds from there on are void, and that round is run again by itself.
"""

from __future__ import annotations

import itertools
import math
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from einquery_kernels.backend import OutOfMemory
from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.concatenate import concatenate
from einquery_server import memory
from einquery_server.runtime.bindings import Bind
from einquery_server.runtime.blocks.choose import BlockOptions
from einquery_server.runtime.cost import Rates, nominal_rates
from einquery_server.runtime.device import Device
from einquery_server.runtime.devices import Devices
from einquery_server.runtime.run import Program
from einquery_server.runtime.schedule import SMALL_BYTES
from einquery_server.runtime.steps import Argument, Fallback, KernelStep, Load, Operand, Slot, Step, in_order
from einquery_server.stats import Stats, milliseconds_since
from einquery_server.tensor.handle import Tensor

BATCH_STEPS = 256
_BATCH_SECONDS = 0.016  # which bounds the work that is wasted past a loop's end
_BATCH_BYTES = 32 << 20  # of the results of a batch that gives every round's state
_FIRST_BATCH = 4  # rounds, for a loop that may end at any time
_REPLAYED_STEP_S = 3e-6
_STATE, _INVARIANT = "(state)", "(invariant)"

State = Sequence[Tensor]


class Guarded(Exception):
    """A guard is set. `values` are those of the first state's guards, and then of a round's."""

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values


class Body(NamedTuple):
    """The steps of one round."""

    sources: Sequence[Hashable]  # of the loads that stand for the state
    following: Sequence[Step]  # the next state
    ends: Step | None  # a scalar that is positive if the round gives no rows, and so no state
    guards: Sequence[Step]  # scalars that are positive if the plan does not suit the round's values


@dataclass
class Runner:
    """What one request runs a loop's programs with."""

    bind: Bind
    devices: Devices
    stats: Stats
    check: Callable[[], None]
    block_options: BlockOptions

    def __post_init__(self) -> None:
        self.device = self.devices.working[0].name  # where the latest program ran
        self._loads = {_STATE, _INVARIANT}

    def run(self, program: Program, bind: Bind, is_batch: bool = False) -> list[Tensor]:
        """Of a batch's steps, the stats get only the first load of each table."""
        self.check()
        own = Stats(lists_replays=not is_batch)
        results = program.run(bind, self.devices, own, self.check, self.block_options)
        for reason in own.declined:
            self.stats.decline(reason)
        for step in own.steps:
            if step["op"] == "load" and step["tensor"] not in self._loads:
                self._loads.add(step["tensor"])
                self.stats.steps.append(step)
            elif not (is_batch or step["op"] in ("load", "emit")):
                self.stats.steps.append(step)
        self.device = own.steps[-1]["device"] if own.steps else self.device
        return results


class _Batch(NamedTuple):
    program: Program  # it gives some rounds' states, and then the flags
    flags: list[tuple[int, int, int]]  # each one's round, result and offset


class Loop:
    """It holds no state of any run, so requests share it."""

    def __init__(self, first: Sequence[Step], first_guards: Sequence[Step], body: Body, keeps_most: bool) -> None:
        """With `keeps_most`, a batch gives the state of each of its rounds, and not just of its last."""
        self._first, self._body, self._keeps_most = Program([*first, *first_guards]), body, keeps_most
        self._width = len(first)
        self._places = {source: place for place, source in enumerate(body.sources)}
        self._flags = [*body.guards, *filter(None, [body.ends])]
        results = [*body.following, *self._flags]
        varying = self._varying(results)
        read = [*results, *(operand.step for step in varying for operand in step.operands)]
        self._hoisted = [step for step in dict.fromkeys(read) if step not in varying and not isinstance(step, Slot)]
        self._invariants = _Invariants(Program(self._hoisted)) if self._hoisted else None
        self._slots = [
            _slot(step, n, _STATE if n < len(first) else _INVARIANT) for n, step in enumerate([*first, *self._hoisted])
        ]
        self._batches: dict[int, _Batch] = {}
        self._round = self._batch(1).program.schedule

    @property
    def steps(self) -> list[Step]:
        return [*self._first.steps, *in_order(self._hoisted), *self._round.steps]

    @property
    def invariant_bytes(self) -> int:
        return sum(step.nbytes for step in self._hoisted)

    def seconds(self, rates: Rates, is_gpu: bool, rounds: int) -> float:
        batches = math.ceil(rounds / self._longest(is_gpu))
        starting = (_REPLAYED_STEP_S if is_gpu else rates.step) * len(self._round.works)
        each = rates.seconds(self._round.kernel_work) + starting
        return self._first.seconds(rates) + rounds * each + batches * 2 * rates.step

    def explain(self, runner: Runner) -> None:
        """Add to the stats the steps that a run would list."""
        for program in (self._first, Program(self._hoisted)):
            program.explain(runner.bind, runner.devices, runner.stats, runner.block_options)
        runner.stats.step("loop", runner.device, body=self._describe())

    def _describe(self) -> list[dict[str, Any]]:
        """The steps of a round, less those that are the same in all."""
        return [each for step, each in self._round.descriptions.items() if isinstance(step, KernelStep)]

    def run(self, runner: Runner, wanted: Iterator[bool], keep: Callable[[int, State], None]) -> tuple[int, State]:
        """The number of the last round to give rows, and its state. The first state is that of round 0.

        `wanted` has an item for each round that may run, which says whether to call `keep` with it. Raises Guarded.
        """
        started, mark = time.perf_counter(), len(runner.stats.steps)
        state = runner.run(self._first, runner.bind)
        _check(state[self._width :], 0)
        state = state[: self._width]
        if next(wanted):
            keep(0, state)
        done, last = self._repeat(runner, state, wanted, keep)
        before = sum(step.get("elapsed_ms", 0) for step in runner.stats.steps[mark:])
        elapsed = max(0.0, round(milliseconds_since(started) - before, 3))
        runner.stats.step("loop", runner.device, rounds=done, body=self._describe(), elapsed_ms=elapsed)
        return done, last

    def _repeat(
        self, runner: Runner, state: list[Tensor], wanted: Iterator[bool], keep: Callable[[int, State], None]
    ) -> tuple[int, State]:
        invariants = self._invariants.values(runner) if self._invariants else []
        longest, width = self._longest(runner.devices.working[0].is_gpu), self._width
        size = _FIRST_BATCH if self._body.ends else longest
        done, flagged, singly_until, ahead = 0, -1, 0, list[bool]()
        while ahead := [*ahead, *itertools.islice(wanted, longest - len(ahead))]:
            count = 1 if done == flagged or done < singly_until else min(size, len(ahead))
            count = min(count, flagged - done) if done < flagged else count
            if not self._keeps_most and True in ahead[:count]:
                count = ahead.index(True) + 1
            batch = self._batch(count := 1 << (count.bit_length() - 1))
            results = runner.run(batch.program, _binding([*state, *invariants], runner.bind), is_batch=True)
            clear = next((round_ for round_, n, at in batch.flags if results[n].data[at] > 0), count)
            if clear < count == 1:
                _check(results[width:][: len(self._body.guards)], len(self._first.results) - width)
                break
            if done == flagged:  # so the flag was a Fallback's, which may well be set again
                singly_until = 2 * done + 4
            flagged = done + clear if clear < count else flagged
            passed = clear if self._keeps_most or clear == count else 0
            for place, round_ in enumerate(range(passed) if self._keeps_most else range(passed)[-1:]):
                state = results[place * width :][:width]
                if ahead[round_]:
                    keep(done + round_ + 1, state)
            done, ahead, size = done + passed, ahead[passed:], min(2 * size, longest)
        return done, state

    def _longest(self, is_gpu: bool) -> int:
        """The most rounds in a batch."""
        seconds = nominal_rates(is_gpu).seconds(self._round.kernel_work)
        given = sum(step.nbytes for step in self._body.following) * self._keeps_most
        steps = max(len(self._round.works), 1)
        return max(1, int(min(BATCH_STEPS / steps, _BATCH_SECONDS / (seconds or 1e-9), _BATCH_BYTES / (given or 1))))

    def _varying(self, results: Sequence[Step]) -> dict[Step, None]:
        """The steps that depend on the state."""
        varying: dict[Step, None] = {}
        for step in in_order(results):
            if (
                self._is_state(step)
                or any(operand.step in varying for operand in step.operands)
                or (isinstance(step, Fallback) and self._varying([step.fallback]))
            ):
                varying[step] = None
        return varying

    def _is_state(self, step: Step) -> bool:
        return isinstance(step, Load) and step.source in self._places

    def _batch(self, rounds: int) -> _Batch:
        """A round by itself has its Fallbacks. In a longer batch each takes its quick way, and leaves its flag."""
        if rounds not in self._batches:
            state: Sequence[Step] = self._slots[: self._width]
            results, flags = list[Step](), list[tuple[int, Operand]]()
            for round_ in range(rounds):
                hoisted = dict[Step, Step](zip(self._hoisted, self._slots[self._width :], strict=True))
                copier = _Copier(dict(zip(self._places, state, strict=True)), hoisted, careful=rounds == 1)
                state = list(map(copier.copy, self._body.following))
                own = [Operand(copier.copy(step), ()) for step in self._flags]
                flags += [(round_, flag) for flag in (*own, *copier.doubts)]
                results += state if self._keeps_most or round_ == rounds - 1 else ()
            program = Program([*results, *(flag.step for _, flag in flags)])
            places = [(round_, n, flag.offset) for n, (round_, flag) in enumerate(flags, len(results))]
            self._batches[rounds] = _Batch(program, places)
        return self._batches[rounds]


class _Copier:
    """Makes a round's steps over the state that the round before leaves."""

    def __init__(self, state: dict[Hashable, Step], copies: dict[Step, Step], careful: bool) -> None:
        self._state, self._copies, self._careful = state, copies, careful
        self.doubts: list[Operand] = []  # the flags of the Fallbacks that it has left out

    def copy(self, result: Step) -> Step:
        for step in in_order([result], self._copies.__contains__):
            operands = tuple(replace(operand, step=self._copies[operand.step]) for operand in step.operands)
            if isinstance(step, Slot):
                self._copies[step] = self._state.get(step.source, step)
            elif not isinstance(step, Fallback):
                self._copies[step] = replace(step, operands=operands)
            elif self._careful:
                self._copies[step] = replace(step, operands=operands, plan_fallback=self._planner(step))
            else:
                self._copies[step] = operands[0].step
                self.doubts.append(operands[1])
        return self._copies[result]

    def _planner(self, step: Fallback) -> Callable[[], Step]:
        return lambda: self.copy(step.fallback)


class _Invariants:
    """The steps that no round changes. Their values serve later runs too, so that the batches' recordings do."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._last: tuple[dict[Slot, Any], list[Tensor]] | None = None  # what it was given, and what it gave

    def values(self, runner: Runner) -> list[Tensor]:
        if (last := self._last) and all(_is_same(runner.bind(slot), was) for slot, was in last[0].items()):
            return last[1]
        given: dict[Slot, Any] = {}

        def bind(slot: Slot) -> Any:
            value = runner.bind(slot)
            given[slot] = weakref.ref(value.storage) if isinstance(value, Tensor) else np.asarray(value).tobytes()
            return value

        self._last = None
        self._last = last = given, runner.run(self._program, bind)
        return last[1]


def _is_same(value: Any, was: Any) -> bool:
    return bool(value.storage is was() if isinstance(value, Tensor) else np.asarray(value).tobytes() == was)


def _slot(like: Step, place: int, name: str) -> Slot:
    """A small value has come back to the host, and goes up again with its run's arguments."""
    if like.nbytes <= SMALL_BYTES:
        return Argument(like.shape, like.dtype, (), name=name, source=place)
    return Load(
        like.shape, like.dtype, (), layout=row_major(like.shape), size=math.prod(like.shape), name=name, source=place
    )


def _binding(tensors: Sequence[Tensor], others: Bind) -> Bind:
    def bind(slot: Slot) -> Any:
        if not isinstance(slot.source, int):
            return others(slot)
        return tensors[slot.source].data if isinstance(slot, Argument) else tensors[slot.source]

    return bind


def _check(guards: Sequence[Tensor], earlier: int) -> None:
    if any(guard.data[0] > 0 for guard in guards):
        raise Guarded([0] * earlier + [guard.data[0] for guard in guards])


def stacked(tensors: Sequence[Tensor], device: Device) -> Tensor:
    """Row-major tensors of one shape, along a new first axis."""
    shape, size = (len(tensors), *tensors[0].shape), tensors[0].size
    if len(tensors) == 1:
        return tensors[0].viewed(row_major(shape))
    if device.is_gpu and not all(tensor.storage.is_on_host for tensor in tensors):
        try:
            views = [View(device.buffer(tensor.storage), row_major([size])) for tensor in tensors]
            return device.result(device.with_room(concatenate, device.backend, views).view.buffer, shape)
        except OutOfMemory:
            views = []
    arrays = [tensor.data for tensor in tensors]
    with memory.reserve(len(tensors) * tensors[0].nbytes, "keeping a loop's rounds"):
        return Tensor(np.concatenate(arrays), row_major(shape))
