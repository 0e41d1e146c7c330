"""Time a problem's likeliest plans while the card is idle, and remember the order on disk."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from einquery_kernels.backend import DeviceFailed, OutOfMemory
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.cuda.driver import check
from einquery_kernels.cuda.memory import DeviceBuffer

QUIET_SECONDS = 0.25  # without a request, before a trial may start

_SHORTEST, _LONGEST = 2e-5, 2e-2  # below, the launch is the cost; above, a request could queue behind a trial
_CANDIDATES = 8
_WORST_ESTIMATE = 2  # times the best one
_BUDGET_SECONDS = 0.5  # of device time for one problem
_REPEATS = 3
_MOST_SPREAD = 1.1  # between a plan's median and best time; more means that something else is using the card
_LEAST_GAIN = 1.02
_ATTEMPTS = 5
_MOST_WAITING = 64
_MOST_RECORDS = 4096
_SCRATCH_BYTE = 0x3C  # repeated, a small normal number in every float type

_log = logging.getLogger(__name__)


class Records:
    """Plan names, fastest first, for each problem tuned on one model of card with one version of the kernels."""

    def __init__(self, folder: Path, model: str, kernels: str) -> None:
        self._path = folder / f"{re.sub(r'[^A-Za-z0-9]+', '-', model)}-{kernels}.json"
        self.at_start = self._read()

    def add(self, key: str, names: list[str]) -> None:
        records = list({**self._read(), key: names}.items())[-_MOST_RECORDS:]
        with contextlib.suppress(OSError):  # with a read-only home, tuning lasts until the process ends
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            draft.write_text(json.dumps(dict(records)))
            os.replace(draft, self._path)

    def _read(self) -> dict[str, list[str]]:
        try:
            return {key: list(names) for key, names in json.loads(self._path.read_text()).items()}
        except (OSError, ValueError, TypeError, AttributeError):
            return {}


class Tunable(Protocol):
    """One way to solve a problem."""

    @property
    def name(self) -> str:
        """The main variant's name, then any "+detail"."""

    @property
    def seconds(self) -> float:
        """An estimate."""

    @property
    def prepare(self) -> Callable[[], Callable[[Any], bool]]:
        """Gives a function that launches it on a call's buffers, and says whether their data suited it."""


def candidates(plans: Sequence[Tunable]) -> list[Tunable]:
    """The plans worth a trial, out of a list in order of estimate. There are none, or at least two."""
    limit = min(plans[0].seconds * _WORST_ESTIMATE, _LONGEST)
    close = [plan for plan in plans[:_CANDIDATES] if plan.seconds <= limit]
    return close if len(close) > 1 and plans[0].seconds >= _SHORTEST else []


class Job(NamedTuple):
    plans: list[Tunable]
    buffers: list[tuple[int, np.dtype]]  # the size and type of each that a trial needs
    call: Callable[[Sequence[DeviceBuffer]], Any]  # what the plans are launched with, given those buffers
    done: Callable[[list[str]], None]  # takes the plans' names, fastest first
    attempts: int = 0


class Disturbed(Exception):
    """Other work ran during a trial, so its times mean nothing."""


class Tuner:
    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._jobs: deque[Job] = deque(maxlen=_MOST_WAITING)
        self._lock = threading.Lock()
        self.trial = threading.RLock()  # held while a trial has scratch memory, and until its verdict is in
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def submit(self, job: Job) -> None:
        with self._lock:
            self._jobs.append(job)
            if self._thread is None and not self._closed.is_set():
                self._thread = threading.Thread(target=self._work, name="einquery-tuner", daemon=True)
                self._thread.start()

    def forget(self) -> None:
        """Wait for a trial to free its memory. It stops at its next launch, since it sees the request."""
        with self.trial:
            pass

    def wait(self) -> None:
        """Return when no job is left."""
        if thread := self._thread:
            thread.join()

    def close(self) -> None:
        self._closed.set()
        self.forget()

    def _work(self) -> None:
        while not self._closed.wait(QUIET_SECONDS):
            while self._device.idle_seconds() >= QUIET_SECONDS and not self._closed.is_set():
                with self._lock:
                    if not self._jobs:
                        self._thread = None
                        return
                    job = self._jobs.popleft()
                self._attempt(job)

    def _attempt(self, job: Job) -> None:
        try:
            self._device.bind()
            for plan in job.plans:  # this may start the compiler, so it comes before any memory is taken
                if variant := self._device.kernels.named(plan.name.partition("+")[0]):
                    self._device.kernels.get(variant)
            with self.trial:
                times = self._measure(job)
                if (first := job.plans[0].name) in times:
                    times[first] /= _LEAST_GAIN
                    job.done(sorted(times, key=times.__getitem__))
        except Disturbed:
            if job.attempts + 1 < _ATTEMPTS:
                self._jobs.append(job._replace(attempts=job.attempts + 1))
        except OutOfMemory:
            pass
        except DeviceFailed:
            self._closed.set()
            _log.exception("tuning stopped")
        except Exception:
            _log.exception("could not tune %s", job.plans[0].name)

    def _measure(self, job: Job) -> dict[str, float]:
        device, started = self._device, time.monotonic()
        self._check_quiet(started)
        if sum(size * dtype.itemsize for size, dtype in job.buffers) > (device.pool.budget - device.pool.used()) / 4:
            raise OutOfMemory
        buffers = [device.empty(size, dtype) for size, dtype in job.buffers]
        for buffer in buffers:
            device.fill_bytes(buffer, _SCRATCH_BYTE)
        call = job.call(buffers)
        times, spent = {}, 0.0
        for plan in job.plans:
            runner = plan.prepare()
            if spent > _BUDGET_SECONDS or not runner(call):
                continue
            samples = [self._time(runner, call, started) for _ in range(_REPEATS)]
            if statistics.median(samples) > min(samples) * _MOST_SPREAD + _SHORTEST / 4:
                raise Disturbed
            times[plan.name] = statistics.median(samples)
            spent += sum(samples)
        return times

    def _time(self, runner: Callable[[Any], bool], call: Any, started: float) -> float:
        cuda, stream = self._device.cuda, self._device.stream
        self._check_quiet(started)
        before, after = (check(cuda.cuEventCreate(0)) for _ in range(2))
        try:
            check(cuda.cuEventRecord(before, stream))
            runner(call)
            check(cuda.cuEventRecord(after, stream))
            check(cuda.cuEventSynchronize(after))
            self._check_quiet(started)
            return float(check(cuda.cuEventElapsedTime(before, after))) / 1e3
        finally:
            cuda.cuEventDestroy(before)
            cuda.cuEventDestroy(after)

    def _check_quiet(self, since: float) -> None:
        elapsed = time.monotonic() - since
        if self._closed.is_set() or self._device.idle_seconds() <= elapsed:
            raise Disturbed
