"""A Flight exchange with a server that does no work, which is the least that any request can take."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from pyarrow import flight

from einquery_server.cli.launch import HOST


class _Server(flight.FlightServerBase):
    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        writer.write_metadata(b"done")


@contextlib.contextmanager
def bare_exchange() -> Iterator[Callable[[], None]]:
    """Gives a function that makes one exchange, with a server in another process."""
    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    process = spawning.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    with ours, flight.connect(f"grpc://{HOST}:{ours.recv()}") as client:

        def exchange() -> None:
            writer, reader = client.do_exchange(flight.FlightDescriptor.for_command(b"ask"))
            reader.read_chunk()
            writer.close()

        yield exchange
    process.join()


def _serve(pipe: Connection) -> None:
    with _Server(f"grpc://{HOST}:0") as server:
        pipe.send(server.port)
        pipe.poll(None)  # until the other end is closed
