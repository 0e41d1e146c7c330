"""The files of a store, wherever they are, and those on the server's own disks."""

from __future__ import annotations

import glob
import os
import stat
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from einquery_server.errors import RequestError

Span = tuple[int, int]  # of bytes

# A file system's clock moves in ticks. Until the next one, a file can be rewritten and keep its times.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


class Stamp(NamedTuple):
    """One state of a file."""

    version: Hashable  # None if there is no such file
    is_settled: bool = True  # if not, the file could change and keep this version

    def stands_for(self, now: Stamp) -> bool:
        return self.is_settled and self.version == now.version


class Unreadable(Exception):
    """A file cannot be read. The message says why, and holds nothing that a remote server sent."""

    def __init__(self, reason: str, filename: str = "") -> None:
        super().__init__(reason)
        self.filename = filename  # which of several, as an OSError says it


class Files(Protocol):
    """Paths are absolute, or URLs. Each method refuses a path that `--read-dirs` does not allow."""

    is_remote: bool

    def check(self, path: str) -> None: ...

    def stamps(self, paths: Sequence[str]) -> list[Stamp]: ...

    def whole(self, paths: Sequence[str]) -> list[bytes | None]:
        """None for a file that does not exist."""

    def spans(self, path: str, spans: Sequence[Span], stamp: Stamp) -> list[bytes]:
        """Parts of a file that must still have this stamp. One that passes its end is short."""

    def matching(self, pattern: str) -> list[str]: ...

    def kvstore(self, folder: str) -> Any:
        """For TensorStore. It checks nothing, so `check` each path that it will read."""


def outside(path: str) -> RequestError:
    return RequestError("forbidden", f"{path[:200]!r} is not under a folder or prefix named by --read-dirs", 403)


def changed() -> Unreadable:
    return Unreadable("it changed while it was being read; try again")


class LocalFiles:
    is_remote = False

    def __init__(self, folders: Sequence[Path], is_private: Callable[[Path], bool]) -> None:
        self._folders, self._is_private = folders, is_private

    def check(self, path: str) -> None:
        real = Path(os.path.realpath(path))
        if not any(map(real.is_relative_to, self._folders)) or self._is_private(real):
            raise outside(path)

    def stamps(self, paths: Sequence[str]) -> list[Stamp]:
        """They tell nothing of what a file holds, so links are checked only once it is read."""
        return list(map(_stamp, paths))

    def whole(self, paths: Sequence[str]) -> list[bytes | None]:
        for path in paths:
            self.check(path)
        return [None if _stamp(path).version is None else Path(path).read_bytes() for path in paths]

    def spans(self, path: str, spans: Sequence[Span], stamp: Stamp) -> list[bytes]:
        self.check(path)
        with open(path, "rb") as file:
            parts = []
            size = os.fstat(file.fileno()).st_size
            for start, stop in spans:
                file.seek(start)
                parts.append(file.read(max(min(stop, size) - start, 0)))
        if _stamp(path).version != stamp.version:
            raise changed()
        return parts

    def matching(self, pattern: str) -> list[str]:
        self.check(pattern)
        return [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))

    def kvstore(self, folder: str) -> Any:
        import tensorstore

        return tensorstore.KvStore.Spec({"driver": "file", "path": f"{folder}/"})


def _stamp(path: str) -> Stamp:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return Stamp(None)
    if not stat.S_ISREG(found.st_mode):  # reading a pipe would never end
        raise Unreadable(f"{path} is not a regular file", path)
    tick = _TICK_NS if found.st_ctime_ns % 10**9 else _COARSE_TICK_NS
    version = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return Stamp(version, abs(time.time_ns() - found.st_ctime_ns) > tick)


class Watch:
    """The files that an archive's metadata and coordinates came from. Each is stamped before it is read."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.stamps: dict[str, Stamp] = {}
        self.matches: dict[str, list[str]] = {}  # by glob
        self.is_opening = True

    def note(self, paths: Sequence[str]) -> list[Stamp]:
        new = [path for path in paths if path not in self.stamps]
        for path in new:
            self.files.check(path)
        self.stamps.update(zip(new, self.files.stamps(new), strict=True))
        return [self.stamps[path] for path in paths]

    def is_current(self) -> bool:
        if any(self.files.matching(pattern) != paths for pattern, paths in self.matches.items()):
            return False
        return all(map(Stamp.stands_for, self.stamps.values(), self.files.stamps(list(self.stamps))))
