"""One step in blocks: the tasks that make its result, each a run of launches on one device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from einquery_kernels.layout import Mode
from einquery_server.runtime.blocks.choose import Blocking
from einquery_server.runtime.blocks.layouts import Cells, Window, divide, divide_entries, pack
from einquery_server.runtime.space import Space
from einquery_server.runtime.steps import KernelStep, Step
from einquery_server.tensor.selection import Selection

Position = tuple[int, ...]
_PANELS_SHARE = 0.62  # of the room, for the blocks of one operand that stay while those of the other pass
_SCRATCH_SHARE = 0.15  # of the room that one block leaves
RESULTS_IN_FLIGHT = 4


@dataclass(eq=False)
class Read:
    """A block of an operand. Its source is a tensor, a block that a site has kept, or a selection of just its cells."""

    source: Any
    size: int  # of the source
    dtype: np.dtype
    cells: Cells

    @cached_property
    def packed(self) -> tuple[Window | None, Cells]:
        return (None, self.cells) if isinstance(self.source, Selection) else pack(self.cells, self.size)

    @property
    def nbytes(self) -> int:
        window = self.packed[0]
        return (self.size if window is None else window.size) * self.dtype.itemsize


class BlockCall(NamedTuple):
    """One launch on one block."""

    step: KernelStep  # of the block's shape, and with no operands
    reads: tuple[Read, ...]
    dtype: np.dtype | None  # of the finished block, on a task's last launch


class Task(NamedTuple):
    """One block of the result. Its launches are added up in their order."""

    position: Position
    slices: tuple[slice, ...]
    place: int
    launches: list[BlockCall]


class Stage:
    """Where a sum is dealt to several devices, the result has one more axis, the first: a partial result from each."""

    def __init__(self, space: Space, blocking: Blocking, room: int, description: dict[str, Any]) -> None:
        self.space, self.blocking, self.description = space, blocking, description
        self.room = room  # the bytes that it may use on each device
        self.kept = False  # whether the result stays where it was computed
        rank, sizes, devices = len(space.out), blocking.sizes, blocking.devices
        self.counts = tuple(max(1, -(-extent // size)) for extent, size in zip(space.extents, sizes, strict=True))
        self.partials = math.prod(devices[rank:])
        self.shape, self.sizes = (self.partials, *space.extents[:rank]), (1, *sizes[:rank])
        self.result = space.step if self.partials == 1 else Step(self.shape, space.partial_dtype, ())

    @property
    def is_cut(self) -> bool:
        return math.prod(self.counts) > 1

    @property
    def scratch_bytes(self) -> int:
        """What a kernel needs and, if it is quicker with more, a share of the room that is left."""
        space, sizes = self.space, self.blocking.sizes
        needed = space.scratch_bytes(sizes)
        spare = self.room - space.footprint(sizes) - RESULTS_IN_FLIGHT * space.result_bytes(sizes)
        return max(needed, min(space.workspace_bytes(sizes), needed + int(spare * _SCRATCH_SHARE)))

    @property
    def input_room(self) -> int:
        """The room for operands' blocks, beside a kernel's scratch memory and the results that are on their way out."""
        return self.room - self.scratch_bytes - (RESULTS_IN_FLIGHT + 1) * self.space.result_bytes(self.blocking.sizes)

    def details(self) -> dict[str, Any]:
        if not self.is_cut:
            return self.description
        cut = [(index.name, number) for number, index in enumerate(self.space.indices) if self.counts[number] > 1]
        return {
            **self.description,
            "block_size": {name: self.blocking.sizes[number] for name, number in cut},
            "block_devices": {name: self.blocking.devices[number] for name, number in cut},
            "streamed": self.blocking.streamed,
        }

    def launches_by_place(self, places: int) -> dict[int, int]:
        counts: dict[int, int] = {}
        for _, place, blocks in self._dealt():
            counts[place % places] = counts.get(place % places, 0) + len(blocks)
        return dict(sorted(counts.items()))

    def tasks(self, read: Callable[[Step, Cells], Read]) -> list[Task]:
        """`read` finds some cells of an operand's step. Tasks that need the same block share one Read."""
        space, reads = self.space, {}

        def operand(number: int, block: Position) -> Read:
            own, moving = space.operands[number], space.moving[number]
            parts = [self._divided[number][mode][block[index]] for mode, index in enumerate(own)]
            key = number, *(block[i] if i in moving else -part[0].extent for i, part in zip(own, parts, strict=True))
            if key not in reads:
                source = space.step.operands[number]
                offset = source.offset + sum(offset for _, offset in parts)
                reads[key] = read(source.step, Cells(tuple(mode for mode, _ in parts), offset))
            return reads[key]

        tasks = []
        for position, place, blocks in self._dealt():
            slices = tuple(slice(at * size, (at + 1) * size) for at, size in zip(position, self.sizes, strict=True))
            shape = tuple(len(range(extent)[part]) for extent, part in zip(self.shape[1:], slices[1:], strict=True))
            launches = []
            for block in blocks:
                first = not position[0] and block is blocks[0]
                count = space.step.operands_read(first)
                step = space.step.block(shape, slices[1:], first, len(blocks) == self.partials == 1)
                dtype = self.result.dtype if block is blocks[-1] else None
                launches.append(BlockCall(step, tuple(operand(number, block) for number in range(count)), dtype))
            tasks.append(Task(position, slices, place, launches))
        return tasks

    @cached_property
    def _divided(self) -> list[list[list[tuple[Mode, int]]]]:
        """Kept with the plan, so that a backend meets the same offset tables in every run."""
        sizes, ragged = self.blocking.sizes, self.space.ragged

        def blocks(mode: Mode, index: int) -> list[tuple[Mode, int]]:
            return divide_entries(mode, ragged[index], sizes[index]) if index in ragged else divide(mode, sizes[index])

        return [
            [blocks(mode, index) for mode, index in zip(operand.modes, own, strict=True)]
            for operand, own in zip(self.space.step.operands, self.space.operands, strict=True)
        ]

    def _dealt(self) -> Iterator[tuple[Position, int, list[Position]]]:
        """Each block of the result, with its place and the blocks of the index space that add up to it."""
        rank, devices = len(self.space.out), self.blocking.devices
        shares = [
            list(itertools.product(*map(range, first, self.counts[rank:], devices[rank:])))
            for first in itertools.product(*map(range, devices[rank:]))
        ]
        for position in self._in_order():
            place = 0
            for at, count in zip(position, devices, strict=False):
                place = place * count + at % count
            for partial, share in enumerate(shares):
                yield (partial, *position), place + partial * math.prod(devices[:rank]), [position + k for k in share]

    def _in_order(self) -> list[Position]:
        """The result's blocks. A streamed product keeps as many panels of A as fit, and sweeps B past them."""
        space, sizes, devices = self.space, self.blocking.sizes, self.blocking.devices
        positions = list(itertools.product(*(range(self.counts[number]) for number in space.out)))
        if not (self.blocking.streamed and space.step.is_product):
            return positions
        rank, (a, b) = len(space.out), space.moving[:2]
        panel = [*sizes[:rank], *(-(-e // d) for e, d in zip(space.extents[rank:], devices[rank:], strict=True))]
        a_bytes, b_bytes = space.operand_bytes(panel)[:2]
        height = max(1, min(int(self.room * _PANELS_SHARE), self.input_room - 2 * b_bytes) // a_bytes)
        # The first few panels of B meet each panel of A as it arrives, so that kernels need not wait for them all.
        opening = max(1, (self.input_room - height * a_bytes) // b_bytes - 1)

        def flat(position: Position, numbers: list[int]) -> int:
            """A block's number among those of its own device."""
            at = 0
            for number in numbers:
                at = at * -(-self.counts[number] // devices[number]) + position[number] // devices[number]
            return at

        ms, ns = [n for n in space.out if n in a - b], [n for n in space.out if n in b - a]
        batch, last = [n for n in space.out if n not in a ^ b], flat(positions[-1], ns)

        def order(position: Position) -> tuple[int, ...]:
            m, n = flat(position, ms), flat(position, ns)
            n = (
                last - n if m // height % 2 else n
            )  # back the way it came, starting with the panels that are still there
            return flat(position, batch), m // height, max(n, opening - 1), m, n

        return sorted(positions, key=order)
