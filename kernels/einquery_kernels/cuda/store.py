"""Where compiled kernels live on disk, and the key that ties an object to its source.

A kernel folder holds `libcute_dsl_runtime.so`, `dsl-version` and `<arch>/<variant>-<key>.o`. The cache is such a
folder for each version of the DSL, without the first two.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import os
import re
from pathlib import Path

from einquery_kernels.cuda.catalogue import Variant

RUNTIME_LIBRARY = "libcute_dsl_runtime.so"
VERSION_FILE = "dsl-version"

_DISTRIBUTION = "nvidia-cutlass-dsl"
_PACKAGE = Path(__file__).parent.parent
_IMPORT = re.compile(r"^\s*(?:from|import) einquery_kernels([\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


@functools.cache
def installed_version() -> str | None:
    try:
        return importlib.metadata.version(_DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        return None


def installed_runtime() -> Path:
    root = importlib.metadata.distribution(_DISTRIBUTION).locate_file("nvidia_cutlass_dsl")
    return Path(str(root)) / "cu13" / "lib" / RUNTIME_LIBRARY


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "einquery"


def cache_folder(version: str) -> Path:
    return cache_root() / "kernels" / f"dsl-{version}"


def object_path(folder: Path, variant: Variant, arch: str, version: str) -> Path:
    described = (source_digest(variant.source), variant.signature, sorted(variant.options.items()), arch, version)
    key = hashlib.sha256(repr(described).encode()).hexdigest()[:16]
    return folder / arch / f"{variant.name}-{key}.o"


@functools.cache
def source_digest(source: str) -> str:
    """A hash of a kernel's file, of this package's modules that it imports at any depth, and of the compile step."""
    texts: dict[Path, str] = {}
    pending = [_PACKAGE / "cuda/cute/compiler.py", _PACKAGE.joinpath("ops", *source.split(".")).with_suffix(".py")]
    while pending:
        path = pending.pop()
        if path in texts:
            continue
        texts[path] = path.read_text()
        for module, names in _IMPORT.findall(texts[path]):
            stem = _PACKAGE.joinpath(*module.split("."))
            imported = [stem.with_suffix(".py"), *(stem / f"{name}.py" for name in re.findall(r"\w+", names))]
            pending += [candidate for candidate in imported if candidate.is_file()]
    return hashlib.sha256("\0".join(texts[path] for path in sorted(texts)).encode()).hexdigest()
