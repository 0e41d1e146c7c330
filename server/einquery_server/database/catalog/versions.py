"""Which committed state of each table, and of the catalogue, a snapshot sees."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from einquery.dense import Dense
from einquery_server.context import Context
from einquery_server.database.catalog.entries import PART_NAMES, Edit, Part, PartName, edited
from einquery_server.database.catalog.lineage import Edits, Lineage
from einquery_server.database.sql.names import Key, TableName

_WAIT_FOR_COMMIT_S = 0.05


@dataclass
class Changes:
    """What a transaction has done so far."""

    tables: dict[Key, TableName] = field(default_factory=dict)  # written, created or dropped
    dropped: set[Key] = field(default_factory=set)
    everything: bool = False  # it may have written any table
    parts: set[PartName] = field(default_factory=set)  # to be read again
    edits: list[Edit] = field(default_factory=list)  # to the part "tables"
    rebinds: bool = False  # some name may now bind differently
    stored: dict[Key, Dense] = field(default_factory=dict)  # tables that hold exactly these rows
    row_edits: dict[Key, Edits] = field(default_factory=dict)  # of the tables whose changes are all known

    def wrote(self, table: TableName) -> None:
        self.tables[table.key] = table
        self.dropped.discard(table.key)
        self.stored.pop(table.key, None)
        self.row_edits.pop(table.key, None)


@dataclass(frozen=True)
class State:
    """None stands for a version that a commit in flight leaves in doubt, and so does a missing part."""

    versions: Mapping[Key, int | None]
    floor: int | None  # the version of every other table
    catalog_version: int | None
    parts: Mapping[PartName, Part]
    settled: bool = True

    def version(self, key: Key) -> int | None:
        return self.versions.get(key, self.floor)


class Versions:
    """Commits take turns. Readers do not wait for them for long, since one can hold a whole checkpoint.

    A commit first publishes a state that leaves in doubt whatever it changes, and afterwards the new state. A reader
    that finds the same state before and after taking its snapshot therefore has a state that is true of it.
    """

    def __init__(self) -> None:
        self._counter = itertools.count(1)
        self._commit_lock = threading.Lock()
        self._settled = threading.Event()
        self._settled.set()
        first = next(self._counter)
        self.state = State({}, first, first, {name: Part(name) for name in PART_NAMES})
        self.lineages: dict[Key, Lineage] = {}  # each is in place before any snapshot sees its last version
        self._pinned: weakref.WeakValueDictionary[int, State] = weakref.WeakValueDictionary()

    def pin(self, begin: Callable[[], object], rollback: Callable[[], object]) -> State:
        """Take a snapshot with `begin`, and return the state that it sees."""
        for retries_left in (2, 1, 0):
            if not self.state.settled:
                self._settled.wait(_WAIT_FOR_COMMIT_S)
            before = self.state
            begin()
            after = self.state
            if after is before or not retries_left:
                break
            rollback()
        state = before if after is before else _agreed(before, after)
        self._pinned[id(state)] = state
        return state

    def in_use(self, key: Key) -> set[int]:
        """The versions of a table that snapshots may still be reading."""
        states = (reference() for reference in self._pinned.valuerefs())
        return {version for state in states if state and (version := state.version(key))}

    def can_follow(self, key: Key) -> bool:
        """Whether it is known how a table's latest version follows from the one before."""
        lineage = self.lineages.get(key)
        return lineage is not None and lineage.since != self.state.version(key)

    @contextlib.contextmanager
    def commits_paused(self, context: Context) -> Iterator[None]:
        while not self._commit_lock.acquire(timeout=_WAIT_FOR_COMMIT_S):
            context.check()
        try:
            yield
        finally:
            self._commit_lock.release()

    def commit(self, changes: Changes, commit: Callable[[], object], context: Context) -> State:
        with self.commits_paused(context):
            before = self.state
            self._settled.clear()
            self.state = _changed(before, changes, None)
            committed = False
            try:
                commit()
                committed = True
            finally:  # a commit that reports a failure may still have been applied
                version = next(self._counter)
                self._extend_lineages(before, changes, version, committed)
                self.state = _changed(before, changes, version, committed=committed)
                self._settled.set()
            return self.state

    def _extend_lineages(self, before: State, changes: Changes, version: int, committed: bool) -> None:
        """Rows that a transaction numbered in an older snapshot may have other numbers now."""
        if changes.everything:
            self.lineages = {}
        for key in changes.tables:
            edits, last = changes.row_edits.get(key), before.version(key)
            if committed and not changes.everything and edits and last and (edits.version == last or not edits.edits):
                self.lineages[key] = self.lineages.get(key, Lineage(last, last)).after(edits, version)
            else:
                self.lineages.pop(key, None)


def _agreed(before: State, after: State) -> State:
    """What is true of any snapshot taken between two states."""
    if before.catalog_version is None or (before.catalog_version, before.floor) != (after.catalog_version, after.floor):
        return State({}, None, None, {}, settled=False)
    keys = before.versions.keys() | after.versions.keys()
    versions = {key: before.version(key) if before.version(key) == after.version(key) else None for key in keys}
    parts = {name: part for name, part in before.parts.items() if after.parts.get(name) is part}
    return State(versions, before.floor, before.catalog_version, parts, settled=False)


def _changed(state: State, changes: Changes, version: int | None, committed: bool = False) -> State:
    versions = {} if changes.everything else {**state.versions, **dict.fromkeys(changes.tables, version)}
    for key in changes.dropped if committed else ():
        versions.pop(key, None)
    stale: set[PartName] = changes.parts | ({"tables"} if changes.edits else set())
    parts = {name: part for name, part in state.parts.items() if name not in stale}
    if version is not None:
        parts.update((name, Part(name)) for name in stale)
    if committed and changes.edits and "tables" not in changes.parts and state.parts["tables"].loaded is not None:
        parts["tables"] = edited(state.parts["tables"].loaded, changes.edits)
    floor = version if changes.everything else state.floor
    return State(versions, floor, version if changes.rebinds else state.catalog_version, parts, version is not None)
