"""The compiled forms of the search kernels."""

from __future__ import annotations

from typing import Any

import numpy as np

from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.ops.contract.wgmma.geometry import Geometry
from einquery_kernels.ops.contract.wgmma.variants import ARCH
from einquery_kernels.ops.search import jobs


def _signature(*records: Any) -> str:
    return "i32 i32" + " i64" * sum(len(record._fields) for record in records)


def _by_element(stage: str, source: str, *records: Any) -> dict[np.dtype, Variant]:
    return {
        np.dtype(f"f{size}"): Variant(
            f"search_{stage}_f{8 * size}", f"search.cute.{source}", _signature(*records), {"stage": stage, "size": size}
        )
        for size in (4, 8)
    }


CENTRE = _by_element("centre", "pack", jobs.Vectors, jobs.Pack)
PACK = _by_element("pack", "pack", jobs.Vectors, jobs.Pack)
KEEP = _by_element("keep", "refine", jobs.Vectors, jobs.Refine, jobs.Tests, jobs.Lists)
COUNT = _by_element("count", "refine", jobs.Vectors, jobs.Refine, jobs.Tests, jobs.Matches)
WRITE = _by_element("write", "refine", jobs.Vectors, jobs.Refine, jobs.Tests, jobs.Matches)
FLOOR = Variant("search_floor", "search.cute.floor", _signature(jobs.Floor))
MERGE = Variant("search_merge", "search.cute.merge", _signature(jobs.Merge), {"stage": "merge"})
APPEND = Variant("search_append", "search.cute.merge", _signature(jobs.Append), {"stage": "append"})

# By whether they sample. The `hmma` ones run on any card.
_STAGES = {True: "sample", False: "screen"}
HMMA_SCREENS = {
    samples: Variant(
        f"search_hmma_{stage}", "search.cute.screen", _signature(jobs.Screen, jobs.Tests), {"samples": samples}
    )
    for samples, stage in _STAGES.items()
}
WGMMA_SCREENS = {
    samples: Variant(
        f"search_wgmma_{stage}",
        "search.cute.wgmma_screen",
        _signature(jobs.Screen, jobs.Tests, Geometry).removeprefix("i32 "),
        {"samples": samples},
        (ARCH,),
    )
    for samples, stage in _STAGES.items()
}

VARIANTS = (
    *(variant for family in (CENTRE, PACK, KEEP, COUNT, WRITE) for variant in family.values()),
    *(FLOOR, MERGE, APPEND, *HMMA_SCREENS.values(), *WGMMA_SCREENS.values()),
)


def launch_warps(device: CudaDevice, variant: Variant, warps: int, shared: int, *records: tuple[int, ...]) -> None:
    """`shared` counts the bytes of one warp."""
    arguments = (int(field) for record in records for field in record)
    device.launch(variant, -(-warps // jobs.WARPS), shared * jobs.WARPS, *arguments)
