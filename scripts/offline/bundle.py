"""Build a folder that installs einquery on a GPU host with no network and no kernel compiler."""

from __future__ import annotations

import argparse
import lzma
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RUNTIME = "libcute_dsl_runtime.so"
# pip matches a manylinux tag exactly, so each glibc version that a wheel may be built for is named.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist" / "offline", help="the folder to build or refresh")
    parser.add_argument("--arch", default="sm_90a", help="the host's GPU architecture")
    parser.add_argument("--python", default="3.12", help="the host's Python version")
    parser.add_argument(
        "--host-packages", type=Path, default=HERE / "host-packages.txt", help="what the host has, one name a line"
    )
    parser.add_argument(
        "--extra",
        action="append",
        default=[],
        choices=sorted(set(PROJECT["optional-dependencies"]) - {"gpu"}),  # the compiler is what a bundle does without
        help="also carry this optional part's dependencies; may be repeated",
    )
    parser.add_argument("--no-kernels", action="store_true", help="compile nothing: the kernels travel separately")
    args = parser.parse_args()

    out: Path = args.out
    (out / "wheels").mkdir(parents=True, exist_ok=True)
    try:
        pins = dependencies(args.extra, read_names(args.host_packages), args.python)
        pack_runtime(out / f"{RUNTIME}.xz")
    except metadata.PackageNotFoundError as error:
        wanted = ",".join(["gpu", "dev", *args.extra])
        sys.exit(f"{error.name} is not installed here: run pip install -e '.[{wanted}]' first")
    sync_wheels(pins, args.python, out / "wheels")
    pip("wheel", "--no-deps", "--wheel-dir", str(out / "wheels"), str(ROOT))
    for stale in (*out.glob("kernels.tar.*"), *out.glob(f"{RUNTIME}.gz")):
        stale.unlink()
    if not args.no_kernels:
        pack_kernels(args.arch, out / "kernels.tar.xz")
    (out / "python-version").write_text(f"{args.python}\n")
    for name in ("install.sh", "check.py"):
        shutil.copy(HERE / name, out / name)
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    print(f"{out}: {size / 2**20:.1f} MiB. Copy it to the host and run its install.sh.")


def read_names(path: Path) -> set[str]:
    """The package names in a requirements list, without their versions."""
    return {canonicalize_name(name) for name in re.findall(r"^\w[\w.-]*", path.read_text(), re.MULTILINE)}


def dependencies(extras: list[str], on_host: set[str], python: str) -> dict[str, str]:
    """What the project needs, directly or not, and the host lacks: each name with the version installed here."""
    host = {"python_version": python, "python_full_version": f"{python}.0", "sys_platform": "linux"}
    direct = [*PROJECT["dependencies"], *(text for extra in extras for text in PROJECT["optional-dependencies"][extra])]
    pending = [(text, "") for text in direct]
    seen: set[tuple[str, str]] = set()
    pins: dict[str, str] = {}
    while pending:
        text, asked_extra = pending.pop()
        requirement = Requirement(text)
        name = canonicalize_name(requirement.name)
        if name in on_host or (requirement.marker and not requirement.marker.evaluate({**host, "extra": asked_extra})):
            continue
        pins[name] = metadata.version(name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                pending += [(need, extra) for need in metadata.requires(name) or []]
    return pins


def sync_wheels(pins: dict[str, str], python: str, folder: Path) -> None:
    """Leave in `folder` one wheel for each pin and no other. Those from an earlier run are not fetched again."""
    stamp = folder.parent / "python-version"
    same_python = stamp.exists() and stamp.read_text().strip() == python
    stamp.unlink(missing_ok=True)
    missing = dict(pins)
    for wheel in folder.glob("*.whl"):
        name, version, _, _ = parse_wheel_filename(wheel.name)
        if same_python and missing.get(name) == str(version):
            del missing[name]
        else:
            wheel.unlink()
    if missing:
        target = [f"--python-version={python}", "--implementation=cp", *(f"--platform={tag}" for tag in PLATFORMS)]
        wanted = [f"{name}=={version}" for name, version in sorted(missing.items())]
        pip("download", "--no-deps", "--only-binary=:all:", "--dest", str(folder), *target, *wanted)


def pack_runtime(target: Path) -> None:
    """Compress NVIDIA's runtime library, which loads and launches the compiled kernels."""
    package = metadata.distribution("nvidia-cutlass-dsl-libs-cu13")
    source = Path(str(package.locate_file(f"nvidia_cutlass_dsl/cu13/lib/{RUNTIME}")))
    if target.exists() and target.stat().st_mtime == source.stat().st_mtime:
        return
    with source.open("rb") as plain, lzma.open(target, "wb") as packed:
        shutil.copyfileobj(plain, packed)
    shutil.copystat(source, target)


def pack_kernels(arch: str, target: Path) -> None:
    from einquery_kernels.cuda.build import BuildError, build_all

    with tempfile.TemporaryDirectory() as scratch:
        try:
            built = build_all(arch, Path(scratch))
        except BuildError as error:
            sys.exit(str(error))
        with tarfile.open(target, "w:xz", dereference=True) as archive:
            for path in sorted(built.iterdir()):
                if path.name != RUNTIME:
                    archive.add(path, path.name)


def pip(command: str, *arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", command, "--quiet", *arguments]).returncode:
        sys.exit(f"pip {command} failed")


if __name__ == "__main__":
    main()
