"""Combine the results of searches among different rows."""

from __future__ import annotations

from typing import Any

from cutlass import Float64, Int32, Int64

from einquery_kernels.cuda.cute.trace import Value, branch, exchange, least, load, loop, select, store, when
from einquery_kernels.ops.search.cute.warps import element, entry_for, is_ahead, lane, rank_key
from einquery_kernels.ops.search.jobs import Append, Merge


def _merge(warp: Value, job: Merge) -> None:
    """Each lane holds the head of one list, and the warp takes the best of those k times."""
    groups = (job.lists + 31) // 32
    probe, own = warp // groups, warp % groups * 32 + Int64(lane())
    entries, nothing = job.entries + probe * job.probe_pitch + own * job.list_pitch, [Float64(0), Float64(-1)]

    def head(wanted: Value, taken: Value, old: list[Value]) -> list[Value]:
        return branch(wanted, lambda: load("global.nc", entries + Int64(taken) * 16, Float64, 2), lambda: old, old)

    def take(rank: Value, taken: Value, *entry: Value) -> list[Value]:
        best = [rank_key(entry, job.largest, job.nan_first), entry[1]]
        for distance in (1, 2, 4, 8, 16):
            rival = [exchange(part, distance) for part in best]
            wins = is_ahead(*rival, *best)
            best = [select(wins, theirs, ours) for theirs, ours in zip(rival, best, strict=True)]
        is_best = (best[1] == entry[1]) & (best[1] >= 0.0)
        writes = is_best | ((best[1] < 0.0) & (lane() == 0))
        store("global", job.out + (warp * job.k + Int64(rank)) * 16, entry, only_if=writes)
        taken += select(is_best, Int32(1), 0)
        return [taken, *head(is_best & (taken < Int32(job.k)), taken, list(entry))]

    def merge() -> None:
        loop(Int32(0), Int32(job.k), 1, take, [Int32(0), *head(own < job.lists, Int32(0), nothing)])

    when(probe < job.probe_count, merge)


def _append(warp: Value, job: Append) -> None:
    line = warp * 32 + Int64(lane())

    def copy() -> None:
        filled = least(Int64(element(job.first, Int32(0), 8)), job.room)
        source = select(line <= filled, job.first + 24 * line, job.second + 24 * (line - filled))
        cells = [element(source, Int32(n), 8) for n in range(3)]
        cells[0] = select(line == 0, cells[0] + element(job.second, Int32(0), 8), cells[0])
        for n, cell in enumerate(cells):
            store("global", job.out + 24 * line + 8 * n, [cell])

    when(line <= job.room, copy)


def make(stage: str) -> Any:
    return entry_for(_merge, Merge) if stage == "merge" else entry_for(_append, Append)
