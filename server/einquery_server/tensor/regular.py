"""Find the layout that a complete grid's rows already have.

Write a row's number in a mixed radix. In a complete grid, each key depends on some of those digits and not on the
rest: one digit where the rows are in row-major or any permuted order, two or more where they come in chunks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from einquery_kernels.layout import Strided
from einquery_server import memory
from einquery_server.tensor.grid import Grid, Key, Labels
from einquery_server.tensor.host import BLOCK, Raw, blocks
from einquery_server.tensor.source import encode


@dataclass(frozen=True)
class Pattern:
    """The rows that hold a column's p-th label are those whose digits in `mode` spell p."""

    mode: Strided
    labels: Labels


def find_pattern(raw: Raw) -> Pattern | None:
    """A column's pattern, checked against every row, if it has one with distinct labels."""
    rows = len(raw.data)
    identity = raw.data.view(f"u{raw.data.itemsize}")
    if raw.valid is not None:
        memory.expect(32 * rows, "indexing a key")
        identity = encode(raw.to_arrow(np.arange(rows)))[0]
    rest = identity.reshape(rows, 1)  # one line for each value of the digits still to be read
    digits: list[tuple[int, int]] = []
    place = 1
    while len(rest) > 1:
        run = _next_index(rest[:, 0], equal=False)
        if run > 1 and len(rest) % run == 0 and _repeats(rest, run):
            rest, place = rest[::run], place * run
            continue
        period = _next_index(rest[:, 0], equal=True)
        if run > 1 or len(rest) % period or (digits and digits[-1][0] * digits[-1][1] == place):
            return None
        digits.append((period, place))
        rest, place = rest.reshape(len(rest) // period, -1), place * period
    mode = Strided(tuple(extent for extent, _ in digits), tuple(stride for _, stride in digits))
    if mode.extent == rows > 1:
        return None  # nothing repeats, so nothing says that it is a key
    memory.expect(64 * rest.size, "indexing a key")
    if len(np.unique(rest)) < rest.size:
        return None
    return Pattern(mode, Labels(raw.to_arrow(mode.offsets())))


def _next_index(column: np.ndarray, equal: bool) -> int:
    """The first index past 0 at which the column equals, or differs from, its first value; else its length."""
    start, step = 1, 1024
    while start < len(column):
        hits = (column[start : start + step] == column[0]) == equal
        if hits.any():
            return start + int(hits.argmax())
        start, step = start + step, min(step * 4, BLOCK)
    return len(column)


def _repeats(lines: np.ndarray, run: int) -> bool:
    groups = lines.reshape(len(lines) // run, run, -1)
    inner = max(1, BLOCK // lines.shape[1])
    return all(
        (groups[outer, part] == groups[outer, :1]).all()
        for outer in blocks(len(groups), max(1, inner // run))
        for part in blocks(run, inner)
    )


def regular_grid(rows: int, patterns: Mapping[str, Pattern]) -> Grid:
    """The grid of as many patterns as fit together, earlier ones first. Digits that none reads become bare axes."""
    modes: list[Strided] = []
    chosen: dict[str, Pattern] = {}
    for name, pattern in patterns.items():
        if pattern.mode.shape and pattern.mode not in modes:
            if _unread_digits(rows, [*modes, pattern.mode]) is None:
                continue
            modes.append(pattern.mode)
        chosen[name] = pattern
    modes += _unread_digits(rows, modes) or []
    modes.sort(key=lambda mode: -mode.stride[0])
    keys = {name: Key(modes.index(p.mode) if p.mode.shape else None, p.labels) for name, p in chosen.items()}
    return Grid(rows, tuple(modes), keys, in_row_order=all(len(mode.shape) == 1 for mode in modes))


def _unread_digits(rows: int, modes: list[Strided]) -> list[Strided] | None:
    """The digits between those of the modes, or None if the modes overlap."""
    spans = sorted((s, s * n) for mode in modes for n, s in zip(mode.shape, mode.stride, strict=True))
    gaps = [(end, start) for (_, end), (start, _) in pairwise([(1, 1), *spans, (rows, rows)])]
    if any(start % end for end, start in gaps):
        return None
    return [Strided((start // end,), (end,)) for end, start in gaps if start > end]
