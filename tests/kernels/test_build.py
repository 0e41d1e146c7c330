"""Kernels compile, are cached and are found again, all with no GPU."""

import dataclasses
import shutil
import subprocess
import sys

import pytest

from einquery_kernels.backend import DeviceUnavailable
from einquery_kernels.cuda import build, catalogue, loader, store
from einquery_kernels.cuda.loader import KernelPool
from einquery_kernels.ops.contract import direct

needs_compiler = pytest.mark.skipif(store.installed_version() is None, reason=build.NO_COMPILER)


@needs_compiler
@pytest.mark.parametrize("arch", catalogue.ARCHITECTURES)
def test_families_compile(arch):
    """One variant of each family for Hopper, and of the general contraction elsewhere. `kernels build` does all."""
    first = {variant.source: variant for variant in reversed(catalogue.variants(arch))}
    sample = list(first.values()) if arch == "sm_90a" else [first["contract.cute.tiled"]]
    for variant, path in zip(sample, build.build(sample, arch), strict=True):
        assert variant.name.encode() in path.read_bytes()


@pytest.mark.parametrize("arch", catalogue.ARCHITECTURES)
def test_names_are_unique_identifiers(arch):
    names = [variant.name for variant in catalogue.variants(arch)]
    assert len(set(names)) == len(names)
    assert all(name.isidentifier() for name in names)


def test_the_backend_imports_neither_the_compiler_nor_the_driver():
    code = (
        "import sys; from einquery_kernels.cuda import catalogue; catalogue.variants('sm_90a');"
        "print([m for m in sys.modules if m.startswith(('cutlass', 'cuda.bindings')) or 'cute' in m.split('.')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_an_edit_changes_the_keys_of_the_families_that_use_the_file(tmp_path, monkeypatch):
    shutil.copytree(store._PACKAGE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(store, "_PACKAGE", tmp_path)

    def changed_by(name):
        before = {source: store.source_digest.__wrapped__(f"contract.cute.{source}") for source in ("tiled", "direct")}
        with next(tmp_path.glob(f"**/cute/{name}")).open("a") as file:
            file.write("\n")
        return {
            source for source in before if store.source_digest.__wrapped__(f"contract.cute.{source}") != before[source]
        }

    assert changed_by("direct.py") == {"direct"}
    assert changed_by("warp_products.py") == {"tiled"}
    assert changed_by("einfold.py") == changed_by("compiler.py") == {"tiled", "direct"}


def test_the_key_covers_options_architecture_and_compiler(tmp_path):
    variant = direct.VARIANTS[0]
    other = dataclasses.replace(variant, options={**variant.options, "accumulator": "f32"})
    builds = [(variant, "sm_90a", "1"), (other, "sm_90a", "1"), (variant, "sm_80", "1"), (variant, "sm_90a", "2")]
    assert len({store.object_path(tmp_path, *described).name for described in builds}) == len(builds)


@needs_compiler
def test_a_kernel_folder_serves_with_no_compiler(tmp_path, monkeypatch):
    present, missing = direct.VARIANTS[:2]
    build.export([present], "sm_90a", tmp_path / "kernels")
    monkeypatch.setattr(store, "installed_version", lambda: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    monkeypatch.setattr(loader, "Kernel", lambda runtime, variant, blob: blob)  # loading itself needs a driver
    monkeypatch.setattr(catalogue, "variants", lambda arch: [present])
    pool = KernelPool("sm_90a", tmp_path / "kernels")
    assert present.name.encode() in pool.get(present)
    assert pool.loaded() == (present.name,)
    (stored,) = (tmp_path / "kernels" / "sm_90a").iterdir()
    whole = stored.read_bytes()
    for damaged in b"", whole[:-1]:
        stored.write_bytes(damaged)
        with pytest.raises(DeviceUnavailable, match=f"lacks the kernel {present.name} for sm_90a"):
            KernelPool("sm_90a", tmp_path / "kernels")
    stored.write_bytes(whole)
    monkeypatch.setattr(catalogue, "variants", lambda arch: [present, missing])
    with pytest.raises(DeviceUnavailable, match=f"lacks the kernel {missing.name} for sm_90a"):
        KernelPool("sm_90a", tmp_path / "kernels")
    with pytest.raises(DeviceUnavailable, match="--arch sm_80"):
        KernelPool("sm_80", tmp_path / "kernels")
    with pytest.raises(DeviceUnavailable, match="holds no kernels"):
        KernelPool("sm_90a", tmp_path)
    with pytest.raises(DeviceUnavailable, match="not installed"):
        KernelPool("sm_90a", None)


@needs_compiler
def test_a_warm_cache_starts_no_compiler(monkeypatch):
    paths = build.build(direct.VARIANTS[:1], "sm_90a")
    monkeypatch.setattr(subprocess, "run", None)
    assert build.build(direct.VARIANTS[:1], "sm_90a") == paths


@needs_compiler
def test_a_refused_variant_is_named_with_the_cause():
    broken = dataclasses.replace(direct.VARIANTS[0], name="broken", options={"colour": 1})
    with pytest.raises(build.BuildError, match=r"(?s)could not compile broken.*colour"):
        build.build([broken], "sm_90a")


def test_an_unknown_architecture_is_refused():
    with pytest.raises(build.BuildError, match="sm_90a"):
        build.build_all("../hopper")
