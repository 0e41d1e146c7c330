"""A table of taps that leaves out those past the edge is still affine. With its gaps filled, it pads as a formula."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa

from einquery_server.frontend.frame import Frame, Labelled
from einquery_server.graph.axes import Index, cells, extents, index
from einquery_server.graph.inputs import host_cells, is_on_host
from einquery_server.tensor.grid import Labels

_MOST_TAPS = 1 << 20


def extend_taps(frame: Frame, key: Labelled) -> Labelled:
    """The key, continued over absent cells if it is an affine function of its positions, and over no idle axis."""
    labels = key.labels.values
    if len(key.axes) < 2 or cells(key.axes) > _MOST_TAPS or not pa.types.is_signed_integer(labels.type):
        return key
    masks = [host_cells(mask, key.axes) for mask in frame.masks if is_on_host(mask) and set(mask.axes) <= set(key.axes)]
    present = np.broadcast_to(reduce(np.logical_and, [np.ones((), bool), *masks]), extents(key.axes))
    extended = None if labels.null_count else affine_fill(labels.to_numpy()[key.at.table], present)
    if extended is None:
        return key
    distinct, codes = np.unique(extended, return_inverse=True)
    at = index(key.axes, codes.reshape(extents(key.axes)))
    return replace(key, labels=Labels(pa.array(distinct, labels.type)), at=at)


def affine_fill(table: np.ndarray, present: np.ndarray) -> np.ndarray | None:
    """The affine function of position that agrees with a table of integers wherever it is present, if one does."""
    positions = np.stack([*np.indices(table.shape), np.ones(table.shape, int)], -1)
    known, values = positions[present], table[present]
    if not len(values):
        return None
    sample = slice(None, None, len(values) // 4093 + 1)
    fit = np.rint(np.linalg.lstsq(known[sample], values[sample], rcond=None)[0])
    if np.abs(fit).max() > 2**31:
        return None
    filled: np.ndarray = positions @ fit.astype(np.int64)
    return filled if (filled[present] == values).all() and np.abs(filled).max() <= np.iinfo(table.dtype).max else None


def drop_implied_masks(frame: Frame) -> Frame:
    """Drop a mask that only repeats the masks of the lookups made through it."""
    known = [mask for mask in frame.masks if is_on_host(mask) and cells(mask.axes) <= _MOST_TAPS]
    for mask in sorted(known, key=lambda mask: any(isinstance(at, Index) for at in mask.reads[0].at)):
        others = [host_cells(m, mask.axes) for m in known if m is not mask and set(m.axes) <= set(mask.axes)]
        if others and not (reduce(np.logical_and, others) & ~host_cells(mask, mask.axes)).any():
            known.remove(mask)
            frame = replace(frame, masks=tuple(m for m in frame.masks if m is not mask))
    return frame
