"""The archives and chunks that a server keeps, and one statement's reading of them."""

from __future__ import annotations

import contextvars
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache

from einquery_kernels.host import CORES
from einquery_server import memory
from einquery_server.archives.attachment import Attachment, Source
from einquery_server.archives.failures import naming
from einquery_server.archives.files import Files, LocalFiles, Stamp
from einquery_server.archives.objects import CHECK, RemoteFiles, normal_url
from einquery_server.archives.tables import Archive, AttachedTable, ChunkedColumn, Place
from einquery_server.errors import RequestError
from einquery_server.settings import Settings

T = TypeVar("T")

# Shares of host_memory.
_CACHE_SHARE = 1 / 2
_AHEAD_SHARE = 1 / 8  # for the chunks that one reader is decoding, or has yet to use
_SELECTION_SHARE = 1 / 16  # for the cells that are put together for one launch

_DECODING_COPIES = 3
_CHUNK_OVERHEAD = 512  # bytes
_ARCHIVES_KEPT = 256
_REMOTE_THREADS = 32
_STAMPED_AT_ONCE = 64
_POLL_S = 0.02


class WideIntegers(Exception):
    """A column has integers that kernels cannot be given."""


@dataclass(eq=False)
class Chunk:
    """Decoded cells, which nobody may change. Devices find their copies by this object."""

    cells: np.ndarray
    stamps: list[Stamp]


