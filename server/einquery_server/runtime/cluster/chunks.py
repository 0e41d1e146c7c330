"""A selection of an attached column on its way to a worker, which reads the chunks for itself."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from einquery_server.archives import Archives, Reading, Source
from einquery_server.settings import Settings
from einquery_server.tensor.selection import OpenColumn, Selection


class SentSelection(NamedTuple):
    """It carries no credentials: a worker has those of its own environment."""

    read_dirs: tuple[Path | str, ...]
    source: Source
    fingerprint: bytes
    member: str | None
    column: str
    title: str
    positions: Sequence[np.ndarray]
    dtype: np.dtype
    zero_filled: bool

    @classmethod
    def of(cls, selection: Selection) -> SentSelection:
        reading, title, table, column = selection.source
        where = tuple(reading.archives.settings.read_dirs), table.source, table.fingerprint, table.member, column.name
        return cls(*where, title, selection.positions, selection.dtype, selection.zero_filled)


class WorkerReading:
    """One task's use of archives."""

    def __init__(self, host_memory: int) -> None:
        self._host_memory = host_memory
        self._reading: Reading | None = None

    def selection(self, sent: SentSelection) -> Selection:
        if self._reading is None:
            archives = _archives(sent.read_dirs, self._host_memory)
            self._reading = Reading(archives, lambda: None, {})
        for table in self._reading.archive(sent.source).tables:
            if (table.member, table.fingerprint) == (sent.member, sent.fingerprint):
                source = OpenColumn(self._reading, sent.title, table, table.columns[sent.column])
                return Selection(source, sent.positions, sent.dtype, sent.zero_filled)
        raise LookupError(f"{sent.source.location} has other labels for the worker than for the server")


@functools.lru_cache(1)
def _archives(read_dirs: tuple[Path | str, ...], host_memory: int) -> Archives:
    return Archives(Settings.model_construct(read_dirs=list(read_dirs), host_memory=host_memory))
