"""The compiler's process. It reads jobs as JSON lines, and leaves each job's object or reports why not."""

from __future__ import annotations

import importlib
import json
import os
import platform
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import cutlass
from cutlass import cute

_TYPES = {
    "f16": cutlass.Float16,
    "bf16": cutlass.BFloat16,
    "f32": cutlass.Float32,
    "f64": cutlass.Float64,
    **{f"i{bits}": getattr(cutlass, f"Int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(cutlass, f"Uint{bits}") for bits in (8, 16, 32, 64)},
}


def compile_variant(name: str, source: str, signature: str, options: dict[str, Any], arch: str, path: str) -> None:
    family = importlib.import_module(f"einquery_kernels.ops.{source}")
    entry = family.make(**{key: _frozen(value) for key, value in options.items()})
    arguments = [_example(word) for word in signature.split()]
    flags = f"--gpu-arch {arch} --divmod-semantics=legacy"
    flags += f" --host-target 'llvm -mtriple={platform.machine()}-unknown-linux-gnu'"  # not just this very processor
    compiled = cute.compile(entry, *arguments, cute.runtime.make_fake_stream(), options=flags)
    # Renaming means that a reader, or a second build, never sees half an object.
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as scratch:
        compiled.export_to_c(scratch, name, name)
        os.replace(Path(scratch) / f"{name}.o", path)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _example(word: str) -> Any:
    if not word.startswith("*"):
        return _TYPES[word](1)
    element, _, alignment = word[1:].partition(":")
    return cute.runtime.make_ptr(_TYPES[element], 0, cutlass.AddressSpace.gmem, assumed_align=int(alignment or 16))


def main() -> None:
    for line in sys.stdin:
        job = json.loads(line)
        try:
            compile_variant(**job)
        except Exception:
            print(f"{job['name']}: {traceback.format_exc()}", file=sys.stderr)


if __name__ == "__main__":
    main()
