"""Which committed state of each table, and of the catalogue, a snapshot sees."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from einquery.dense import Dense

from .catalog import PART_NAMES, Part, PartName
from .names import Key, TableName

_WAIT_FOR_COMMIT_S = 0.05


@dataclass
class Changes:
    """What a transaction has done so far."""

    tables: dict[Key, TableName] = field(default_factory=dict)  # written, created or dropped
    dropped: set[Key] = field(default_factory=set)
    everything: bool = False  # it may have written any table
    parts: set[PartName] = field(default_factory=set)
    rebinds: bool = False  # some name may now bind differently
    stored: dict[Key, Dense] = field(default_factory=dict)  # tables that hold exactly these rows

    def wrote(self, table: TableName) -> None:
        self.tables[table.key] = table
        self.dropped.discard(table.key)
        self.stored.pop(table.key, None)

    def __bool__(self) -> bool:
        return bool(self.tables or self.everything or self.parts or self.rebinds)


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

    def pin(self, begin: Callable[[], object], rollback: Callable[[], object]) -> State:
        """Take a snapshot with `begin`, and return the state that it sees."""
        for _ in range(3):
            if not self.state.settled:
                self._settled.wait(_WAIT_FOR_COMMIT_S)
            state = self.state
            begin()
            if self.state is state:
                return state
            rollback()
        with self._commit_lock:
            begin()
            return self.state

    def commit(self, changes: Changes, commit: Callable[[], object]) -> State:
        with self._commit_lock:
            before = self.state
            self._settled.clear()
            self.state = _changed(before, changes, None)
            committed = False
            try:
                commit()
                committed = True
            finally:  # a commit that reports a failure may still have been applied
                self.state = _changed(before, changes, next(self._counter), forget_dropped=committed)
                self._settled.set()
            return self.state


def _changed(state: State, changes: Changes, version: int | None, forget_dropped: bool = False) -> State:
    versions = {} if changes.everything else {**state.versions, **dict.fromkeys(changes.tables, version)}
    for key in changes.dropped if forget_dropped else ():
        versions.pop(key, None)
    parts = {name: part for name, part in state.parts.items() if name not in changes.parts}
    if version is not None:
        parts.update((name, Part(name)) for name in changes.parts)
    floor = version if changes.everything else state.floor
    return State(versions, floor, version if changes.rebinds else state.catalog_version, parts, version is not None)
