"""The arguments of each kernel, and the sizes that kernels and launch code share. Every argument is an int64.

The screen leaves a *bitmap* with a bit for each pair. A probe has `WORDS` words in it for each tile of rows, and the
bits lie as the tensor cores' accumulators do: `cute/bitmap.py` says which row each stands for.
"""

from __future__ import annotations

from typing import Any, NamedTuple

THREADS = 64  # in a block of any kernel but the one on wgmma. Each warp works alone
WARPS = THREADS // 32
TILE_ROWS = 256
WORDS = TILE_ROWS // 32
WARP_PROBES = 16
WIDTH_STEP = 64  # a float16 vector is padded with zeros to a multiple of this many elements
STAGED_BYTES = 8 * TILE_ROWS  # of shared memory, for each warp of the screen
CENTRE_GROUPS, CENTRE_GROUP_ROWS = 3, 21
BUCKET_STEP = 128


class Vectors(NamedTuple):
    """Of float32 or float64, as the variant says."""

    cells: Any
    pitch: Any  # in bytes
    total: Any
    length: Any


class Tests(NamedTuple):
    """Up to two comparisons of float64 keys. One that no outcome passes is not made."""

    first_probe_keys: Any = 0
    first_row_keys: Any = 0
    first_passes: Any = 0
    second_probe_keys: Any = 0
    second_row_keys: Any = 0
    second_passes: Any = 0


class Pack(NamedTuple):
    base: Any  # a Metric
    centre: Any  # float64
    halves: Any  # float16, `width` to a vector: `sign * u / |u|`
    width: Any
    sign: Any
    terms: Any  # two float32 to a vector: a row's `|u|` and bias, or a probe's `1 / |v|` and floor
    exact: Any  # for probes, and else 0: their cells in float64
    details: (
        Any  # and four float64 to a probe: `|v|`, its signed offset, its squared length, and its part of the margin
    )


class Screen(NamedTuple):
    probes: Any  # the `halves` and `terms` of each side
    probe_terms: Any
    probe_count: Any
    rows: Any
    row_terms: Any
    row_count: Any  # of those that it looks at,
    stride: Any  # which lie this far apart
    width: Any
    present: Any
    present_step: Any
    sign: Any
    out: Any  # the bitmap. For a sample, each word is instead the best lower bound of 32 rows, in float32


class Floor(NamedTuple):
    probe_count: Any
    terms: Any
    details: Any
    base: Any
    sign: Any
    limits: Any  # float64 scores; or else 0, and the floor is the k-th best of a sample's
    sample: Any
    words: Any  # for each probe
    buckets: Any
    k: Any


class Refine(NamedTuple):
    """A warp takes one probe's survivors in one segment of its words."""

    bitmap: Any
    words: Any
    segment_words: Any
    probes: Any  # their `exact` cells
    details: Any
    probe_count: Any
    numbers: Any
    metric: Any
    rounded: Any
    largest: Any
    nan_first: Any


class Lists(NamedTuple):
    """Lists of (score, number), best first. One that has fewer than `k` entries ends at a negative number."""

    entries: Any
    k: Any


class Matches(NamedTuple):
    limits: Any
    probe_numbers: Any
    counts: Any  # int32, for each warp
    totals: Any  # two int64: the matches of earlier launches, and then those with this one's
    out: Any
    room: Any


class Merge(NamedTuple):
    """A warp merges up to 32 of a probe's lists."""

    entries: Any
    probe_pitch: Any  # in bytes
    list_pitch: Any
    lists: Any
    probe_count: Any
    k: Any
    largest: Any
    nan_first: Any
    out: Any


class Append(NamedTuple):
    first: Any
    second: Any
    room: Any
    out: Any
