"""How a table's later versions follow from its earlier ones, so that a copy of it need not be read again.

A row is known by its number in the order of a scan. Unlike its `rowid`, that survives a checkpoint. DuckDB adds rows
only at the end, so an append needs no record: whatever follows the rows that are left of an earlier version is new.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

MOST_BYTES = 32 << 20  # of one table's edits
_MOST_EDITS = 1024


@dataclass(frozen=True)
class Edit:
    """One statement's deletion of some rows, or its update of them in place."""

    rows: np.ndarray  # their numbers just before it, ascending
    assigned: frozenset[str] = frozenset()  # folded; none for a deletion
    values: pa.Table | None = None  # of the assigned columns that were resident

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + (0 if self.values is None else self.values.get_total_buffer_size())


@dataclass(frozen=True)
class Edits:
    """What one transaction did to a table, other than append to it."""

    version: int  # the one that it began from
    edits: tuple[Edit, ...] = ()
    needed_from: int | None = 0  # the oldest version that is resident. None if none was, and so nothing was recorded

    @property
    def nbytes(self) -> int:
        return sum(edit.nbytes for edit in self.edits)

    @property
    def takes_more(self) -> bool:
        return self.needed_from is not None and len(self.edits) < _MOST_EDITS and self.nbytes < MOST_BYTES


@dataclass
class Lineage:
    origin: int  # the table has had only appends and small edits since this version
    since: int  # and they are known since this one
    commits: tuple[Edits, ...] = ()

    def between(self, earlier: int, later: int) -> list[Edit]:
        return [edit for commit in self.commits if earlier <= commit.version < later for edit in commit.edits]

    def after(self, commit: Edits, version: int) -> Lineage:
        """Once a transaction has made this version."""
        if commit.needed_from is None:
            return Lineage(self.origin, version)
        if not commit.edits:
            return self
        since = max(self.since, commit.needed_from)
        kept = tuple(each for each in (*self.commits, commit) if each.version >= since)
        fits = len(kept) <= _MOST_EDITS and sum(each.nbytes for each in kept) <= MOST_BYTES
        return Lineage(self.origin, since, kept) if fits else Lineage(self.origin, version)
