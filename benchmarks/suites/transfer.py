"""A large warm SQL product, into the client's NumPy array, beside a bare Flight transfer of as many bytes.

The bare transfer comes from another process over four connections. It computes nothing and keeps nothing: its batches
are dropped as they arrive. The faster of two batch sizes counts.
"""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import flight

import einquery
from benchmarks.harness import Bench, Row, median_ms
from benchmarks.suites._server import ran_on
from einquery_server.cli.launch import local_server

PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j"
STREAMS = 4


def run(bench: Bench) -> Iterator[Row]:
    size = 2048 if bench.quick else 4096
    depth = size if bench.on_gpu else 8  # on a CPU, a deep product would hide the transfer
    random = np.random.default_rng(0)
    a, b = random.standard_normal((size, depth)), random.standard_normal((depth, size))
    with (
        bare_server(size * size) as bare,
        local_server("--device", bench.device) as server,
        einquery.connect(server.flight_url, progress=False) as db,
    ):
        db.upload("a", a, dims=("i", "k"))
        db.upload("b", b, dims=("k", "j"))
        first = db.sql(PRODUCT)
        if not np.abs(first.to_numpy() - a @ b).max() < 1e-10:
            raise AssertionError("the product differs from NumPy's")
        ours_ms = median_ms(lambda: db.sql(PRODUCT).to_numpy(), budget_s=1, warmups=3)
        server_ms = db.sql(PRODUCT).stats["elapsed_ms"]
        bare_ms = min(median_ms(lambda rows=rows: bare(rows), budget_s=0.7, warmups=2) for rows in (1 << 17, 1 << 19))

    work = f"{size}x{depth}x{size} DOUBLE in SQL, warm, into an array"
    note = f"on {ran_on(first.stats)}; {size * size * 8 / 1e6:.0f} MB; {server_ms:.1f} ms before the first byte"
    floor, aim = (0.65, 0.9) if bench.on_gpu and not bench.quick else (None, None)
    yield Row(work, ours_ms, "ms", "bare Flight, 4 streams", bare_ms, floor, aim, note)
    if (torch := bench.torch()) is not None:
        x, y = (torch.from_numpy(matrix).to(bench.device) for matrix in (a, b))
        yield Row(work, ours_ms, "ms", "PyTorch (a @ b).cpu()", median_ms(lambda: (x @ y).cpu(), budget_s=0.5))


class _Bare(flight.FlightServerBase):
    def __init__(self, cells: int) -> None:
        super().__init__("grpc://127.0.0.1:0")
        parts = np.split(np.random.default_rng(1).standard_normal(cells), STREAMS)
        self._parts = [pa.table({"v": part}) for part in parts]

    def do_get(self, context: Any, ticket: flight.Ticket) -> flight.RecordBatchStream:
        part, rows = map(int, ticket.ticket.split())
        return flight.RecordBatchStream(pa.Table.from_batches(self._parts[part].to_batches(rows)))


def _serve_bare(cells: int, pipe: Any) -> None:
    server = _Bare(cells)
    pipe.send(server.port)
    server.serve()


@contextlib.contextmanager
def bare_server(cells: int) -> Iterator[Any]:
    """Gives a function that fetches `cells` doubles, in batches of as many rows as it is told."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_serve_bare, args=(cells, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        url = f"grpc://127.0.0.1:{ours.recv()}"
        clients = [flight.FlightClient(url, generic_options=options) for _ in range(STREAMS)]
        with ThreadPoolExecutor(STREAMS) as pool:

            def fetch(rows: int) -> None:
                def part(index: int) -> int:
                    return sum(chunk.data.num_rows for chunk in clients[index].do_get(flight.Ticket(f"{index} {rows}")))

                if sum(pool.map(part, range(STREAMS))) != cells:
                    raise AssertionError("the bare transfer lost rows")

            yield fetch
    finally:
        process.kill()
        process.join()
