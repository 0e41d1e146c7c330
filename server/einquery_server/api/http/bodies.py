"""The body of a request. A large one waits on disk, so that only a request with a worker takes memory for it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from typing import IO, Any, Protocol, TypeVar

from starlette.requests import Request

from einquery_server import memory
from einquery_server.api.admission import Job, stalled
from einquery_server.api.json_requests import SMALL_BYTES, parse_json
from einquery_server.api.service import too_large
from einquery_server.api.uploads import cut_off
from einquery_server.errors import RequestError
from einquery_server.requests import Options
from einquery_server.settings import Settings

_WRITE_BYTES = 2 << 20


class _Asked(Protocol):
    @property
    def options(self) -> Options: ...


Asked = TypeVar("Asked", bound=_Asked)


async def admit_json(
    request: Request, settings: Settings, validate: Callable[[Any], Asked], track_progress: bool = False
) -> Callable[[], Asked]:
    """Read a JSON body and admit its request. The function that is returned is for the worker, and gives the body."""
    record, head = request.scope["record"], bytearray()
    chunks = body_chunks(request, settings, "the request", "max_request_bytes")
    async for chunk in chunks:
        head += chunk
        if len(head) > SMALL_BYTES:
            file = await spool(chunks, record.admit(Options(), track_progress=track_progress), head)
            return lambda: validate(_read_json(file))
    asked = validate(parse_json(bytes(head), "the body"))
    record.admit(asked.options, track_progress=track_progress)
    return lambda: asked


def _read_json(file: IO[bytes]) -> Any:
    with memory.reserve(os.fstat(file.fileno()).st_size, "reading the body"):
        text = file.read()
    return parse_json(text, "the body")


async def body_chunks(request: Request, settings: Settings, what: str, limit: str) -> AsyncIterator[bytes]:
    """The request's body as it arrives, up to the setting named `limit`."""
    declared, size = request.headers.get("content-length", ""), 0
    if declared.isdecimal() and int(declared) > getattr(settings, limit):
        raise too_large(what, settings, limit)
    while True:
        try:
            async with asyncio.timeout(settings.idle_timeout_s):
                message = await request.receive()
        except TimeoutError:
            raise stalled(settings.idle_timeout_s) from None
        if message["type"] != "http.request":
            raise cut_off("the client left")
        size += len(message["body"])
        if size > getattr(settings, limit):
            raise too_large(what, settings, limit)
        yield message["body"]
        if not message.get("more_body"):
            return


async def spool(chunks: AsyncIterator[bytes], job: Job, head: bytes | bytearray = b"") -> IO[bytes]:
    """The whole body in a file with no name. A slow client therefore holds no worker and no transaction.

    The job is closed if that fails.
    """
    pending = bytearray(head)
    try:
        with spooling():
            file = job.hold(tempfile.TemporaryFile())  # noqa: SIM115
            async for chunk in chunks:
                job.check()
                pending += chunk
                if len(pending) >= _WRITE_BYTES:
                    await asyncio.to_thread(file.write, pending)
                    pending.clear()
            file.write(pending)
            file.seek(0)
    except BaseException:
        job.close()
        raise
    return file


@contextlib.contextmanager
def spooling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError("no_space", f"the server cannot spool the upload: {error.strerror}", 507) from None
