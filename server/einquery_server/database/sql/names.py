"""Names and text, as they are written in SQL."""

from __future__ import annotations

import string
from dataclasses import dataclass

PRIVATE_SCHEMA = "_einquery"
BACKUP_CATALOG = "_einquery_backup"

Key = tuple[str, str]  # an object's schema and name, folded

_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def fold(identifier: str) -> str:
    """The form in which DuckDB compares names: it ignores case in ASCII only."""
    return identifier.lower() if identifier.isascii() else identifier.translate(_LOWER)


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def quote(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def literal(text: str) -> str:
    if "\0" in text:
        return "(" + " || chr(0) || ".join(map(literal, text.split("\0"))) + ")"
    return "'" + text.replace("'", "''") + "'"


@dataclass(frozen=True)
class TableName:
    """A table or a view, as the catalogue spells it."""

    catalog: str
    schema: str
    name: str

    @property
    def sql(self) -> str:
        return f"{quote(self.catalog)}.{quote(self.schema)}.{quote(self.name)}"

    @property
    def key(self) -> Key:
        return fold(self.schema), fold(self.name)

    @property
    def temporary(self) -> bool:
        return self.catalog == "temp"

    def __str__(self) -> str:
        return self.name if self.schema == "main" else f"{self.schema}.{self.name}"
