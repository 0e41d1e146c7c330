"""The workers of a Dask cluster, as a site for blocks."""

from __future__ import annotations

import asyncio
import concurrent.futures
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from distributed import Future, wait
from distributed.comm import CommClosedError

from einquery_server.runtime.blocks.choose import Target
from einquery_server.runtime.blocks.layouts import Window
from einquery_server.runtime.blocks.local import POLL_S
from einquery_server.runtime.blocks.site import Done
from einquery_server.runtime.blocks.stage import Read, Stage, Task
from einquery_server.runtime.cluster import BYTES_PER_SECOND, LATENCY_S, BlocksLost, ClusterUnusable, worker
from einquery_server.runtime.cluster.chunks import SentSelection
from einquery_server.runtime.cluster.link import Link
from einquery_server.runtime.residency import Residency
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.selection import Selection

T = TypeVar("T")
_BATCH_BYTES = 128 << 20  # of inputs shipped, or of results fetched, at a time
_RESIDENT_SHARE = 0.25  # of the workers' memory, for input blocks. Dask's own copies of them come on top


class Worker(NamedTuple):
    address: str
    threads: int
    memory: int  # its limit on the host
    device: dict[str, Any]  # as it was when the worker joined


class Connection(Protocol):
    """What a site needs of the server's connection to the scheduler."""

    link: Link
    blocks: Residency[Future]

    @property
    def workers(self) -> dict[str, Worker]: ...

    def begin(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]: ...

    async def refresh(self) -> None: ...


