"""The record of what a request did, and where."""

from __future__ import annotations

import time
from typing import Any


class Stats:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.steps: list[dict[str, Any]] = []
        self.declined: list[str] = []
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
            "steps": self.steps,
            "declined": self.declined,
        }


def milliseconds_since(start: float) -> float:
    return round((time.perf_counter() - start) * 1e3, 3)
