"""Thrift's compact encoding, as far as is needed to find sizes in Parquet's footer and page headers.

pyarrow does not show page headers, and its view of a column chunk aborts the process if that is encrypted or damaged.
"""

from __future__ import annotations

from typing import IO, Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_MAX_DEPTH = 32


def read_struct(file: IO[bytes], depth: int = 0) -> dict[int, Any]:
    """The fields, by number. Only integers, truth values, lists and structs are kept."""
    fields, number = {}, 0
    while header := _byte(file):
        number = number + (header >> 4) if header >> 4 else _signed(file)
        kind = header & 15
        fields[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else _value(file, kind, depth + 1)
    return fields


def read_unsigned(file: IO[bytes]) -> int:
    """An integer of seven bits a byte, least significant first."""
    value = 0
    for shift in range(0, 70, 7):
        byte = _byte(file)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("an integer in its metadata has no end")


def _value(file: IO[bytes], kind: int, depth: int) -> Any:
    if kind in (_I16, _I32, _I64):
        return _signed(file)
    if kind in (_TRUE, _FALSE, _BYTE):
        return _byte(file)
    if kind in (_DOUBLE, _BINARY):
        file.seek(8 if kind == _DOUBLE else read_unsigned(file) & 0xFFFFFFFF, 1)
        return None
    if depth > _MAX_DEPTH or kind not in (_LIST, _SET, _STRUCT):  # Parquet has no maps
        raise ValueError("its metadata is damaged")
    if kind == _STRUCT:
        return read_struct(file, depth)
    header = _byte(file)
    count = read_unsigned(file) if header >> 4 == 15 else header >> 4
    if count > 1 << 20:  # as pyarrow has it
        raise ValueError("its metadata is damaged")
    return [_value(file, header & 15, depth + 1) for _ in range(count)]


def _signed(file: IO[bytes]) -> int:
    value = read_unsigned(file)
    return (value >> 1) ^ -(value & 1)


def _byte(file: IO[bytes]) -> int:
    if not (byte := file.read(1)):
        raise ValueError("it ends in the middle of its metadata")
    return byte[0]
