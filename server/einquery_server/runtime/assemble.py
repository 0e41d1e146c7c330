"""Put a selection of an attached column together on a device."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from einquery_kernels.formula import Op, formula_of
from einquery_kernels.layout import Buffer, Mode, Strided, Tabled, View, row_major
from einquery_kernels.ops.copy import copy, stack
from einquery_kernels.ops.map import map_cells
from einquery_server.archives.reading import Chunk
from einquery_server.runtime.device import Device
from einquery_server.tensor.selection import UNWANTED, Selection

_SPARSEST = 8  # a GPU is given whole chunks only if they hold at most this many times the cells that are wanted
_BUDGET_SHARE = 1 / 16  # for the chunks of one selection
_LEAST_CHUNK_BYTES = 64 << 10  # copying a smaller one on a GPU takes longer than sending its cells again
_UPLOADERS = 4
_ZERO_FOR_NAN = formula_of((Op.SELECT, (Op.LE, "0", math.inf), "0", 0.0))


def assemble(device: Device, selection: Selection) -> Buffer:
    """A GPU keeps the chunks, and so needs nothing from the host for any other selection of them."""
    column = selection.source.column
    nbytes, wanted = selection.chunk_count * column.chunk_bytes, selection.size * selection.dtype.itemsize
    suits = column.chunk_bytes >= _LEAST_CHUNK_BYTES and 0 < nbytes <= min(
        _SPARSEST * wanted, device.budget * _BUDGET_SHARE
    )
    if device.is_gpu and suits:
        return from_chunks(device, selection)
    return device.with_room(device.backend.upload, selection.to_host())


def from_chunks(device: Device, selection: Selection) -> Buffer:
    """The chunks are laid end to end. Over them a dimension is a layout: to its chunk, then within that."""
    chunk_shape, backend = selection.source.column.chunk_shape, device.backend
    pool = device.with_room(stack, backend, _resident(device, selection.chunks()), math.prod(chunk_shape)).view.buffer
    strides = [mode.stride[0] for mode in row_major([*(len(a.places) for a in selection.along), *chunk_shape])]
    modes, offset = [], 0
    for dim, (_, numbers, within) in enumerate(selection.along):
        offsets = numbers * strides[dim] + within * strides[len(chunk_shape) + dim]
        offsets = np.where(numbers == UNWANTED, offsets[numbers.argmax()], offsets)
        modes.append(_mode(offsets - offsets[0]))
        offset += int(offsets[0])
    view = View(pool, tuple(modes), offset)
    if selection.zero_filled:
        return device.with_room(map_cells, backend, _ZERO_FOR_NAN, [view], selection.dtype).view.buffer
    return device.with_room(copy, backend, view, selection.dtype).view.buffer


def _resident(device: Device, chunks: Iterable[Chunk]) -> list[Buffer]:
    """Several are sent at once, while later ones are decoded. One thread could not keep up with the decoders."""
    buffers: list[Buffer | Future[Buffer]] = []
    sending: deque[Future[Buffer]] = deque()
    with ThreadPoolExecutor(_UPLOADERS, thread_name_prefix="einquery-chunk-in") as pool:
        for chunk in chunks:
            if (found := device.resident.get(chunk)) is None:
                sending.append(
                    pool.submit(device.keep, chunk, None, partial(device.backend.upload, chunk.cells.reshape(-1)))
                )
            buffers.append(sending[-1] if found is None else found)
            if len(sending) > _UPLOADERS:
                sending.popleft().result()
        return [each.result() if isinstance(each, Future) else each for each in buffers]


def _mode(offsets: np.ndarray) -> Mode:
    steps = np.diff(offsets)
    is_even = (steps == steps[:1]).all()
    return Strided((len(offsets),), (int(steps[0]) if len(steps) else 0,)) if is_even else Tabled(offsets)
