"""Files in S3, in Google Cloud Storage or behind HTTPS, through TensorStore, which follows no redirect.

Credentials are taken only from variables that are set. Without them a store is read anonymously, and no metadata
service is asked for any.
"""

from __future__ import annotations

import fnmatch
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote, urlsplit

from einquery_server.archives.files import Span, Stamp, Unreadable, changed, outside

CHECK: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)
"""Raises if the request that this thread works for has been cancelled."""

_POLL_S = 0.05
_AT_ONCE = 32  # requests
_RETRIES = {"max_retries": 4, "initial_delay": "0.1s", "max_delay": "2s"}
_HTTP_STATUS = re.compile(r"(?:HTTP code |http_response_code=')(\d{3})")
_REASONS = {
    "PERMISSION_DENIED": "access was refused",
    "UNAUTHENTICATED": "access was refused",
    "NOT_FOUND": "it was not found",
    **dict.fromkeys(("ABORTED", "UNAVAILABLE", "DEADLINE_EXCEEDED"), "its server failed, or could not be reached"),
}


def normal_url(url: str) -> str:
    """With no slash at its end, and an HTTPS path decoded."""
    return (unquote(url) if url.startswith("https://") else url).rstrip("/")


def wait(future: Any, timeout_s: float | None = None) -> Any:
    """A TensorStore future's result. Its errors quote servers' replies, which may quote credentials."""
    started = time.monotonic()
    try:
        while True:
            try:
                return future.result(timeout=_POLL_S)
            except TimeoutError:
                CHECK.get()()
            if timeout_s is not None and time.monotonic() - started > timeout_s:
                raise Unreadable(f"it did not arrive within idle_timeout_s, {timeout_s:g} s")
    except ValueError as error:
        kind, status = str(error).partition(":")[0], _HTTP_STATUS.search(str(error))
        if kind == "OUT_OF_RANGE":
            raise _PastTheEnd("it is cut off") from None
        if status and status[1].startswith("3"):
            raise Unreadable(f"its server redirects it (HTTP {status[1]}), and redirects are not followed") from None
        reason = _REASONS.get(kind, "its server refused it" if status else "it is damaged")
        raise Unreadable(f"{reason} (HTTP {status[1]})" if status else reason) from None
    finally:
        future.cancel()


class _PastTheEnd(Unreadable):
    pass


class RemoteFiles:
    """One bucket or host."""

    is_remote = True

    def __init__(self, location: str, prefixes: Sequence[str], timeout_s: float) -> None:
        import tensorstore

        self.timeout_s, self._prefixes = timeout_s, tuple(f"{normal_url(prefix)}/" for prefix in prefixes)
        self.check(location)
        url = urlsplit(location)
        self._root, spec = f"{url.scheme}://{url.netloc}/", _spec(url.scheme, url.netloc)
        self.can_list = spec["driver"] != "http"
        context = tensorstore.Context({f"{spec['driver']}_request_retries": _RETRIES})
        self._store = wait(tensorstore.KvStore.open(spec, context=context), timeout_s)

    def check(self, path: str) -> None:
        if not f"{path}/".startswith(self._prefixes) or {".", ".."} & set(re.split(r"[/\\]", unquote(path))):
            raise outside(path)

    def stamps(self, paths: Sequence[str]) -> list[Stamp]:
        return list(map(_stamp, self._read([(path, slice(0, 0)) for path in paths])))

    def whole(self, paths: Sequence[str]) -> list[bytes | None]:
        return [read.value if read.state == "value" else None for read in self._read([(path, None) for path in paths])]

    def spans(self, path: str, spans: Sequence[Span], stamp: Stamp) -> list[bytes]:
        try:
            reads = list(self._read([(path, slice(*span)) for span in spans]))
        except _PastTheEnd:
            reads = list(
                self._read([*((path, slice(*span)) for span in spans[:-1]), (path, slice(spans[-1][0], None))])
            )
        if any(_stamp(read).version != stamp.version for read in reads):
            raise changed()
        return [read.value for read in reads]

    def matching(self, pattern: str) -> list[str]:
        fixed = re.split(r"[*?\[]", pattern)[0]
        if fixed == pattern:
            return [pattern]
        if not self.can_list:
            raise Unreadable("HTTPS cannot list files, which a glob needs")
        self.check(fixed.rpartition("/")[0])
        parts = pattern.split("/")
        return [path for path in self.under(fixed) if _matches(path.split("/"), parts)]

    def under(self, prefix: str) -> list[str]:
        """Every path that starts with a prefix."""
        key = prefix.removeprefix(self._root)
        keys = wait(self._store.list(self._store.KeyRange(key, key and key + "\U0010ffff")), self.timeout_s)
        return sorted(self._root + each.decode() for each in keys)

    def kvstore(self, folder: str) -> Any:
        return self._store / f"{folder}/".removeprefix(self._root)

    def _read(self, parts: Sequence[tuple[str, slice | None]]) -> Iterator[Any]:
        for first in range(0, len(parts), _AT_ONCE):
            futures = []
            for path, span in parts[first : first + _AT_ONCE]:
                self.check(path)
                futures.append((path, self._store.read(path.removeprefix(self._root), byte_range=span)))
            for path, future in futures:
                try:
                    yield wait(future, self.timeout_s)
                except Unreadable as error:
                    error.filename = path
                    raise


def _stamp(read: Any) -> Stamp:
    """A generation is a byte of flags and then the ETag, if the server sent one."""
    return Stamp(read.stamp.generation, len(read.stamp.generation) > 1) if read.state == "value" else Stamp(None)


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    """As a glob does on a disk: only `**` crosses a slash.

    >>> _matches(["a", "b", "c.nc"], ["a", "*.nc"]), _matches(["a", "b", "c.nc"], ["**", "*.nc"])
    (False, True)
    """
    if not (names and patterns):
        return not (names or patterns)
    if patterns[0] == "**":
        return len(patterns) == 1 or any(_matches(names[n:], patterns[1:]) for n in range(len(names)))
    return fnmatch.fnmatchcase(names[0], patterns[0]) and _matches(names[1:], patterns[1:])


def _spec(scheme: str, host: str) -> dict[str, Any]:
    given = os.environ.get
    if scheme == "https":
        return {"driver": "http", "base_url": f"https://{host}"}
    if scheme == "gs" and given("GOOGLE_APPLICATION_CREDENTIALS") and not given("STORAGE_EMULATOR_HOST"):
        return {"driver": "gcs", "bucket": host}
    if scheme == "gs":  # TensorStore's own driver would ask a metadata service, and Google speaks S3's protocol too
        endpoint, region, signs = given("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com", "auto", False
    else:
        endpoint, signs = (
            given("AWS_ENDPOINT_URL_S3") or given("AWS_ENDPOINT_URL", ""),
            bool(given("AWS_ACCESS_KEY_ID")),
        )
        region = given("AWS_REGION") or given("AWS_DEFAULT_REGION") or ("us-east-1" if endpoint else "")
    spec = {"driver": "s3", "bucket": host, "endpoint": endpoint.rstrip("/"), "aws_region": region}
    credentials = {"type": "environment" if signs else "anonymous"}
    return {name: value for name, value in spec.items() if value} | {"aws_credentials": credentials}
