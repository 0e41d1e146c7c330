"""NetCDF 3. Its libraries read only from a disk or from a whole copy in memory, so its header is read here."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from einquery_server.archives.files import Unreadable

T = TypeVar("T")
_TYPES = dict(enumerate(("i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"), 1))
_LONGEST_FIELD = 64 << 20


class Entry(NamedTuple):
    """A variable."""

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attrs: dict[str, Any]
    dtype: np.dtype
    start: int
    is_record: bool  # its first dimension is the unlimited one, along which all such variables take turns


class Header:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._version = self._bytes(4)[3]
        self._records = self._count()
        if self._records == 256**self._count_bytes - 1:
            raise Unreadable("it was written as a stream, and does not say how many records it has")
        self._dims = self._list(lambda: (self._name(), self._count()))
        self.attrs = dict(self._list(self._attribute))
        self.variables = self._list(self._variable)
        sizes = [math.prod(v.shape[1:]) * v.dtype.itemsize for v in self.variables if v.is_record]
        self.record_bytes = sizes[0] if len(sizes) == 1 else sum(size + -size % 4 for size in sizes)

    @property
    def _count_bytes(self) -> int:
        return 8 if self._version == 5 else 4

    def _bytes(self, size: int) -> bytes:
        padded = size + -size % 4
        if size > _LONGEST_FIELD or len(found := self._file.read(padded)) < padded:
            raise Unreadable("its header is damaged or cut off")
        return found[:size]

    def _number(self, size: int) -> int:
        return int.from_bytes(self._bytes(size))

    def _count(self) -> int:
        return self._number(self._count_bytes)

    def _name(self) -> str:
        return self._bytes(self._count()).decode()

    def _list(self, item: Callable[[], T]) -> list[T]:
        self._number(4)  # says what kind of list it is
        return [item() for _ in range(self._count())]

    def _attribute(self) -> tuple[str, Any]:
        """As the netCDF4 library gives it."""
        name, dtype = self._name(), np.dtype(_TYPES[self._number(4)])
        held = self._bytes(self._count() * dtype.itemsize)
        if dtype.kind == "S":
            return name, held if name == "_FillValue" else held.decode(errors="replace").replace("\0", "")
        values = np.frombuffer(held, dtype).astype(dtype.newbyteorder("="))
        return name, values[0] if len(values) == 1 else values

    def _variable(self) -> Entry:
        name, dims = self._name(), [self._dims[self._count()] for _ in range(self._count())]
        attrs, dtype = dict(self._list(self._attribute)), np.dtype(_TYPES[self._number(4)])
        self._count()  # its size, which is wrong for a large variable
        start = self._number(4 if self._version == 1 else 8)
        shape = tuple(extent or self._records for _, extent in dims)
        return Entry(name, tuple(dim for dim, _ in dims), shape, attrs, dtype, start, bool(dims) and not dims[0][1])
