"""The finite set of kernel variants, gathered from the `launch` module of each folder in `ops`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ARCHITECTURES = ("sm_80", "sm_90a", "sm_100a", "sm_120a")


@dataclass(frozen=True, eq=False)
class Variant:
    """One compiled kernel: `einquery_kernels.ops.<source>.make(**options)` returns its `@cute.jit` entry.

    `signature` lists the entry's arguments before the stream. A scalar is `i32`, `i64`, `f32` or `f64`. A pointer is
    `*f64`, `*bf16`, `*u8` and so on, taken to be 16-byte aligned unless it says otherwise, as `*f64:8` does.
    """

    name: str  # an identifier, unique in the catalogue
    source: str
    signature: str
    options: Mapping[str, Any] = field(default_factory=dict)  # plain values, whose repr is stable
    architectures: tuple[str, ...] | None = None  # None for all


@functools.cache
def _declared() -> tuple[Variant, ...]:
    folders = sorted(path.parent.name for path in (Path(__file__).parents[1] / "ops").glob("*/launch.py"))
    modules = (importlib.import_module(f"einquery_kernels.ops.{folder}.launch") for folder in folders)
    return tuple(variant for module in modules for variant in module.VARIANTS)


def variants(arch: str) -> list[Variant]:
    """Every variant that builds for an architecture."""
    return [variant for variant in _declared() if builds_for(variant, arch)]


def builds_for(variant: Variant, arch: str) -> bool:
    """A card that the catalogue does not name gets the variants of the newest one that it does."""
    known = arch if arch in ARCHITECTURES else ARCHITECTURES[-1]
    return variant.architectures is None or known in variant.architectures


def architecture(major: int, minor: int) -> str:
    """The target for a compute capability. Code for sm_80 runs on every 8.x card."""
    return "sm_80" if major == 8 else f"sm_{major}{minor}a"
