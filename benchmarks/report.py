"""Prints the hardware, and rows as they are measured."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shutil
import subprocess
from pathlib import Path

from benchmarks.harness import Row

LINE = "{:<54} {:>16}  {:<26} {:>10} {:>8} {:>6} {:>6}  {}"
HEADING = LINE.format("work", "figure", "peer", "its figure", "ratio", "floor", "aim", "").rstrip()


def hardware() -> str:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    packages = ", ".join(filter(None, map(_version, ("duckdb", "numpy", "pyarrow", "torch"))))
    return "\n".join(
        [
            f"CPU: {_processor()}, {cores} cores, {memory:.0f} GiB, load {os.getloadavg()[0]:.1f}",
            f"GPU: {_cards()}",
            f"Python {platform.python_version()}, {packages}",
        ]
    )


def line(row: Row) -> str:
    remarks = [row.note]
    if row.under_floor:
        remarks.insert(0, "UNDER FLOOR")
    elif row.aim is not None and not row.meets(row.aim):
        remarks.insert(0, "under aim")
    return LINE.format(
        row.work,
        "-" if row.figure is None else f"{_number(row.figure)} {row.unit}",
        row.peer,
        _number(row.peer_figure),
        "" if row.ratio is None else f"{_number(row.ratio)}x",
        "" if row.floor is None else f"{row.floor:.4g}",
        "" if row.aim is None else f"{row.aim:.4g}",
        "; ".join(filter(None, remarks)),
    ).rstrip()


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _version(package: str) -> str | None:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((text.partition(":")[2].strip() for text in lines if text.startswith("model name")), platform.machine())


def _cards() -> str:
    if not shutil.which("nvidia-smi"):
        return "none"
    command = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    listing = subprocess.run(command, capture_output=True, text=True)
    return "; ".join(listing.stdout.strip().splitlines()) if listing.returncode == 0 else "none"