class Archives:
    def __init__(self, settings: Settings, is_private: Callable[[Path], bool] = lambda path: False) -> None:
        self.settings = settings
        self.host_memory = settings.host_memory or settings.memory // 3
        self.selection_bytes = int(self.host_memory * _SELECTION_SHARE)
        folders = [Path(os.path.realpath(each)) for each in settings.read_dirs if isinstance(each, Path)]
        self._local = LocalFiles(folders, is_private)
        self._opened: LRUCache[Source, Archive] = LRUCache(_ARCHIVES_KEPT)
        self._chunks: LRUCache[tuple[int, Place, bool], Chunk] = LRUCache(
            int(self.host_memory * _CACHE_SHARE), lambda chunk: chunk.cells.nbytes + _CHUNK_OVERHEAD
        )
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return int(self._chunks.currsize)

    def evict(self) -> bool:
        with self._lock:
            return bool(self._chunks and self._chunks.popitem())

    def current(self, source: Source, afresh: bool = False) -> Archive:
        """Opened again if its metadata or coordinates have changed. Only `afresh` finds variables that are new."""
        with self._lock:
            archive = None if afresh else self._opened.get(source)
        with naming(source.location):
            if archive is None or not archive.watch.is_current():
                files = self._files(source.location) if archive is None else archive.watch.files
                archive = Archive(source, files, self.host_memory // 32)
        with self._lock:
            self._opened[source] = archive
        return archive

    def cached(self, key: tuple[int, Place, bool], stamps: list[Stamp]) -> Chunk | None:
        with self._lock:
            chunk = self._chunks.get(key)
        return chunk if chunk is not None and all(map(Stamp.stands_for, chunk.stamps, stamps)) else None

    def keep(self, key: tuple[int, Place, bool], chunk: Chunk) -> None:
        with self._lock:
            if self._chunks.getsizeof(chunk) <= self._chunks.maxsize:
                self._chunks[key] = chunk

    def _files(self, location: str) -> Files:
        if "://" not in location:
            self._local.check(location)
            return self._local
        prefixes = [each for each in self.settings.read_dirs if isinstance(each, str)]
        return RemoteFiles(location, prefixes, self.settings.idle_timeout_s)


def normal_location(location: str) -> str:
    """As it is stored. A URL with credentials in it is refused without being repeated."""
    if "\0" in location or not location:
        raise RequestError("invalid_request", "a location cannot be empty, or hold a NUL character")
    if "://" not in location:
        return os.path.abspath(location)
    host = location.split("/")[2]
    if "@" in host or (location.startswith("https://") and {"?", "#"} & set(location)):
        message = "a location cannot have a user, a query or a fragment; credentials come from the server's environment"
        raise RequestError("invalid_request", message)
    return normal_url(location)


class Reading:
    """One statement's use of archives, from any of its threads. It looks at each archive once."""

    def __init__(self, archives: Archives, check: Callable[[], None], records: dict[str, dict[str, Any]]) -> None:
        """`records` is given what stats say of each column that is read, by its title."""
        self.archives, self._check, self._records = archives, check, records
        self._variables = contextvars.copy_context()  # among them the request's account of memory
        self._variables.run(CHECK.set, check)
        self._opened: dict[Source, Archive] = {}
        self._chosen: dict[str, np.ndarray] = {}
        self._opening, self._counting = threading.Lock(), threading.Lock()

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Call something on behalf of the request, on any thread."""
        return self._variables.copy().run(work, *arguments)

    def archive(self, source: Source) -> Archive:
        with self._opening:
            if source not in self._opened:
                self._opened[source] = self.run(self.archives.current, source)
            return self._opened[source]

    def table(self, attachment: Attachment) -> AttachedTable:
        """Its labels may have changed since it was attached, but not its columns."""
        for table in self.archive(attachment.source).tables:
            is_same = table.dims == attachment.dims and (attachment.member in (None, table.member) or not table.member)
            if is_same and set(zip(table.schema.names, table.schema.types, strict=True)).issuperset(
                zip(attachment.schema.names, attachment.schema.types, strict=True)
            ):
                return table
        message = f"{attachment.source.location} no longer has the columns that it was attached with; attach it again"
        raise RequestError("conflict", message, 409)

    def choose(self, title: str, column: ChunkedColumn, places: Sequence[np.ndarray]) -> dict[str, Any]:
        """Count the chunks at every combination of these places as read. Returns the column's record."""
        with self._counting:
            if title not in self._chosen:
                self._chosen[title] = np.zeros([len(edges) - 1 for edges in column.edges], bool)
            record = self._records.setdefault(title, {"chunks": 0, "fetched": 0, "cached": True})
            box = np.ix_(*places)
            record["chunks"] += int(np.count_nonzero(~self._chosen[title][box]))
            self._chosen[title][box] = True
            return record

    def chunks(
        self, title: str, column: ChunkedColumn, places: Iterable[Place], as_floats: bool, eager: bool = True
    ) -> Iterator[Chunk]:
        """In order, while later ones are fetched and decoded. Unless `eager`, it starts by reading little ahead."""
        room = self.archives.host_memory
        if column.chunk_bytes > room * _CACHE_SHARE:
            message = f"a chunk of {title} takes {column.chunk_bytes:,} bytes, which is over half of host_memory"
            raise RequestError("too_large", message, 413)
        threads = max(CORES, _REMOTE_THREADS * column.files.is_remote)
        most = max(1, min(2 * threads, int(room * _AHEAD_SHARE) // (_DECODING_COPIES * column.chunk_bytes)))
        ahead: deque[Chunk | Future[Chunk]] = deque()
        limit, pool = most if eager else 1, ThreadPoolExecutor(threads, thread_name_prefix="einquery-chunk")
        try:
            for place, stamps in self._stamped(column, iter(places)):
                found = self.archives.cached((column.number, place, as_floats), stamps)
                ahead.append(found or pool.submit(self.run, self._fetch, title, column, place, as_floats, stamps))
                if len(ahead) >= limit:
                    yield self._arrived(ahead.popleft())
                    limit = min(limit + 1, most)
            while ahead:
                yield self._arrived(ahead.popleft())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _stamped(self, column: ChunkedColumn, places: Iterator[Place]) -> Iterator[tuple[Place, list[Stamp]]]:
        """A chunk is stamped before it is read, so one that changes meanwhile is read again next time."""
        while batch := [(place, column.paths(place)) for place in itertools.islice(places, _STAMPED_AT_ONCE)]:
            self._check()
            owners = {path: place for place, paths in batch for path in paths}
            try:
                stamps = dict(zip(owners, self.run(column.files.stamps, list(owners)), strict=True))
            except RequestError:
                raise
            except Exception as error:
                with naming(column.describe(owners.get(getattr(error, "filename", ""), batch[0][0]))):
                    raise
            yield from ((place, [stamps[path] for path in paths]) for place, paths in batch)

    def _fetch(self, title: str, column: ChunkedColumn, place: Place, as_floats: bool, stamps: list[Stamp]) -> Chunk:
        what = column.describe(place)
        with memory.reserve(_DECODING_COPIES * column.chunk_bytes, f"decoding {what}"), naming(what):
            cells = column.floats(place) if as_floats else column.values(place)
        if cells is None:
            raise WideIntegers(f"{title} has integers past 2^53, which kernels do not read from a store")
        self.archives.keep((column.number, place, as_floats), chunk := Chunk(cells, stamps))
        with self._counting:
            if record := self._records.get(title):
                record.update(fetched=record["fetched"] + 1, cached=False)
        return chunk

    def _arrived(self, chunk: Chunk | Future[Chunk]) -> Chunk:
        while isinstance(chunk, Future) and not wait([chunk], _POLL_S).done:
            self._check()
        return chunk.result() if isinstance(chunk, Future) else chunk
