"""A step's modes as one index space: which of them may be cut, and what a block of it costs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

from einquery_kernels.layout import Mode, Strided
from einquery_server.runtime.cost import Work
from einquery_server.runtime.steps.base import Extents, KernelStep

Sizes = Sequence[int]


class Index(NamedTuple):
    name: str
    extent: int
    role: Literal["kept", "summed", "whole"]  # a row, or the keys of an attention, must stay whole


class Space:
    """`operands` and `out` number the index behind each of their modes. The result's indices come first."""

    def __init__(self, step: KernelStep) -> None:
        self.step = step
        inputs, out, whole, ragged = step.indexing()
        extents: dict[Hashable, int] = {}
        names: dict[Hashable, str] = {}
        for keys, operand in zip(inputs, step.operands, strict=True):
            extents.update(zip(keys, operand.shape, strict=True))
            names = dict(zip(keys, operand.names, strict=False)) | names
        for key, extent in zip(out, step.shape, strict=False):
            extents.setdefault(key, extent)
        extents |= {ragged[0]: ragged[1].rows} if ragged else {}
        numbers = {key: number for number, key in enumerate(dict.fromkeys([*out, *extents]))}
        self.indices = tuple(
            Index(
                names.get(key) or f"#{n}", extents[key], "whole" if key in whole else "kept" if key in out else "summed"
            )
            for key, n in numbers.items()
        )
        self.extents = tuple(index.extent for index in self.indices)
        self.out = range(len(out))
        self.operands = tuple(tuple(numbers[key] for key in keys) for keys in inputs)
        self.moving = tuple(
            frozenset(number for number, mode in zip(own, operand.modes, strict=True) if _moves(mode))
            for own, operand in zip(self.operands, step.operands, strict=True)
        )
        self.partial_dtype = step.partial_dtype
        self.ragged = {numbers[ragged[0]]: ragged[1]} if ragged else {}

    def operand_bytes(self, sizes: Sizes) -> list[int]:
        sizes = self._read(sizes)
        return [
            min(math.prod(sizes[number] for number in moving) * operand.step.dtype.itemsize, operand.step.nbytes)
            for moving, operand in zip(self.moving, self.step.operands, strict=True)
        ]

    def result_bytes(self, sizes: Sizes) -> int:
        return math.prod(sizes[: len(self.out)]) * self.partial_dtype.itemsize

    def scratch_bytes(self, sizes: Sizes) -> int:
        return self.step.scratch_bytes(self.operand_bytes(sizes))

    def workspace_bytes(self, sizes: Sizes) -> int:
        return self.step.workspace_bytes(self._block(sizes))

    def footprint(self, sizes: Sizes) -> int:
        """The memory that one block needs, with the total that it is added to."""
        return sum(self.operand_bytes(sizes)) + self.scratch_bytes(sizes) + 2 * self.result_bytes(sizes)

    def work(self, sizes: Sizes) -> Work:
        """That of one block."""
        return self.step.work(self._block(sizes))

    def host_scratch_bytes(self, sizes: Sizes) -> int:
        return self.step.host_scratch_bytes(self._block(sizes))

    def _read(self, sizes: Sizes) -> Sizes:
        """The extents of the largest block of the operands."""
        return [self.ragged[n].most_entries(size) if n in self.ragged else size for n, size in enumerate(sizes)]

    def _block(self, sizes: Sizes) -> Extents:
        read = self._read(sizes)
        shapes = [tuple(read[number] for number in own) for own in self.operands]
        out = tuple(sizes[: len(self.out)])
        return Extents(shapes, out, self.operand_bytes(sizes), self.result_bytes(sizes))


def _moves(mode: Mode) -> bool:
    return not isinstance(mode, Strided) or any(mode.stride) or not mode.extent
