"""A file, recognised, read and uploaded."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import lzma
import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from einquery import names, sources
from einquery.errors import Error, reported
from einquery.loaders import arrow, cf, csv, netcdf, npy, npz, parquet, safetensors, zarr
from einquery.loaders.csv import CsvOptions
from einquery.parts import Part

if TYPE_CHECKING:
    from einquery.client import Client, Mode

_SUFFIXES = {
    "csv": (".csv", ".txt", ".dat"),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "npy": (".npy",),
    "npz": (".npz",),
    "netcdf": (".nc", ".nc4", ".cdf", ".netcdf"),
    "zarr": (".zarr",),
    "safetensors": (".safetensors",),
}
FORMATS = tuple(_SUFFIXES)
_MAGIC = {
    b"\x93NUMPY": "npy",
    b"PAR1": "parquet",
    b"PARE": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"CDF\x01": "netcdf",
    b"CDF\x02": "netcdf",
    b"CDF\x05": "netcdf",
    b"\x89HDF": "netcdf",
}
_COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ADVICE = {
    (".pkl", ".pickle", ".pt", ".pth", ".joblib"): "it is a pickle, which can run code; save it as .npy or safetensors",
    (".xlsx", ".xls", ".ods"): "it is a workbook; save the sheet as CSV",
}


@dataclass(frozen=True)
class Loaded:
    tables: tuple[str, ...]
    rows: int


def load(
    db: Client,
    path: str | os.PathLike[str],
    table: str | None = None,
    dims: Sequence[str] | None = None,
    mode: Mode = "create",
    *,
    format: str | None = None,
    select: Sequence[str] = (),
    group: str | None = None,
    keep_nan: bool = False,
    raw_times: bool = False,
    fill_as: cf.FillAs | None = None,
    ignore_valid_range: bool = False,
    csv_options: CsvOptions = CsvOptions(),  # noqa: B008, it is frozen
    note: Callable[[str], None] = warnings.warn,
) -> Loaded:
    """Store a file as a table, or as a schema of tables if it holds several: all of it, or nothing.

    `note` is told of whatever was assumed about the file, or passed over in it.
    """
    path, keys = Path(path).expanduser(), None if dims is None else tuple(dims)
    with reported(f"read {path}"), contextlib.ExitStack() as opened:
        if not path.exists():
            raise Error(f"there is no file {path}", "not_found")
        kind = format or _recognise(path)
        decoding = cf.Options(fill_as, ignore_valid_range, raw_times)
        _check_options(kind, select, group, decoding, csv_options)
        if kind in ("csv", "tsv"):
            file: IO[bytes] = opened.enter_context(_COMPRESSED.get(path.suffix.lower(), open)(path, "rb"))
            data: Any = csv.read(file, csv_options, tabs=kind == "tsv", note=note)
        elif kind == "parquet" and path.is_dir():
            data = parquet.read_folder(path, note)
        elif kind in ("parquet", "arrow"):
            data = (parquet if kind == "parquet" else arrow).read(opened.enter_context(path.open("rb")))
            names.columns(data.schema.names, note)  # as the server will name them
        elif kind == "npy":
            data = npy.read_mapped(path)
        elif kind in ("npz", "safetensors"):
            data = (npz if kind == "npz" else safetensors).read(path, select)
        else:
            data = (netcdf if kind == "netcdf" else zarr).read(path, select, group, decoding, note, opened)
        parts = _parts(data, keys, keep_nan, note)
        name = default_name(path) if table is None else table
        rows = db._upload(name, parts, mode)
    return Loaded(tuple(name if part.member is None else f"{name}.{part.member}" for part in parts), rows)


def _recognise(path: Path) -> str:
    """By its first bytes where the format has a signature, else by its name."""
    if path.is_dir():
        return "zarr" if any((path / name).exists() for name in ("zarr.json", ".zgroup", ".zarray")) else "parquet"
    if not path.is_file():
        raise Error(f"{path} is a pipe or a device; save the data to a file first")
    with path.open("rb") as file:
        head = file.read(8)
    if not head:
        raise Error(f"{path} is empty")
    compressed = path.suffix.lower() in _COMPRESSED
    suffix = (path.with_suffix("") if compressed else path).suffix.lower()
    kind = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None)
    kind = kind or next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)
    if kind is None:
        advice = next((text for suffixes, text in _ADVICE.items() if suffix in suffixes), None)
        raise Error(f"cannot read {path}: {advice or 'its name does not say its format; give --format'}")
    if compressed and kind not in ("csv", "tsv"):
        raise Error(f"cannot read {path}: only CSV and TSV are read compressed; decompress it first")
    return kind


def _check_options(
    kind: str, select: Sequence[str], group: str | None, decoding: cf.Options, options: CsvOptions
) -> None:
    if kind not in FORMATS:
        raise Error(f"the format {kind!r} is not one of {', '.join(FORMATS)}")
    for given, name, kinds in (
        (select, "--select applies", ("npz", "safetensors", "netcdf", "zarr")),
        (
            group is not None or decoding != cf.Options(),
            "--group and the options for decoding apply",
            ("netcdf", "zarr"),
        ),
        (options != CsvOptions(), "the options for text files apply", ("csv", "tsv")),
    ):
        if given and kind not in kinds:
            raise Error(f"{name} only to {', '.join(kinds)}, and this is {kind}")


def _parts(data: Any, dims: tuple[str, ...] | None, keep_nan: bool, note: names.Note) -> list[Part]:
    if not isinstance(data, dict):
        return sources.tables(data, dims, keep_nan, note)
    parts = []
    for (name, array), member in zip(data.items(), names.distinct(list(data), note, "tables"), strict=True):
        try:
            (part,) = sources.tables(array, dims, keep_nan)
        except Error as error:
            raise Error(f"the array {name!r}: {error}; --select picks the arrays to load", error.code) from None
        parts.append(replace(part, member=member if len(data) > 1 else None))
    return parts


def default_name(path: Path) -> str:
    """A name that SQL needs no quotes for, unless it is a keyword."""
    path = Path(os.path.abspath(path))
    stem = (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).stem
    name = re.sub(r"\W+", "_", stem).strip("_") or "data"
    return f"t_{name}" if name[0].isdigit() else name
