"""The server's connection to a Dask scheduler, and what it knows of the workers."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from distributed import Future, SpecCluster

from einquery_server.errors import StartupError
from einquery_server.runtime.cluster import worker
from einquery_server.runtime.cluster.link import CONNECT_S, Link
from einquery_server.runtime.cluster.local import local_cluster
from einquery_server.runtime.cluster.site import ClusterSite, Worker
from einquery_server.runtime.device import Device
from einquery_server.runtime.residency import Residency
from einquery_server.settings import Settings

logger = logging.getLogger(__name__)
T = TypeVar("T")
_START_S = 120
_ANSWER_S = 20  # a scheduler that takes longer to answer counts as gone
_WATCH_S = 0.5
_CLOSE_S = 10


class Cluster:
    """Dask's client lives on an event loop of its own. Requests wait for it in short spells, and so never hang."""

    def __init__(self, settings: Settings, devices: Sequence[Device]) -> None:
        """Raises StartupError if the scheduler cannot be reached."""
        self.link: Link = None  # type: ignore[assignment]
        self.blocks: Residency[Future] = Residency()
        self._settings = settings
        self._workers: dict[str, Worker] = {}  # replaced, never changed
        self._own: SpecCluster | None = None
        self._probes: dict[str, asyncio.Task[dict[str, Any] | None]] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="einquery-cluster", daemon=True)
        self._thread.start()
        logging.getLogger("distributed").setLevel(logging.DEBUG if settings.log_level == "debug" else logging.WARNING)
        try:
            self.begin(asyncio.wait_for(self._start(devices), _START_S)).result()
        except Exception as error:
            self.close()
            reason = str(error) or type(error).__name__
            raise StartupError(f"cannot use the cluster {settings.cluster}: {reason}") from error
        logger.info("the cluster %s has %d workers", settings.cluster, len(self.workers))

    @property
    def workers(self) -> dict[str, Worker]:
        """Those that can take tasks, by address. With the scheduler out of reach, none can."""
        return self._workers if self.link.is_open else {}

    def begin(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def site(self, check: Callable[[], None]) -> ClusterSite:
        return ClusterSite(self, check)

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"name": f"{device['name']}@{address}", "worker": address, "model": device["model"], "pid": device["pid"]}
            for address, _, _, device in self.workers.values()
        ]

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self.begin(self._close()).result(_CLOSE_S)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_CLOSE_S)

    async def refresh(self) -> None:
        """Ask the scheduler which workers there are now. One joins once it has opened its device."""
        link = self.link
        if not link.is_open:
            return
        try:
            found = (await asyncio.wait_for(link.client.scheduler.identity(n_workers=-1), _ANSWER_S))["workers"]
        except Exception as error:  # Dask has several for a scheduler that is gone, and none sets them apart
            if self._workers:
                logger.error("the cluster's scheduler does not answer: %r", error)
            found = {}
        if not link.is_open:
            return
        self._probes = {at: self._probes.get(at) or asyncio.create_task(self._probe(at)) for at in found}
        self._workers = {
            address: Worker(address, about["nthreads"], about["memory_limit"] or device["memory_total"], device)
            for address, about in sorted(found.items())
            if about["status"] == "running" and self._probes[address].done()
            if (device := self._probes[address].result())
        }

    async def _start(self, devices: Sequence[Device]) -> None:
        if self._settings.cluster == "local":
            self._own = local_cluster(self._settings, devices)
            await self._own
        self.link = await Link.open(self._settings, self._own)
        await self.refresh()
        if self._probes:
            await asyncio.wait(self._probes.values(), timeout=None if self._own else CONNECT_S)
        await self.refresh()
        if self._own and len(self.workers) < len(self._own.workers):
            raise StartupError("a worker could not open its device; the log says why")
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_S)
            if not self.link.is_open:
                await self._reconnect()
            await self.refresh()

    async def _reconnect(self) -> None:
        logger.error("the connection to the cluster's scheduler has ended; connecting again")
        self._forget_workers()
        await self.link.close()
        while not self.link.is_open:
            try:
                self.link = await Link.open(self._settings, self._own)
            except Exception as error:
                logger.debug("cannot connect to the cluster's scheduler: %r", error)
                await asyncio.sleep(_WATCH_S)
        logger.info("connected to the cluster's scheduler again")

    def _forget_workers(self) -> None:
        for probe in self._probes.values():
            probe.cancel()
        self._workers, self._probes = {}, {}

    async def _probe(self, address: str) -> dict[str, Any] | None:
        link = self.link
        try:
            return await link.client.submit(worker.describe, workers=[address], pure=False, priority=1)
        except Exception as error:
            if link.is_open:
                logger.error("the worker %s cannot run kernels, and is left out: %r", address, error)
            return None

    async def _close(self) -> None:
        self._forget_workers()
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        if self.link:
            await self.link.close()
        if self._own:
            await self._own.close()  # type: ignore[misc]
