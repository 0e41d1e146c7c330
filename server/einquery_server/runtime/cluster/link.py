"""One connection to a Dask scheduler, which is over once it breaks.

Dask's client connects again by itself, but its status does not show when that has failed: it can stay "connecting" for
good, or "running" with no connection. So a client serves for as long as its first stream is open, and is then replaced.
"""

from __future__ import annotations

import asyncio
import contextlib

from distributed import Client, Security, SpecCluster

from einquery_server.settings import Settings

CONNECT_S = 20
_CLOSE_S = 2.5


class Link:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._stream = client.scheduler_comm.comm

    @classmethod
    async def open(cls, settings: Settings, own: SpecCluster | None) -> Link:
        client = Client(
            own or settings.cluster,
            timeout=CONNECT_S,
            security=_security(settings),
            asynchronous=True,
            set_as_default=False,
            name="einquery",
        )
        try:
            async with asyncio.timeout(2 * CONNECT_S):  # Dask's own timeout is for each of its steps
                await client
            return cls(client)
        except BaseException:
            await _discard(client)
            raise

    @property
    def is_open(self) -> bool:
        return self.client.status == "running" and not self._stream.closed()

    async def close(self) -> None:
        await _discard(self.client)


def _security(settings: Settings) -> Security | None:
    if not settings.cluster_tls_ca:
        return None
    files = (settings.cluster_tls_ca, settings.cluster_tls_cert, settings.cluster_tls_key)
    given = zip(("tls_ca_file", "tls_client_cert", "tls_client_key"), files, strict=True)
    return Security(require_encryption=True, **{name: str(path) for name, path in given if path})


async def _discard(client: Client) -> None:
    """A client whose own reconnecting failed raises that error again from `close`, before it has closed its sockets."""
    with contextlib.suppress(Exception):
        await client.close(timeout=_CLOSE_S)  # type: ignore[misc]
    client.status = "closed"
    if client.scheduler_comm is not None:  # it may have connected again while it was closing
        client.scheduler_comm.abort()
    with contextlib.suppress(Exception):
        await asyncio.wait_for(client.rpc.close(), _CLOSE_S)
