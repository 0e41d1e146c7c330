"""Exact search among vectors: each probe's nearest rows, or all pairs that pass a threshold. No score is stored.

A product in low precision, with a proven bound on its error, rules out nearly every pair. `bounds.py` has the proof.
The pairs that survive are scored in float64, so the result is what scoring all of them in float64 would give.
"""

from __future__ import annotations

from collections.abc import Sequence

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.layout import View
from einquery_kernels.ops.search import launch, reference
from einquery_kernels.ops.search.problem import Ranking, Search, Threshold

NEAREST = Operation(reference.nearest, launch.nearest)
WITHIN = Operation(reference.within, launch.within)
MERGE_NEAREST = Operation(reference.merge_nearest, launch.merge_nearest)
MERGE_WITHIN = Operation(reference.merge_within, launch.merge_within)


def nearest(backend: Backend, search: Search, k: int) -> Computed:
    """For each probe, the (score, number) of its `k` best rows, best first: float64 of shape (..., k, 2).

    Of rows with equal scores, the lowest number comes first. Entries past the last row are (0, -1). `k` is at most
    `MOST_NEAREST`.
    """
    return backend.run(NEAREST, search, k)


def within(backend: Backend, search: Search, threshold: Threshold, room: int) -> Computed:
    """The pairs whose score is at least as good as the probe's limit: float64 of shape (1 + room, 3).

    The first line starts with their count. As many as there is room for follow, each as (score, row's number, probe's
    number), in an order that depends on the backend. Every other cell is 0.
    """
    return backend.run(WITHIN, search, threshold, room)


def merge_nearest(backend: Backend, parts: Sequence[View], ranking: Ranking) -> Computed:
    """From two results of `nearest` for the same probes among different rows, the result among all of those."""
    return backend.run(MERGE_NEAREST, parts, ranking)


def merge_within(backend: Backend, parts: Sequence[View]) -> Computed:
    """From two results of `within` for different pairs, the result for all of those."""
    return backend.run(MERGE_WITHIN, parts)
