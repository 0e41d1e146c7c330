"""The inputs of a program. It holds no data: each run binds a value to each slot."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from einquery_kernels.layout import Mode
from einquery_server.runtime.steps.base import Step
from einquery_server.tensor.handle import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Slot(Step):
    name: str = field(default="", kw_only=True)  # a slot without one is left out of stats
    source: Any = field(default=None, kw_only=True)  # a key for whoever binds it; the runtime never reads it


@dataclass(frozen=True, eq=False, repr=False)
class Load(Slot):
    """Takes a Tensor, which stays resident on the device for as long as it lives and there is room."""

    layout: tuple[Mode, ...] = field(kw_only=True)
    size: int = field(kw_only=True)  # elements in the tensor's flat buffer
    most_bytes: int | None = field(default=None, kw_only=True)  # if it takes a Selection, for any one block of that

    @classmethod
    def like(cls, tensor: Tensor, source: Hashable = None) -> Load:
        """A slot for tensors of this one's layout, type and name."""
        return cls(
            tensor.shape, tensor.dtype, (), layout=tensor.modes, size=tensor.size, name=tensor.name, source=source
        )

    @cached_property
    def modes(self) -> tuple[Mode, ...]:
        return self.layout

    @property
    def buffer_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def held_bytes(self) -> int:
        return self.nbytes if self.most_bytes is None else 0


@dataclass(frozen=True, eq=False, repr=False)
class Argument(Slot):
    """Takes an array of its shape that is new on every run, and is never made resident."""
