"""Compile variants in child processes. No GPU is needed."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from einquery_kernels.cuda import catalogue, store
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.driver import INSTALL_HINT
from einquery_kernels.host import CORES

NO_COMPILER = f"the kernel compiler is not installed: {INSTALL_HINT}"

_MAX_PROCESSES = 8
_VARIANTS_PER_PROCESS = 3  # starting the compiler costs about as much as two variants


class BuildError(Exception):
    """The compiler is missing, or refused a variant."""


def build_all(arch: str, out: Path | None = None) -> Path:
    """Compile the catalogue into the cache. With `out`, also make that a folder that serves with no compiler."""
    if not re.fullmatch(r"sm_(80|(90|1\d\d)a)", arch):
        raise BuildError(f"unknown architecture {arch!r}: try {', '.join(catalogue.ARCHITECTURES)}")
    wanted = catalogue.variants(arch)
    if out is None:
        build(wanted, arch)
        return store.cache_folder(_version())
    export(wanted, arch, out)
    return out


def export(wanted: Sequence[Variant], arch: str, out: Path) -> None:
    """Fill a kernel folder. If some variants fail, the others are still there when the error is raised."""
    version = _version()
    (out / arch).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(store.installed_runtime(), out / f"{store.RUNTIME_LIBRARY}.new")
    os.replace(out / f"{store.RUNTIME_LIBRARY}.new", out / store.RUNTIME_LIBRARY)  # a server may have it mapped
    (out / store.VERSION_FILE).write_text(version)
    try:
        build(wanted, arch)
    finally:
        for variant in wanted:
            cached = store.object_path(store.cache_folder(version), variant, arch, version)
            if cached.exists() and cached.parent.resolve() != (out / arch).resolve():
                for stale in (out / arch).glob(f"{variant.name}-*.o"):
                    stale.unlink()
                shutil.copyfile(cached, out / arch / cached.name)


def build(wanted: Sequence[Variant], arch: str) -> list[Path]:
    """The cached objects of some variants, compiling those that are missing."""
    version = _version()
    folder = store.cache_folder(version)
    paths = [store.object_path(folder, variant, arch, version) for variant in wanted]
    jobs = [_job(variant, arch, path) for variant, path in zip(wanted, paths, strict=True) if not path.exists()]
    if not jobs:
        return paths
    (folder / arch).mkdir(parents=True, exist_ok=True)
    processes = max(1, min(CORES, _MAX_PROCESSES, len(jobs) // _VARIANTS_PER_PROCESS))
    with ThreadPoolExecutor(processes) as pool:
        logs = list(pool.map(_run_compiler, (jobs[first::processes] for first in range(processes))))
    if failed := [variant.name for variant, path in zip(wanted, paths, strict=True) if not path.exists()]:
        raise BuildError(f"could not compile {', '.join(failed)} for {arch}:\n{''.join(logs)[-6000:]}")
    return paths


def _version() -> str:
    version = store.installed_version()
    if version is None:
        raise BuildError(NO_COMPILER)
    return version


def _job(variant: Variant, arch: str, path: Path) -> str:
    described = {"name": variant.name, "source": variant.source, "signature": variant.signature}
    return json.dumps({**described, "options": dict(variant.options), "arch": arch, "path": str(path)})


def _run_compiler(jobs: list[str]) -> str:
    # The child must compile the very files that were hashed, however this package came to be importable. It sees
    # no card, so that an object is the same wherever it is built.
    search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-P", "-m", "einquery_kernels.cuda.cute.compiler"],
        input="\n".join(jobs),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path), "CUDA_VISIBLE_DEVICES": ""},
    )
    return done.stdout + (f"the compiler ended with status {done.returncode}\n" if done.returncode else "")
