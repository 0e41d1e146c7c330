"""SQL types."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_INTEGERS = {
    "TINYINT": "int8",
    "SMALLINT": "int16",
    "INTEGER": "int32",
    "BIGINT": "int64",
    "UTINYINT": "uint8",
    "USMALLINT": "uint16",
    "UINTEGER": "uint32",
    "UBIGINT": "uint64",
}
_DTYPES = {
    **_INTEGERS,
    "BOOLEAN": "bool",
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "HUGEINT": "int64",
    "DECIMAL": "int64",
}
_COMPLEX = {'STRUCT("re" FLOAT, "im" FLOAT)': "complex64", 'STRUCT("re" DOUBLE, "im" DOUBLE)': "complex128"}


@dataclass(frozen=True)
class SqlType:
    id: str
    sql: str
    width: int = 0
    scale: int = 0
    collation: str = ""
    fields: tuple[str, ...] = ()  # a struct's, quoted
    portable: bool = True  # its values come back unchanged from a trip through Arrow and a cast
    element: SqlType | None = None  # of a LIST or an ARRAY
    length: int | None = None  # of an ARRAY

    def listed(self, length: int | None = None) -> SqlType:
        """The type of a LIST of these, or of an ARRAY of this length."""
        kind, portable = "LIST" if length is None else "ARRAY", self.portable and self.id != "INTERVAL"
        return SqlType(kind, f"{self.sql}[{length or ''}]", portable=portable, element=self, length=length)

    @classmethod
    def named(cls, name: str) -> SqlType:
        return cls(name, name)

    @classmethod
    def of(cls, dtype: np.dtype) -> SqlType:
        """The type in which SQL shows cells of a NumPy type."""
        return cls.named(next((name for name, held in _DTYPES.items() if held == dtype.name), "FLOAT"))

    @property
    def is_float(self) -> bool:
        return self.id in ("FLOAT", "DOUBLE")

    @property
    def is_integer(self) -> bool:
        return self.id in _INTEGERS or self.id == "HUGEINT"

    @property
    def is_exact(self) -> bool:
        return self.is_integer or self.id in ("DECIMAL", "BOOLEAN")

    @property
    def is_numeric(self) -> bool:
        return self.is_float or self.is_exact

    @property
    def innermost(self) -> SqlType:
        """The type itself, or that of the values in its lists, however those are nested."""
        return self if self.element is None else self.element.innermost

    @property
    def is_vector(self) -> bool:
        """Whether it is a LIST or an ARRAY of floats, or of integers of up to 64 bits."""
        return self.element is not None and (self.element.is_float or self.element.id in _INTEGERS)

    @property
    def is_complex(self) -> bool:
        """Whether it is the STRUCT that stands for a complex number."""
        return self.sql in _COMPLEX

    @property
    def dtype(self) -> np.dtype:
        """What holds a numeric or complex type's cells. Decimals are held unscaled."""
        return np.dtype(_COMPLEX.get(self.sql) or _DTYPES[self.id])

    @property
    def range(self) -> tuple[int, int]:
        """The least and the greatest value of an exact type, unscaled."""
        if self.id == "BOOLEAN":
            return 0, 1
        if self.id in _INTEGERS:
            return int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max)
        limit = 10**self.width - 1 if self.id == "DECIMAL" else 2**127 - 1
        return -limit, limit


BOOLEAN, BIGINT, DOUBLE = (SqlType.named(name) for name in ("BOOLEAN", "BIGINT", "DOUBLE"))
