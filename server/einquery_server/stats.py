"""The record of what a request did, and where."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

_KIND = ("op", "device", "slot", "worker", "kernel", "cached")


class Stats:
    def __init__(self, lists_replays: bool = True) -> None:
        self.lists_replays = lists_replays  # if not, a replay's kernels are left out, which saves a microsecond each
        self._started = time.perf_counter()
        self.steps: list[dict[str, Any]] = []
        self.declined: list[str] = []
        self.chunks: dict[str, dict[str, Any]] = {}  # what `load` steps say of attached columns, by their names
        self.planned = False  # whether the request had to make a plan
        self.planning_ms = 0.0  # choosing a route, finding or making a plan, and binding it

    def step(self, op: str, device: str, **details: Any) -> dict[str, Any]:
        """Add a step. The caller may fill in more of it, such as `elapsed_ms`, once it has run."""
        step = {"op": op, "device": device, **details}
        self.steps.append(step)
        return step

    def decline(self, reason: str) -> None:
        if reason not in self.declined:
            self.declined.append(reason)

    def to_json(self) -> dict[str, Any]:
        return {
            "elapsed_ms": milliseconds_since(self._started),
            "planned": self.planned,
            "planning_ms": round(self.planning_ms, 3),
            "steps": self._with_chunks() if self.chunks else self.steps,
            "declined": self.declined,
        }

    def _with_chunks(self) -> list[dict[str, Any]]:
        """A column has one `load` step, however often it was read. One that only DuckDB read has had none so far."""
        loads: dict[str, dict[str, Any]] = {
            name: {"op": "load", "device": "duckdb", "tensor": name} for name in self.chunks
        }
        others = []
        for step in self.steps:
            if step["op"] == "load" and (name := step.get("tensor")) in loads:
                elapsed_ms = round(loads[name].get("elapsed_ms", 0) + step.get("elapsed_ms", 0), 3)
                loads[name] = step | {"elapsed_ms": elapsed_ms}
            else:
                others.append(step)
        return [*(step | self.chunks[name] for name, step in loads.items()), *others]


def summarised(steps: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """One step for all that did the same kind of work in the same place, with their `count` and their total time."""
    kinds: dict[tuple[Any, ...], dict[str, Any]] = {}
    for step in steps:
        kind = tuple(map(step.get, _KIND))
        if (total := kinds.get(kind)) is None:
            total = kinds[kind] = {key: step[key] for key in _KIND if key in step} | {"count": 0, "elapsed_ms": 0}
        total["count"] += step.get("count", 1)
        total["elapsed_ms"] = round(total["elapsed_ms"] + step.get("elapsed_ms", 0), 3)
    return list(kinds.values())


def milliseconds_since(start: float) -> float:
    return round((time.perf_counter() - start) * 1e3, 3)
