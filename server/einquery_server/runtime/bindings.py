"""The values that one run gives to a program's slots."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from einquery_server import memory
from einquery_server.runtime.steps import Argument, Load, Slot
from einquery_server.tensor.handle import Tensor

Bind = Callable[[Any], Any]
"""Gives a Tensor for a Load, and an array for an Argument."""


class Bindings:
    """Asks for each slot's value once, however many attempts the run takes, and checks that it fits.

    A kernel that was given too short a buffer would read past it, and take its device out of service.
    """

    def __init__(self, bind: Bind) -> None:
        self._bind = bind
        self._tensors: dict[Slot, Tensor] = {}
        self._arrays: dict[Argument, np.ndarray] = {}

    def tensor(self, slot: Slot) -> Tensor:
        if (tensor := self._tensors.get(slot)) is None:
            if isinstance(slot, Argument):
                tensor = Tensor.of(self.array(slot).reshape(slot.shape), slot.name)
            else:
                assert isinstance(slot, Load)
                tensor = self._bind(slot)
                if tensor.size != slot.size or tensor.dtype != slot.dtype:
                    raise ValueError(f"a slot of {slot.size} {slot.dtype} was given {tensor.size} {tensor.dtype}")
            self._tensors[slot] = tensor
        return tensor

    def array(self, argument: Argument) -> np.ndarray:
        """Flat and contiguous, in the argument's type."""
        if (array := self._arrays.get(argument)) is None:
            given = np.asarray(self._bind(argument))
            if not (given.flags.c_contiguous and given.dtype == argument.dtype):
                with memory.reserve(argument.nbytes, "converting an array"):
                    given = np.ascontiguousarray(given, argument.dtype)
            array = self._arrays[argument] = given.reshape(-1)
            if array.size != math.prod(argument.shape):
                raise ValueError(f"an argument of shape {argument.shape} was given {array.size} cells")
        return array
