"""A quick way to a result that most data allows, and a way for the rest."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from einquery_server.runtime.steps.base import Step


@dataclass(frozen=True, eq=False, repr=False)
class Fallback(Step):
    """Its first operand, a whole step, unless the second, a scalar flag, is positive: then its `fallback`.

    That step is seldom needed, so it is planned on first use. It may read slots that the program had not had.
    """

    plan_fallback: Callable[[], Step] = field(kw_only=True)
    _planning: threading.Lock = field(default_factory=threading.Lock, init=False)

    @property
    def fallback(self) -> Step:
        with self._planning:
            return self._planned

    @cached_property
    def _planned(self) -> Step:
        return self.plan_fallback()
