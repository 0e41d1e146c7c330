"""Reads just enough of DuckDB's write-ahead log to tell where its replay stops, and what lies beyond.

A log is a header and then entries, each after its length and checksum. An entry begins with the bytes 64 00
and ends with FF FF, and every commit ends in the same short entry.
"""

from __future__ import annotations

import mmap
import re
from dataclasses import dataclass

Log = bytes | mmap.mmap

_NUMBER = rb"[\x80-\xff]*[\x00-\x7f]"
_HEADER = re.compile(rb"d\x00be\x00\x02(?:f\x00\x10(?:%b){16}g\x00%b)?\xff\xff" % (_NUMBER, _NUMBER))
_LONGEST_HEADER = 56
PREFIX_BYTES = 16  # an entry's length and checksum
_COMMIT = bytes.fromhex("0500000000000000 e7fe7d722fed3d5e 640064ffff")
_COMMIT_EVEN_IF_DAMAGED = re.compile(  # in one of its three parts
    rb"%b.{8}%b|%b.{5}" % (re.escape(_COMMIT[:8]), re.escape(_COMMIT[16:]), re.escape(_COMMIT[8:16])), re.DOTALL
)
# An entry that drops a table, or names the one that the next entries write: as a path, or as a schema and a name.
_TABLE_ENTRY = re.compile(rb"d\x00[\x02\x19](?:g\x00d\x00[\x02-\x09]|e\x00)(.{4,400}?)\xff\xff", re.DOTALL)


@dataclass(frozen=True)
class Remainder:
    """The part of a log that follows its last intact commit."""

    offset: int
    commits: int  # those whose end can be seen in it
    tables: frozenset[str]  # those that it is seen to write or drop
    unfinished: bool  # it is just the beginning of one commit, as a kill leaves it


def remainder(log: Log, fault: int | None = None) -> Remainder:
    """`fault` is where an entry starts that is known to be bad, though it may look right."""
    offset, cut_short = 0, len(log) < _LONGEST_HEADER and b"d\x00b".startswith(log[:3])
    if header := _HEADER.match(log):
        start = header.end()
        while (end := start + PREFIX_BYTES + int.from_bytes(log[start : start + 8], "little")) <= len(log):
            if start == fault or end < start + len(_COMMIT) or log[end - 2 : end] != b"\xff\xff":
                break
            if end - start == len(_COMMIT) and log[start:end] == _COMMIT:
                offset = end
            start = end
        cut_short = end > len(log) and b"d\x00".startswith(log[start + PREFIX_BYTES : start + PREFIX_BYTES + 2])
    commits, tables = contents(log, offset)
    return Remainder(offset, commits, tables, cut_short and not commits)


def contents(log: Log, offset: int = 0) -> tuple[int, frozenset[str]]:
    """The number of commits from an offset on, and their tables. They are found by sight, so damage hides few."""
    commits = sum(1 for _ in _COMMIT_EVEN_IF_DAMAGED.finditer(log, offset))
    names = (_name(entry[1]) for entry in _TABLE_ENTRY.finditer(log, offset))
    return commits, frozenset(filter(None, names))


def _name(fields: bytes) -> str | None:
    """From strings that each follow their length. None if they are no such thing: rows can look like an entry too."""
    parts = []
    while fields := fields.removeprefix(b"f\x00"):
        size, fields = fields[0], fields[1:]
        if not 0 < size <= len(fields):
            return None
        parts.append(fields[:size].decode(errors="replace"))
        fields = fields[size:]
    name = ".".join(parts)
    return name.removeprefix("main.") if len(parts) > 1 and name.isprintable() else None
