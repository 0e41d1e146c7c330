"""The cores and memory that this process may use: the machine's, or less in a container or a systemd unit."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups(root, "cpu"):
        match _limits(group / "cpu.max") or _limits(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes."""
    files = (group / name for group in _groups(root, "memory") for name in ("memory.max", "memory.limit_in_bytes"))
    limits = [limit for file in files for limit in _limits(file)]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folder of this process's control group, of either version, and of each group above it.

    A container may see its own group at the top, under none of the names that the host knows it by.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, group = root / "sys/fs/cgroup" / (controller if controllers else ""), PurePosixPath(name.lstrip("/"))
            yield from (top / each for each in (group, *group.parents))


def _limits(*files: Path) -> list[int]:
    """The numbers in the files. None at all if one is missing, or says "max" or -1, which mean no limit."""
    try:
        numbers = [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


CORES = usable_cores()
MEMORY = usable_memory()
