"""Arrays with room to spare after their last element, so that appending to one copies nothing.

The longer array shares the shorter one's memory, and changes no byte of it. Room that is unused takes no pages.
"""

from __future__ import annotations

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from einquery_kernels.host import CORES
from einquery_server import memory

_SPARE_SHARE = 4
_THREAD_BYTES = 16 << 20  # of a copy, whose time goes into page faults
# By the address of their first unused byte. Whoever takes a block out has the sole right to write there.
_blocks: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def with_room(size: int, dtype: np.dtype) -> np.ndarray:
    """An empty array."""
    nbytes = size * dtype.itemsize
    block = np.empty(nbytes + nbytes // _SPARE_SHARE + 1, np.uint8)
    _blocks[block.ctypes.data + nbytes] = block
    return block[:nbytes].view(dtype)


def appended(array: np.ndarray, tail: np.ndarray) -> np.ndarray:
    """Two flat arrays of one type, end to end. The first is copied only if its room is taken or too small."""
    if not len(tail):
        return array
    start, nbytes = array.ctypes.data, array.nbytes + tail.nbytes
    block = _blocks.pop(start + array.nbytes, None)
    if block is None or block.ctypes.data != start or len(block) <= nbytes:
        return joined(array, tail)
    with memory.reserve(tail.nbytes, "appending to a tensor"):
        longer = block[:nbytes].view(array.dtype)
        longer[len(array) :] = tail
    _blocks[start + nbytes] = block
    return longer


def joined(array: np.ndarray, tail: np.ndarray) -> np.ndarray:
    """The same in a copy, which the caller may change."""
    with memory.reserve(array.nbytes + tail.nbytes, "copying a tensor"):
        out, parts = with_room(len(array) + len(tail), array.dtype), min(CORES, array.nbytes // _THREAD_BYTES)
        if parts < 2:
            return np.concatenate([array, tail], out=out)
        out[len(array) :] = tail
        with ThreadPoolExecutor(parts) as threads:
            list(threads.map(np.copyto, np.array_split(out[: len(array)], parts), np.array_split(array, parts)))
        return out


def appended_values(array: pa.Array, tail: pa.Array) -> pa.Array:
    """`appended` for Arrow arrays. Only numbers, times and text, with no NULL, are spared a copy."""
    kind, count = array.type, len(array) + len(tail)
    if not len(tail):
        return array
    if not (array.null_count or tail.null_count):
        if pa.types.is_primitive(kind) and kind.bit_width >= 8:
            data = appended(_elements(array, kind.byte_width), _elements(tail, kind.byte_width))
            return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(data)], 0)
        if kind == pa.string() and array.nbytes + tail.nbytes < 2**31:
            (ends, text), (more_ends, more_text) = _texts(array), _texts(tail)
            ends = appended(ends, more_ends[1:] - more_ends[0] + ends[-1])
            text = appended(text, more_text[more_ends[0] :])
            return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(ends), pa.py_buffer(text)], 0)
    with memory.reserve(array.nbytes + tail.nbytes, "copying labels"):
        return pa.concat_arrays([array, tail])


def _elements(array: pa.Array, width: int) -> np.ndarray:
    return np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width)


def _texts(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Its offsets, and its bytes up to the last of those."""
    ends = np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)
    return ends, np.frombuffer(array.buffers()[2], np.uint8, ends[-1])
