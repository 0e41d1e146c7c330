"""The variables of a NetCDF file, or of the files that a glob matches."""

from __future__ import annotations

import functools
import io
from dataclasses import replace
from typing import IO, Any

from cachetools import LRUCache

from einquery.errors import Error
from einquery.loaders import choose, stored
from einquery.loaders import netcdf as loader
from einquery.names import Note
from einquery.variables import Dataset, Variable
from einquery_server.archives.attachment import Source
from einquery_server.archives.chunking import Chunking, even_edges
from einquery_server.archives.classic import Header
from einquery_server.archives.combine import combine
from einquery_server.archives.failures import naming
from einquery_server.archives.files import Files, Stamp, Watch
from einquery_server.archives.hdf5 import Hdf5File
from einquery_server.archives.runs import Runs

_PAGE_BYTES, _PAGES_KEPT = 32 << 10, 256
_FARTHEST = 1 << 62


def read(watch: Watch, source: Source, note: Note) -> Dataset:
    paths = watch.matches[source.location] = watch.files.matching(source.location)
    stamps = watch.note(paths)
    if not paths or any(stamp.version is None for stamp in stamps):
        raise Error("there is no Zarr store or NetCDF file there", "not_found", 404)
    found = {}
    for path, stamp in zip(paths, stamps, strict=True):
        with naming(path):
            found[path] = _dataset(watch.files, path, stamp, source, note)
    return combine(found)


def _dataset(files: Files, path: str, stamp: Stamp, source: Source, note: Note) -> Dataset:
    opener = functools.partial(_open, files, path, stamp)
    with opener() as stream:
        start = stream.read(4)
        if start in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
            stream.seek(0)
            return _classic(Header(stream), functools.partial(Runs, files, path, stamp), source, note)
    if start != b"\x89HDF":
        raise Error("it is neither a Zarr store nor a NetCDF file")
    file = Hdf5File(files, path, stamp, opener)
    with file.opened():
        return _with_labels(file.dataset(source, note))


def _classic(header: Header, runs_at: functools.partial[Runs], source: Source, note: Note) -> Dataset:
    from h5netcdf.legacyapi import default_fillvals

    choose.group(["/"] * any(entry.dims != (entry.name,) for entry in header.variables), source.group)
    held = {}
    for name, dims, shape, attrs, dtype, start, is_record in header.variables:
        runs = runs_at(start, shape, dtype, header.record_bytes if is_record else None)
        chunking = Chunking(even_edges(shape, runs.chunks), lambda _, path=runs.path: [path])  # type: ignore[misc]
        raw = Variable(dims, shape, dtype, runs.read, attrs, runs.chunks, source=chunking)
        held[name] = stored.Stored(raw, loader.default_fill(dtype, default_fillvals))
    return _with_labels(stored.dataset(held, header.attrs, (), source.options, note))


def _with_labels(dataset: Dataset) -> Dataset:
    """Its axes' labels are read once, while the file is open."""
    axes = {n: replace(v, read=v.whole().__getitem__) for n, v in dataset.variables.items() if v.dims == (n,)}
    return replace(dataset, variables=dataset.variables | axes)


def _open(files: Files, path: str, stamp: Stamp) -> IO[bytes]:
    return io.BufferedReader(_Pages(files, path, stamp), 512)


class _Pages(io.RawIOBase):
    """A file for a library that makes many small reads. A remote one's length is not known, so it seems endless."""

    def __init__(self, files: Files, path: str, stamp: Stamp) -> None:
        self._read = functools.partial(files.spans, path, stamp=stamp)
        self._pages: LRUCache[int, bytes] = LRUCache(_PAGES_KEPT)
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, _FARTHEST)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        number, skipped = divmod(self._at, _PAGE_BYTES)
        if len(buffer) > _PAGE_BYTES:
            (found,) = self._read([(self._at, self._at + len(buffer))])
        else:
            if number not in self._pages:
                (self._pages[number],) = self._read([(number * _PAGE_BYTES, (number + 1) * _PAGE_BYTES)])
            found = self._pages[number][skipped : skipped + len(buffer)]
        buffer[: len(found)] = found
        self._at += len(found)
        return len(found)
