"""NetCDF 4. The HDF5 library serves one thread at a time, so it only finds chunks, and they are decoded outside it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from einquery.errors import Error
from einquery.loaders import netcdf as loader
from einquery.loaders.stored import Stored
from einquery.names import Note
from einquery.variables import Block, Dataset, Variable
from einquery_server.archives.attachment import Source
from einquery_server.archives.chunking import Chunking, even_edges
from einquery_server.archives.files import Files, Stamp
from einquery_server.archives.runs import Runs

Read = Callable[[Block], np.ndarray]

# HDF5's numbers for its filters, and numcodecs's names.
_CODECS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 307: "bz2", 32001: "blosc", 32015: "zstd"}
_RENAMED = "_nc4_non_coord_"  # before the name of a variable that has a dimension's name, and is not its labels
_TEXT_CELLS = 1 << 16


class Hdf5File:
    """It is open only while it is read from, since a glob may match thousands."""

    def __init__(self, files: Files, path: str, stamp: Stamp, opener: Callable[[], IO[bytes]]) -> None:
        self.files, self.path, self.stamp, self._opener = files, path, stamp, opener
        self._thread = threading.local()

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        import h5py

        if (held := getattr(self._thread, "file", None)) is not None:
            yield held
            return
        with self._opener() as stream, h5py.File(stream, "r") as file:
            _refuse_references(file)
            self._thread.file = file
            try:
                yield file
            finally:
                self._thread.file = None

    def dataset(self, source: Source, note: Note) -> Dataset:
        import h5netcdf.legacyapi

        with self.opened() as file, h5netcdf.legacyapi.Dataset(file, "r", phony_dims="sort") as root:
            return loader.dataset(root, functools.partial(self._stored, file), (), source.group, source.options, note)

    def _stored(self, file: Any, variable: Any) -> Stored:
        from h5netcdf.legacyapi import default_fillvals

        group, _, own = variable.name.rpartition("/")
        held, shape = file[name if (name := f"{group}/{_RENAMED}{own}") in file else variable.name], variable.shape
        dtype = held.dtype if held.dtype.kind == "O" else np.dtype(held.dtype.str)
        read: Read = functools.partial(self._read_in_library, held.name)
        chunks = held.chunks or (*(1 for _ in shape[1:]), _TEXT_CELLS)[: len(shape)]
        if dtype.kind in "iufS" and held.chunks is None and (start := held.id.get_offset()) is not None:
            runs = Runs(self.files, self.path, self.stamp, start, shape, dtype)
            read, chunks = runs.read, runs.chunks
        elif dtype.kind in "iufS" and held.chunks and _filters(held).keys() <= _CODECS.keys():
            read = _Chunks(self, held, dtype).read
        if held.shape != shape:
            read = functools.partial(_padded, read, held.shape, dtype, "" if dtype.kind == "O" else held.fillvalue)
        chunking = Chunking(even_edges(shape, chunks), lambda _: [self.path])
        attrs = {key: _as_netcdf4(key, value) for key, value in loader.attrs_of(variable).items()}
        raw = Variable(variable.dimensions, shape, dtype, read, attrs, chunks, source=chunking)
        return Stored(raw, loader.default_fill(dtype, default_fillvals))

    def _read_in_library(self, name: str, block: Block) -> np.ndarray:
        import h5py

        with self.opened() as file:
            held = file[name]
            is_text = held.dtype.kind == "O" and h5py.check_string_dtype(held.dtype)
            return np.asarray((held.asstr() if is_text else held)[block], held.dtype)


def _padded(read: Read, written: tuple[int, ...], dtype: np.dtype, fill: Any, block: Block) -> np.ndarray:
    """A variable can be shorter than an unlimited dimension, which another has made longer."""
    cells = np.full([span.stop - span.start for span in block], fill, dtype)
    inside = tuple(slice(span.start, min(span.stop, extent)) for span, extent in zip(block, written, strict=True))
    if all(span.start < span.stop for span in inside):
        cells[tuple(slice(span.stop - span.start) for span in inside)] = read(inside)
    return cells


class _Chunks:
    def __init__(self, file: Hdf5File, held: Any, dtype: np.dtype) -> None:
        import numcodecs

        self._file, self._name, self._dtype = file, held.name, dtype
        self._sizes, self._fill = held.chunks, held.fillvalue
        self._codecs = [
            numcodecs.get_codec({"id": _CODECS[number], **({"elementsize": dtype.itemsize} if number == 2 else {})})
            for number in _filters(held)
        ]
        self._places: dict[tuple[int, ...], tuple[int, int, int]] | None = None
        self._lock = threading.Lock()

    def read(self, block: Block) -> np.ndarray:
        places, file, sizes = self._found(), self._file, np.array(self._sizes)
        low, high = np.array([(span.start, span.stop) for span in block]).T
        cells = np.full(high - low, self._fill, self._dtype)
        corners = [tuple((low // sizes + at) * sizes) for at in np.ndindex(*(-(-high // sizes) - low // sizes))]
        corners = [corner for corner in corners if corner in places]
        stored = file.files.spans(file.path, [places[corner][:2] for corner in corners], file.stamp)
        for corner, encoded in zip(corners, stored, strict=True):
            first, last = np.maximum(low, corner), np.minimum(high, corner + sizes)
            chunk = self._decoded(encoded, places[corner][2])
            cells[tuple(map(slice, first - low, last - low))] = chunk[tuple(map(slice, first - corner, last - corner))]
        return cells

    def _decoded(self, encoded: Any, skipped: int) -> np.ndarray:
        for number, codec in reversed(list(enumerate(self._codecs))):
            encoded = encoded if skipped >> number & 1 else codec.decode(encoded)
        return np.frombuffer(encoded, self._dtype).reshape(self._sizes)

    def _found(self) -> dict[tuple[int, ...], tuple[int, int, int]]:
        """By each chunk's first cell: its first byte, its end, and the filters that were skipped for it."""
        with self._lock:
            if self._places is None:
                found: list[Any] = []
                with self._file.opened() as file:
                    file[self._name].id.chunk_iter(found.append)
                self._places = {c.chunk_offset: (c.byte_offset, c.byte_offset + c.size, c.filter_mask) for c in found}
            return self._places


def _filters(held: Any) -> dict[int, None]:
    properties = held.id.get_create_plist()
    return {properties.get_filter(n)[0]: None for n in range(properties.get_nfilters())}


def _as_netcdf4(name: str, value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) and name != "_FillValue" else value


def _refuse_references(file: Any) -> None:
    """HDF5 would follow them to any file of the server's."""
    import h5py

    links: list[tuple[str, Any]] = []
    file.visititems_links(lambda *link: links.append(link))
    for name, link in links:
        held = file[name] if isinstance(link, h5py.HardLink) else None
        is_elsewhere = isinstance(held, h5py.Dataset) and (held.is_virtual or held.external)
        if is_elsewhere or isinstance(link, h5py.ExternalLink):
            raise Error(f"{name!r} refers to another file, which is never followed", "forbidden", 403)
