"""A store's tables: those that loading it would give, with their labels in memory and their values left in chunks."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from einquery import arrays, datasets, names, wire
from einquery.errors import Error
from einquery.plain import plain_column, plain_schema
from einquery.variables import Block, Dataset
from einquery_server.archives import netcdf, zarr
from einquery_server.archives.attachment import Source
from einquery_server.archives.failures import naming
from einquery_server.archives.files import Files, Watch

Place = tuple[int, ...]  # of a chunk, in its column's grid of chunks

LARGEST_INTEGER = 2**53  # that kernels are given, since they get integers as floats
_NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_PATHS_KEPT = 1024
_numbers = itertools.count()


class Archive:
    """One state of a store's metadata and coordinates."""

    def __init__(self, source: Source, files: Files, most_labels: int) -> None:
        self.source, self.watch = source, Watch(files)
        self.notes: list[str] = []
        with naming(source.location):
            found = None if source.location.endswith(_NETCDF_SUFFIXES) else zarr.read(self.watch, source, self._note)
            found = found or netcdf.read(self.watch, source, self._note)
            several = found if isinstance(found, dict) else {"": found}
            members = names.distinct(list(several), self._note, "tables")
            self.tables = [
                AttachedTable(self, table, member if len(several) > 1 else table.member)
                for member, dataset in zip(members, several.values(), strict=True)
                for table in datasets.arrange(_checked(dataset, most_labels), None, False, self._note)
            ]
        self.watch.is_opening = False

    def _note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)


def _checked(dataset: Dataset, most_labels: int) -> Dataset:
    for name, variable in dataset.variables.items():
        if max(variable.shape, default=0) > most_labels or variable.size >= 2**63:
            raise Error(f"the labels of {name!r}, of shape {variable.shape}, would not fit in memory", "too_large", 413)
    return dataset


class AttachedTable:
    """Each cell of the grid is a row."""

    def __init__(self, archive: Archive, table: datasets.Table, member: str | None) -> None:
        self.source, self.member, self.has_calendar = archive.source, member, table.has_calendar
        self.dims, self.shape = table.dims, table.shape
        self.schema = plain_schema(table.schema)  # with the attributes, as an upload has them
        self.labels = dict(zip(self.dims, map(plain_column, self.dims, table.labels), strict=True))
        self.positional: dict[str, int] = json.loads(table.schema.metadata[wire.POSITIONAL])
        self.columns = {
            name: ChunkedColumn(archive.watch.files, name, column, table.schema.field(name).type, self.dims)
            for name, column in table.values.items()
        }

    @property
    def rows(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal, on any machine, for tables with the same labels."""
        batches = (pa.record_batch([labels], [dim]).serialize() for dim, labels in self.labels.items())
        return hashlib.sha256(b"".join(batches)).digest()


class ChunkedColumn:
    """A value column. It has its variable's dimensions, in their order. A coordinate may lack some of the table's."""

    def __init__(
        self, files: Files, name: str, column: datasets.Column, kind: pa.DataType, dims: tuple[str, ...]
    ) -> None:
        self.files, self.name, self.number = files, name, next(_numbers)
        self._column, self._kind, self._variable = column, kind, column.variable
        self.axes = tuple(map(dims.index, self._variable.dims))
        self.shape = self._variable.shape
        self.edges: tuple[np.ndarray, ...] = self._variable.source.edges[: len(self.shape)]
        self.chunk_shape = tuple(int(np.diff(edges).max(initial=1)) for edges in self.edges)
        self.dtype = self._variable.dtype
        self.is_number = arrays.is_number(self.dtype)
        self.paths = lru_cache(_PATHS_KEPT)(self._paths)  # every query asks again, for each chunk that it reads

    @property
    def float_dtype(self) -> np.dtype:
        """What kernels read a column of numbers as. NaN stands for NULL."""
        return np.promote_types(self.dtype, np.float16 if self.dtype.kind == "f" else np.float32)

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * (self.float_dtype.itemsize if self.is_number else 64)

    def places(self, dim: int, positions: Any) -> Any:
        """The chunks that positions along a dimension lie in."""
        return np.searchsorted(self.edges[dim], positions, "right") - 1

    def block(self, place: Place) -> Block:
        return tuple(slice(int(edges[at]), int(edges[at + 1])) for edges, at in zip(self.edges, place, strict=True))

    def _paths(self, place: Place) -> list[str]:
        return list(self._variable.source.paths(self.block(place)))

    def describe(self, place: Place) -> str:
        cells = ", ".join(f"{span.start}:{span.stop}" for span in self.block(place))
        return f"the chunk [{cells}] of {self.name!r} in {self.paths(place)[0]}"

    def values(self, place: Place) -> np.ndarray:
        """Masked where they are missing."""
        return self._variable.read(self.block(place))

    def floats(self, place: Place) -> np.ndarray | None:
        """None if an integer is too large. A short chunk is padded, so that all have the same strides."""
        values = self.values(place)
        if self.dtype.kind in "iu" and self.dtype.itemsize == 8:
            present = np.ma.compressed(values)
            if max(int(present.max(initial=0)), -int(present.min(initial=0))) > LARGEST_INTEGER:
                return None
        cells = np.ma.filled(values.astype(self.float_dtype, copy=False), np.nan)
        padding = [
            (0, (size - own) * bool(n)) for n, (size, own) in enumerate(zip(self.chunk_shape, cells.shape, strict=True))
        ]
        return np.asarray(np.pad(cells, padding) if any(map(any, padding)) else cells, order="C")

    def to_arrow(self, values: np.ndarray) -> pa.Array:
        """Flat values or floats, as a loaded table holds them."""
        return plain_column(self.name, self._column.convert(values, nan_as_null=True).cast(self._kind))
