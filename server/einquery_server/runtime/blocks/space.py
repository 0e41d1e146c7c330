"""A step's modes as one index space: which of them may be cut, and what a block of it costs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

from einquery_kernels.formula import Op
from einquery_kernels.host import CORES
from einquery_kernels.layout import Mode, Strided
from einquery_server.runtime.launch import Merge
from einquery_server.runtime.steps import (
    FLOAT32,
    FLOAT64,
    INT64,
    Attention,
    Contract,
    Copy,
    Gather,
    Map,
    Reduce,
    Step,
    TopK,
)

_SLOW_OPS = {Op.EXP, Op.LN, Op.POW, Op.TANH, Op.SIN, Op.COS, Op.FMOD}
Sizes = Sequence[int]


class Index(NamedTuple):
    name: str
    extent: int
    role: Literal["kept", "summed", "whole"]  # a row, or the keys of an attention, must stay whole


class Space:
    """`operands` and `out` number the index behind each of their modes. The result's indices come first."""

    def __init__(self, step: Step) -> None:
        self.step = step
        inputs, out, whole = _keys(step)
        extents: dict[Hashable, int] = {"best": step.shape[-1]} if isinstance(step, TopK) else {}
        names: dict[Hashable, str] = {}
        for keys, operand in zip(inputs, step.operands, strict=True):
            extents.update(zip(keys, operand.shape, strict=True))
            names = dict(zip(keys, operand.names, strict=False)) | names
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
        self.partial_dtype = FLOAT32 if isinstance(step, Contract) and step.dtype.itemsize == 2 else step.dtype

    def operand_bytes(self, sizes: Sizes) -> list[int]:
        return [
            min(math.prod(sizes[number] for number in moving) * operand.step.dtype.itemsize, operand.step.nbytes)
            for moving, operand in zip(self.moving, self.step.operands, strict=True)
        ]

    def result_bytes(self, sizes: Sizes) -> int:
        return math.prod(sizes[: len(self.out)]) * self.partial_dtype.itemsize

    def scratch_bytes(self, sizes: Sizes) -> int:
        """What a kernel may need besides: all products but those of float64 repack their operands."""
        step = self.step
        if isinstance(step, Contract | Attention):
            plain = step.precision == "full" and all(operand.step.dtype == FLOAT64 for operand in step.operands)
            return 0 if plain else 2 * sum(self.operand_bytes(sizes))
        return 0

    def footprint(self, sizes: Sizes) -> int:
        """The memory that one block needs, with the total that it is added to."""
        return sum(self.operand_bytes(sizes)) + self.scratch_bytes(sizes) + 2 * self.result_bytes(sizes)

    def seconds(self, sizes: Sizes, on_gpu: bool) -> float:
        """A rough time for one block."""
        step, products, operations = self.step, 0.0, 0.0
        if isinstance(step, Contract):
            products = math.prod(sizes) * _dearness(step, on_gpu)
        elif isinstance(step, Attention):
            (batch, rows, features), (_, keys, outputs) = ([sizes[n] for n in own] for own in self.operands[::2])
            products, operations = batch * rows * keys * (features + outputs), 8 * batch * rows * keys
        elif isinstance(step, Map | Reduce):
            operations = math.prod(sizes) * sum(4 if i.op in _SLOW_OPS else 1 for i in step.formula)
        elif isinstance(step, TopK):
            operations = 8 * math.prod(sizes[number] for number in self.operands[0])
        moved = sum(self.operand_bytes(sizes)) + self.result_bytes(sizes)
        if on_gpu:
            return products * 4e-14 + operations * 5e-13 + moved * 4e-13
        return products * 8e-11 / CORES + (operations * 1.2e-9 + moved * 2e-10) / math.sqrt(CORES)


def _keys(step: Step) -> tuple[Sequence[Sequence[Hashable]], Sequence[Hashable], Sequence[Hashable]]:
    """Something to tell indices by, for the modes of each operand, for those of the result, and for the whole ones."""
    modes = range(len(step.operands[0].modes))
    alike = [modes] * len(step.operands)
    match step:
        case Contract():
            return [step.a_indices, step.b_indices, step.out_indices][: len(step.operands)], step.out_indices, ()
        case Copy() | Merge():
            return alike, modes, ()
        case Map():
            return alike, modes, modes[len(modes) - step.row_modes :]
        case Reduce():
            return alike, modes[: len(step.shape)], ()
        case Attention():
            return [tuple("bid"), tuple("bjd"), tuple("bje")], tuple("bie"), tuple("jde")
        case TopK():
            return alike, (*modes[:-1], "best"), (modes[-1], "best")
        case Gather():
            return [modes, (*modes[:-1], "best")], (*modes[:-1], "best"), (modes[-1], "best")
    raise TypeError(f"a {type(step).__name__} has no index space")


def _moves(mode: Mode) -> bool:
    return not isinstance(mode, Strided) or any(mode.stride) or not mode.extent


def _dearness(step: Contract, on_gpu: bool) -> float:
    """The time of a multiply-add, against one in float64."""
    if step.dtype == INT64:
        a, b = step.magnitudes or (2**63, 2**63)
        return 1 if a * b < 2**45 else 12
    if step.dtype == FLOAT64:
        return 1
    return 0.5 if not on_gpu else 0.3 if step.dtype == FLOAT32 else 0.08