class ClusterSite:
    """A task names the worker that its block is dealt to. Dask runs it elsewhere if that worker is gone."""

    def __init__(self, cluster: Connection, check: Callable[[], None]) -> None:
        self._cluster, self._link, self._check = cluster, cluster.link, check
        self._client = self._link.client
        self._workers = workers = list(cluster.workers.values())
        if not workers:
            raise ClusterUnusable("it has no workers")
        budget = min(min(each.device["memory_budget"], each.memory) // each.threads for each in workers)
        on_gpu = all(each.device["name"] != "cpu" for each in workers)
        self.target = Target(len(workers), budget, on_gpu, LATENCY_S, BYTES_PER_SECOND)
        self.home = 0
        self.shipped: Counter[Tensor] = Counter()

    def where(self, place: int) -> Mapping[str, Any]:
        chosen = self._workers[place % len(self._workers)]
        return {"device": chosen.device["name"], "worker": chosen.address}

    def holds(self, tensor: Tensor) -> bool:
        return self._cluster.blocks.holds_some(tensor.storage)

    def host_bytes(self, stage: Stage) -> int:
        """Blocks are copied on their way out and in, a few at a time."""
        space = stage.space
        return min(2 * (_BATCH_BYTES + space.footprint(stage.blocking.sizes)), space.footprint(space.extents))

    def run(self, stage: Stage, tasks: Sequence[Task], result: np.ndarray | None) -> list[Done]:
        inputs: dict[Read, Future] = {}
        blocks: list[Future] = []
        reports: list[Future] = []
        try:
            for batch in self._ship(tasks, inputs):
                blocks += self._wait(self._submit(stage, batch, inputs))
            if result is None:
                reports = self._wait(self._ask_how_made(blocks))
                made = self._wait(self._gather(reports, direct=False))
                kept, blocks = blocks, []
                return [_done(how, block) for how, block in zip(made, kept, strict=True)]
            return list(self._collect(stage, tasks, blocks, result))
        finally:  # Dask drops a task that nobody holds, which is how a cancelled request stops
            for future in (*blocks, *reports):
                future.release()

    def fetch(self, block: Future, into: np.ndarray | None) -> np.ndarray:
        (fetched,) = self._fetch([block])
        if into is not None:
            into[...] = fetched.to_host().reshape(into.shape)
        return fetched.to_host()

    def _collect(self, stage: Stage, tasks: Sequence[Task], blocks: list[Future], result: np.ndarray) -> Iterator[Done]:
        count = max(1, _BATCH_BYTES // max(1, stage.space.result_bytes(stage.blocking.sizes)))
        for first in range(0, len(tasks), count):
            some = slice(first, first + count)
            for task, future, block in zip(tasks[some], blocks[some], self._fetch(blocks[some]), strict=True):
                result[task.slices] = block.to_host().reshape(result[task.slices].shape)
                future.release()
                yield _done(block.made, None)

    def _ship(self, tasks: Sequence[Task], inputs: dict[Read, Future]) -> Iterator[list[Task]]:
        """Give the tasks in batches, each once its input blocks are on the cluster and in `inputs`."""
        batch: list[Task] = []
        missing: dict[tuple[Tensor, Window | None], tuple[str, list[Read]]] = {}
        nbytes = 0
        for task in tasks:
            batch.append(task)
            for read in (read for launch in task.launches for read in launch.reads if read not in inputs):
                if isinstance(read.source, Selection):
                    read.source.note()["cached"] = False
                elif isinstance(read.source, Future):
                    inputs[read] = read.source
                elif (found := self._resident(read)) is not None:
                    inputs[read] = found
                else:
                    key = read.source, read.packed[0]
                    nbytes += 0 if key in missing else read.nbytes
                    missing.setdefault(key, (self.where(task.place)["worker"], []))[1].append(read)
            if nbytes >= _BATCH_BYTES or task is tasks[-1]:
                for key, future in self._scatter({key: address for key, (address, _) in missing.items()}):
                    inputs.update(dict.fromkeys(missing[key][1], future))
                yield batch
                batch, missing, nbytes = [], {}, 0

    def _resident(self, read: Read) -> Future | None:
        found = self._cluster.blocks.get(read.source.storage, read.packed[0])
        return found if found is not None and found.client is self._client and found.status == "finished" else None

    def _scatter(
        self, wanted: Mapping[tuple[Tensor, Window | None], str]
    ) -> list[tuple[tuple[Tensor, Window | None], Future]]:
        keys, blocks = defaultdict(list), defaultdict(list)
        for (tensor, window), address in wanted.items():
            self._check()
            cells = tensor.data if window is None else np.ascontiguousarray(window.of(tensor.data)).reshape(-1)
            keys[address].append((tensor, window))
            blocks[address].append(worker.Block(cells))

        async def send() -> list[list[Future]]:
            sends = (self._client.scatter(own, workers=[at], direct=True, hash=False) for at, own in blocks.items())
            return await asyncio.gather(*sends)

        shipped, resident = [], self._cluster.blocks
        for address, futures in zip(blocks, self._wait(send(), blocks.keys()) if blocks else (), strict=True):
            for key, block, future in zip(keys[address], blocks[address], futures, strict=True):
                resident.put(key[0].storage, key[1], future, block.to_host().nbytes)
                self.shipped[key[0]] += block.to_host().nbytes
                shipped.append((key, future))
        while resident.nbytes > _RESIDENT_SHARE * sum(each.memory for each in self._workers):
            resident.evict()
        return shipped

    async def _submit(self, stage: Stage, tasks: Sequence[Task], inputs: Mapping[Read, Future]) -> list[Future]:
        futures = []
        for task in tasks:
            numbers: dict[Future, int] = {}
            launches = []
            for step, reads, dtype in task.launches:
                cells = [read.cells if isinstance(read.source, Future) else read.packed[1] for read in reads]
                own: list[int | SentSelection] = [
                    numbers.setdefault(inputs[read], len(numbers)) if read in inputs else SentSelection.of(read.source)
                    for read in reads
                ]
                launches.append((step, list(zip(own, cells, strict=True)), dtype))
            futures.append(
                self._client.submit(
                    worker.compute,
                    worker.Recipe(launches),
                    *numbers,
                    key=f"{stage.description['op']}-{uuid.uuid4().hex}",
                    workers=[self.where(task.place)["worker"]],
                    allow_other_workers=True,
                )
            )
            await asyncio.sleep(0)
        return futures

    async def _ask_how_made(self, blocks: Sequence[Future]) -> list[Future]:
        return self._client.map(worker.made, blocks, pure=False)

    def _fetch(self, blocks: list[Future]) -> list[worker.Block]:
        self._wait(self._finished(blocks))
        return self._wait(self._gather(blocks, direct=True), self._cluster.workers.keys())

    async def _finished(self, futures: Sequence[Future]) -> None:
        with self._client.as_current():
            await wait(futures)

    async def _gather(self, futures: list[Future], direct: bool) -> list[Any]:
        return await self._client.gather(futures, direct=direct)

    def _wait(self, work: Coroutine[Any, Any, T], peers: Collection[str] = ()) -> T:
        """Wait for Dask while the request lasts and there are workers. A transfer also needs its `peers`."""
        running = self._cluster.begin(_reported(work, self._cluster, {each.address for each in self._workers}))
        try:
            while not (concurrent.futures.wait([running], POLL_S).done or running.cancelled()):
                self._check()
                if not (alive := self._cluster.workers):
                    raise ClusterUnusable("it has no workers left")
                if not (self._link.is_open and all(address in alive for address in peers)):
                    raise BlocksLost
            if running.cancelled():
                raise BlocksLost
            return running.result()
        finally:
            running.cancel()


async def _reported(work: Coroutine[Any, Any, T], cluster: Connection, expected: set[str]) -> T:
    """Turn the many ways in which Dask fails into the two that the caller acts on."""
    try:
        return await work
    except Exception as error:
        await cluster.refresh()
        # A connection can break before the scheduler has noticed that its worker is gone.
        lost = isinstance(error, concurrent.futures.CancelledError | CommClosedError)
        if lost or not expected <= cluster.workers.keys():
            raise BlocksLost from None
        raise ClusterUnusable(f"a worker reported {type(error).__name__}: {error}") from None


def _done(made: tuple[str, str, str], block: Future | None) -> Done:
    address, device, kernel = made
    return Done((("device", device), ("worker", address)), kernel, block)
