"""Choose a step's block size and number of devices for each of its modes, from shapes and memory alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from einquery_kernels.backend import OutOfMemory
from einquery_kernels.layout import Strided
from einquery_server.runtime.cost import NOMINAL_CPU, nominal_rates
from einquery_server.runtime.space import Sizes, Space
from einquery_server.runtime.steps import Load

SLICE_SECONDS = 0.5  # no block on a CPU is meant to take longer, so that a cancelled request stops soon
USABLE_SHARE = 0.9  # of a budget; the rest is for offset tables and other requests
MAX_ASKED_BLOCKS = 1 << 12  # in one step. Sizes that were asked for double until there are no more
_MAX_BLOCKS = 1 << 16
_STREAMED_SHARE = 1 / 6  # of the room, for one block: the rest holds those to be reused, and those on their way
_NARROW = 2048
_NARROW_WITH_WORKSPACE = 4096  # such a kernel converts its operands, which only a wide block repays
_TILE = 128

PerMode = int | tuple[tuple[str, int], ...] | None


class BlockOptions(NamedTuple):
    """What a request asks for: a number for every mode, or for some modes by name."""

    size: PerMode = None
    devices: PerMode = None

    @classmethod
    def of(cls, size: int | Mapping[str, int] | None, devices: int | Mapping[str, int] | None) -> BlockOptions:
        return cls(*(tuple(each.items()) or None if isinstance(each, Mapping) else each for each in (size, devices)))

    @property
    def names(self) -> set[str]:
        return {name for each in self if isinstance(each, tuple) for name, _ in each}


NO_BLOCK_OPTIONS = BlockOptions()


class Target(NamedTuple):
    """Where blocks will run."""

    places: int  # devices, or workers
    budget: int  # bytes, at each
    on_gpu: bool
    latency: float  # a step that takes fewer seconds than this is not spread over places
    bytes_per_second: float  # at which a result is brought together again


@dataclass(frozen=True)
class Blocking:
    """Along each index, block `n` goes to device `n % devices` of that index, as in cuTENSORMg."""

    sizes: tuple[int, ...]
    devices: tuple[int, ...]
    streamed: bool  # a device cannot hold its share all at once


def choose(
    space: Space,
    target: Target,
    options: BlockOptions,
    room: int,
    given: Mapping[int, tuple[int, int]],
    final: bool,
    grains: Sequence[int] = (),
) -> Blocking:
    """`given` is the size and the devices of each index that an operand is already cut along. A block
    smaller than an index's grain would share a store's chunks with others.

    Raises OutOfMemory if the step cannot be cut small enough.
    """
    sizes, devices = list(space.extents), [1] * len(space.extents)
    grains = grains or [1] * len(sizes)
    if 0 in sizes:
        return Blocking(tuple(max(1, size) for size in sizes), tuple(devices), False)
    free = [number for number, index in enumerate(space.indices) if index.role != "whole"]
    for number in free:
        sizes[number], devices[number] = given.get(number, (sizes[number], 1))
    asked = _by_number(options.size, space, free)
    for number, size in asked.items():
        sizes[number] = min(size, space.extents[number])
    most = [_count(extent, sizes[n]) if n in asked else extent for n, extent in enumerate(space.extents)]
    if options.devices is not None:
        dealt = _by_number(options.devices, space, free)
        devices = [min(dealt.get(number, 1), limit) for number, limit in enumerate(most)]
    elif (
        asked
        or not _fits(space, space.extents, room)
        or _too_long(space, space.extents)
        or _worth_spreading(space, target, final)
    ):
        for factor in _prime_factors(target.places // math.prod(devices)):
            spare = [number for number in free if devices[number] < most[number]]
            whole_chunks = [n for n in spare if space.extents[n] > devices[n] * grains[n]]
            _deal(space, devices, factor, whole_chunks or spare)
    for number in free:
        if number not in asked:
            sizes[number] = min(sizes[number], _in_grains(space.extents[number], devices[number], grains[number]))
    while _blocks(space, sizes) > MAX_ASKED_BLOCKS:
        sizes[max(free, key=lambda number: _count(space.extents[number], sizes[number]))] *= 2
    sizes = list(map(min, sizes, space.extents))

    streamed = not _fits(space, list(map(max, sizes, map(_count, space.extents, devices))), room)
    while _halve(space, sizes, [number for number in free if number in _too_long(space, sizes)], grains):
        pass
    while streamed and space.footprint(sizes) > room * _STREAMED_SHARE:
        if not (
            _halve(space, sizes, [n for n in free if n not in asked], grains) or _halve(space, sizes, free, grains)
        ):
            break
    if space.footprint(sizes) > room and streamed:
        raise OutOfMemory(f"the least block of a step needs {space.footprint(sizes):,} bytes, of {max(room, 0):,}")
    while not target.on_gpu and NOMINAL_CPU.seconds(space.work(sizes)) > SLICE_SECONDS:
        if not _halve(space, sizes, [number for number in free if number not in asked], grains, for_time=True):
            break
    devices = [min(count, _count(*pair)) for count, *pair in zip(devices, space.extents, sizes, strict=True)]
    return Blocking(tuple(sizes), tuple(devices), streamed)


def _by_number(option: PerMode, space: Space, free: list[int]) -> dict[int, int]:
    if option is None or isinstance(option, int):
        return dict.fromkeys(free, option) if option else {}
    named = dict(option)
    return {number: named[name] for number in free if (name := space.indices[number].name) in named}


def _fits(space: Space, sizes: Sizes, room: int) -> bool:
    return space.footprint(sizes) - space.result_bytes(sizes) <= room


def _too_long(space: Space, sizes: Sizes) -> set[int]:
    """The indices of any attached column of which a block needs more than may be put together at once."""
    steps = (operand.step for operand in space.step.operands)
    return {
        number
        for step, moving, nbytes in zip(steps, space.moving, space.operand_bytes(sizes), strict=True)
        if isinstance(step, Load) and step.most_bytes is not None and nbytes > step.most_bytes
        for number in moving
    }


def _worth_spreading(space: Space, target: Target, final: bool) -> bool:
    """A final result has to be fetched anyway. Any other may have to be brought together for the next step."""
    gathering = 0 if final else space.result_bytes(space.extents) / target.bytes_per_second
    return nominal_rates(target.on_gpu).seconds(space.work(space.extents)) > target.latency + gathering


def _deal(space: Space, devices: list[int], factor: int, candidates: list[int]) -> None:
    """Multiply the devices of the index that leaves each with the least to hold. A cut sum also has to be merged."""

    def held(number: int) -> tuple[bool, float]:
        shares = list(map(_count, space.extents, devices))
        idle = shares[number] < factor
        shares[number] = _count(shares[number], factor)
        merged = 3 if space.indices[number].role == "summed" else 1
        return idle, (sum(space.operand_bytes(shares)) + merged * space.result_bytes(shares)) / _ease(
            space, shares, number
        ) ** 0.1

    if candidates:
        devices[min(candidates, key=held)] *= factor


def _halve(
    space: Space, sizes: list[int], candidates: list[int], grains: Sequence[int], for_time: bool = False
) -> bool:
    """Halve the index that saves the most memory and costs the least speed, if any is left to halve."""
    halves = {number: _in_grains(sizes[number], 2, grains[number]) for number in candidates if sizes[number] > 1}

    def saved(number: int) -> float:
        halved = [*sizes[:number], halves[number], *sizes[number + 1 :]]
        return (space.footprint(sizes) - space.footprint(halved) + for_time) * _ease(space, halved, number)

    whole_chunks = [number for number in halves if sizes[number] > grains[number] and saved(number) > 0]
    best = max(whole_chunks or halves, key=saved, default=None)
    if best is None or saved(best) <= 0 or 2 * _blocks(space, sizes) > _MAX_BLOCKS:
        return False
    sizes[best] = halves[best]
    return True


def _in_grains(extent: int, parts: int, grain: int) -> int:
    """As `_share`, in whole grains if there are several."""
    return _count(_count(extent, grain), parts) * grain if 1 < grain < extent else _share(extent, parts)


def _ease(space: Space, sizes: Sizes, number: int) -> float:
    """How readily an index is cut to its size: a free or batch one first, but not so far that blocks get narrow."""
    ease = 0.25 if space.indices[number].role == "summed" else 1
    if sizes[number] >= (_NARROW_WITH_WORKSPACE if space.workspace_bytes(sizes) else _NARROW):
        return ease
    step = space.step
    reused = step.is_product and (number in space.moving[0]) != (number in space.moving[1])
    contiguous = any(
        isinstance(mode := operand.modes[own.index(number)], Strided) and abs(mode.stride[0]) == 1
        for own, moving, operand in zip(space.operands, space.moving, step.operands, strict=True)
        if number in moving and len(moving) > 1
    )
    return min(ease, 0.1) if reused or contiguous else ease


def _share(extent: int, parts: int) -> int:
    """The size that cuts an extent into so many parts: whole tiles, where that leaves the last part most of one."""
    size = _count(extent, parts)
    return _count(size, _TILE) * _TILE if parts > 1 and size >= 2 * _TILE * parts else size


def _count(extent: int, size: int) -> int:
    return -(-extent // size)


def _blocks(space: Space, sizes: Sizes) -> int:
    return math.prod(map(_count, space.extents, sizes))


def _prime_factors(number: int) -> Iterator[int]:
    factor = 2
    while number > 1:
        while number % factor == 0:
            number //= factor
            yield factor
        factor += 1
