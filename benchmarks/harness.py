"""What suites share: the row that they report, their options, and a timer."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

# Units in which less is better. In any other, such as TFLOP/s or GB/s, more is.
COSTS = {"s", "ms", "us", "MB", "error"}


class Skip(Exception):
    """The suite cannot run here, for the reason given."""


@dataclass(frozen=True)
class Row:
    """A figure beside its peer's. The ratio is above 1 where ours is better; `floor` and `aim` are least ratios.

    With no peer, `floor` and `aim` bound the figure itself. A target such as "at most 3x the scan" is a peer of
    three times the scan, with a floor of 1.
    """

    work: str
    figure: float | None  # None: not measured, and `note` says why
    unit: str
    peer: str = ""
    peer_figure: float | None = None
    floor: float | None = None
    aim: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        if self.figure is None or self.peer_figure is None:
            return None
        above, below = (self.peer_figure, self.figure) if self.unit in COSTS else (self.figure, self.peer_figure)
        return above / below if below > 0 else float("inf")

    def meets(self, target: float) -> bool:
        if self.peer:
            return self.ratio is not None and self.ratio >= target
        if self.figure is None:
            return False
        return self.figure <= target if self.unit in COSTS else self.figure >= target

    @property
    def under_floor(self) -> bool:
        return self.floor is not None and not self.meets(self.floor)


@dataclass(frozen=True)
class Bench:
    """The options of a run."""

    device: str  # "cpu" or "cuda:N"
    quick: bool = False  # fewer sizes and repeats
    only: str = ""

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def wants(self, work: str) -> bool:
        """Whether `--only` selects this piece of work. Ask before setting it up."""
        return self.only in work

    def require_gpu(self) -> None:
        if not self.on_gpu:
            raise Skip("needs a GPU")

    def torch(self) -> ModuleType | None:
        """PyTorch, where it is installed and can use this run's device."""
        try:
            import torch
        except ImportError:
            return None
        return torch if not self.on_gpu or torch.cuda.is_available() else None


def once_ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


def median_ms(work: Callable[[], object], repeats: int = 15, budget_s: float = 3.0, warmups: int = 1) -> float:
    """The median wall time of `work`, over `repeats` runs or as many as begin within the budget."""
    for _ in range(warmups):
        work()
    deadline = time.perf_counter() + budget_s
    times = [once_ms(work)]
    while len(times) < repeats and time.perf_counter() < deadline:
        times.append(once_ms(work))
    return statistics.median(times)
