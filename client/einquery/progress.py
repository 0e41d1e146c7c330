"""Progress bars, which appear only once a call has been running for a while."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

DELAY_S = 1.0


def is_interactive() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class Bar:
    """Draws what `measure` reports: how much is done, and of how much if that is known."""

    def __init__(self, title: str, unit: str, measure: Callable[[], tuple[float, float | None]]) -> None:
        self._title, self._unit, self._measure = title, unit, measure
        self._started = time.monotonic()
        self._drawn: Any = None

    def tick(self) -> None:
        if time.monotonic() - self._started < DELAY_S:
            return
        done, total = self._measure()
        if self._drawn is None:
            self._drawn = self._open(total)
        self._drawn.total, self._drawn.n = total, done
        if self._unit == "%":
            shape = "{l_bar}{bar}| {elapsed}" if total else "{desc}: {elapsed}"
            self._drawn.bar_format = shape
        self._drawn.refresh()

    def close(self) -> None:
        if self._drawn is not None:
            self._drawn.close()

    def _open(self, total: float | None) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a notebook without ipywidgets gets the text bar
            from tqdm.auto import tqdm

        shape = "{desc}: {elapsed}" if self._unit == "%" else None
        size = 100 if self._unit == "%" else total
        bar = tqdm(desc=self._title, total=size, unit=self._unit, unit_scale=True, leave=False, bar_format=shape)
        bar.start_t -= time.monotonic() - self._started
        return bar
