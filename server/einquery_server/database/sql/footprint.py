"""The memory that a statement's text and parameters take in DuckDB's parser and binder, which its limit leaves out.

The figures were measured on long VALUES lists, IN lists and list parameters.
"""

from __future__ import annotations

import re
from typing import Any

_WORD = re.compile(r"'[^']*'|[\w.]+")
_SHORT_TEXT = 2000  # characters, which take too little to count
_FEW_ITEMS = 16
_CHARACTER_BYTES = 24


def parsing_bytes(sql: str) -> int:
    return _text_bytes(sql, 1300)


def running_bytes(sql: str, params: Any) -> int:
    return _text_bytes(sql, 3400) + 130 * _count_values(params)


def planning_bytes(sql: str, params: Any) -> int:
    """For kernels, which takes the parse tree and the plan as JSON too."""
    return _text_bytes(sql, 9000) + 320 * _count_values(params)


def _text_bytes(sql: str, word_bytes: int) -> int:
    if len(sql) < _SHORT_TEXT:
        return 0
    return _CHARACTER_BYTES * len(sql) + word_bytes * sum(1 for _ in _WORD.finditer(sql))


def _count_values(value: Any) -> int:
    """The items of a long list are taken to be alike."""
    if isinstance(value, dict):
        return sum(map(_count_values, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_count_values, value)) if len(value) <= _FEW_ITEMS else len(value) * _count_values(value[0])
    return int(getattr(value, "size", 1))
