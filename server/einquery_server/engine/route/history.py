"""A statement's own measured times on each route, by which `auto` corrects its estimates."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence

OPTIMISM = 3  # a route that has not been timed is tried unless its estimate is this many times the other's time
_SAMPLES = 3
_REUSES = 30, 200  # a load or a plan is taken to serve at least and at most so many runs, while tables do not change
_PATIENCE = 30  # the slower route is timed again once the other has run for this many times as long
_UNFINISHED = 1.0  # seconds, for a run of DuckDB's that never ended


class History:
    """Requests update it with no lock: a lost sample costs only time."""

    def __init__(self) -> None:
        self.runs = 0
        self.reasons: Sequence[str] = ()  # why its latest plan left it to DuckDB
        self._changes = 0  # how many runs have met a table that had been rewritten since the run before
        self._unchanged = 0  # how many runs there have been since
        self._settling = -1  # how many more runs must meet no write of any kind
        self._versions: object = None
        self._origins: object = None
        self._rows: int | None = None
        self._forget()

    def _forget(self) -> None:
        self._duckdb: deque[float] = deque(maxlen=_SAMPLES)
        self._kernels: deque[float] = deque(maxlen=_SAMPLES)
        self._tried_duckdb = self._planned_last = False
        self._estimate: float | None = None  # of DuckDB's time
        self._streak = self._duckdb_total = self._wasted = 0.0

    def note_tables(self, versions: object, origins: object, rows: int) -> None:
        """Times that were taken on tables of another size are forgotten. A new origin means a table's whole load."""
        changed = self._origins is not None and origins != self._origins
        self._changes, self._unchanged = self._changes + changed, 0 if changed else self._unchanged + 1
        self._settling = _PATIENCE if self._versions not in (None, versions) else self._settling - 1
        if not self._settling:  # the kernels' times may be those of following writes, which have stopped
            self._kernels.clear()
        self._versions, self._origins = versions, origins
        if self._rows is not None and not self._rows / 2 <= rows <= 2 * self._rows:
            self._forget()
            self._rows = None
        self._rows = rows if self._rows is None else self._rows

    @property
    def is_new(self) -> bool:
        return not (self._tried_duckdb or self._kernels)

    @property
    def duckdb_seconds(self) -> float | None:
        """As measured."""
        return statistics.median_low(self._duckdb) if self._duckdb else _UNFINISHED if self._tried_duckdb else None

    @property
    def wastes_time(self) -> bool:
        """Whether planning it again and again, only to decline it, has cost too much beside running it."""
        return self._wasted > 0.1 + self._duckdb_total / 8

    def objection(self, setup_s: float, least_s: float) -> str:
        """Why DuckDB should run it this time, if it should. Kernels take `setup_s` once, and `least_s` at best."""
        duckdb, kernels = self.duckdb_seconds, min(self._kernels, default=least_s)
        if duckdb is None:
            worth_trying = self._estimate is not None and self._estimate / OPTIMISM < kernels
            return (
                f"kernels take {in_ms(kernels)}, so DuckDB is timed too, as it may be quicker" if worth_trying else ""
            )
        slower, samples = (kernels, self._kernels) if kernels > duckdb else (duckdb, self._duckdb)
        in_doubt = self._kernels and len(samples) < _SAMPLES and slower < OPTIMISM * min(kernels, duckdb)
        is_due = bool(in_doubt and self._streak > _PATIENCE * slower and not setup_s)
        if is_due and kernels <= duckdb:
            return f"kernels take {in_ms(kernels)} and DuckDB took {in_ms(duckdb)}, so DuckDB is timed again"
        if kernels > duckdb and not is_due:
            return (
                f"DuckDB ran it in {in_ms(duckdb)}, and kernels {'took' if self._kernels else 'need'} {in_ms(kernels)}"
            )
        usual = self.runs / self._changes if self._changes else _REUSES[0]
        if setup_s > max(duckdb - kernels, 0) * min(max(usual, 2 * self._unchanged), _REUSES[1]):
            often = (
                "; its tables change too often for that to pay" if self._changes else "; repeated use may pay for that"
            )
            return (
                f"DuckDB runs it in {in_ms(duckdb)}, and loading and planning would take about {in_ms(setup_s)}{often}"
            )
        return ""

    def note_declined(self, reasons: Sequence[str], wasted_s: float) -> None:
        """The first plan that declines it is no waste, since it is kept."""
        self._wasted, self.reasons = self._wasted + wasted_s * bool(self.reasons), reasons

    def start_duckdb(self) -> None:
        self._tried_duckdb = True

    def ran_duckdb(self, seconds: float) -> None:
        self._note(self._duckdb, seconds)
        self._duckdb_total += seconds

    def ran_kernels(self, seconds: float, planning_s: float, estimates: tuple[float, float]) -> None:
        """`seconds` leaves out loading. Planning counts only if it is needed time after time."""
        if not self._kernels:  # the first run also copies tensors to the device, and tunes kernels
            seconds = min(seconds, planning_s + OPTIMISM * estimates[0])
        self._note(self._kernels, seconds - planning_s * (not self._planned_last))
        self._planned_last, self._estimate = planning_s > 0, estimates[1]

    def _note(self, samples: deque[float], seconds: float) -> None:
        is_quicker = (min(self._kernels, default=math.inf) <= (self.duckdb_seconds or math.inf)) == (
            samples is self._kernels
        )
        self._streak = self._streak + seconds if is_quicker else 0
        samples.append(seconds)


def in_ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"
