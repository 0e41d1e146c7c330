"""A test setting that holds a card to the limits of a smaller one: general kernels, less shared memory, slow float64.

The kernels are still compiled for the card in hand, and run at its speed.
"""

from __future__ import annotations

import os
from typing import Any

from einquery_kernels.cuda import catalogue, driver
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.driver import check
from einquery_kernels.cuda.tape import Command

VARIABLE = "EINQUERY_TEST_ARCH"
ARCHITECTURES = ("sm_80", "sm_120a")  # an L4 or an RTX 30 or 40, and an RTX 50
SHARED_LIMIT = 99 << 10
FLOAT64_HANDICAP = 50  # an H100's float64 rate over theirs, for one multiprocessor


def asked_for() -> str | None:
    arch = os.environ.get(VARIABLE) or None
    if arch not in (None, *ARCHITECTURES):
        raise ValueError(f"{VARIABLE} must be {' or '.join(ARCHITECTURES)}, not {arch!r}")
    return arch


def require_fit(arch: str, variant: Variant, command: Command) -> None:
    """Raise if the smaller card would refuse a launch."""
    if not catalogue.builds_for(variant, arch):
        raise RuntimeError(f"{arch} has no kernel {variant.name}")
    if (shared := _shared_bytes(command)) > SHARED_LIMIT:
        raise RuntimeError(
            f"{variant.name} asks for {shared:,} bytes of shared memory, and {arch} has {SHARED_LIMIT:,}"
        )


def _shared_bytes(command: Command) -> int:
    """Only the compiled entry knows. So the launch is captured, and not run, and the driver says what it asked for."""
    cuda = driver.load()
    stream: Any = check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
    check(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        command(stream)
    finally:
        graph = check(cuda.cuStreamEndCapture(stream))
        check(cuda.cuStreamDestroy(stream))
    try:
        _, (node, *_), _ = cuda.cuGraphGetNodes(graph, 1)
        return int(check(cuda.cuGraphKernelNodeGetParams(node)).sharedMemBytes)
    finally:
        check(cuda.cuGraphDestroy(graph))
