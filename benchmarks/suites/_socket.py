"""What one loopback connection takes to carry some bytes, with no protocol and no work."""

from __future__ import annotations

import multiprocessing
import socket

import pyarrow as pa

from benchmarks.harness import median_ms
from einquery_server.cli.launch import HOST

PIECE_BYTES = 1 << 20


def bare_socket_ms(size: int) -> float:
    """From another process, which sends one cached piece again and again, into one new buffer."""
    with socket.create_server((HOST, 0)) as listener:
        ours = socket.create_connection(listener.getsockname())
        with listener.accept()[0] as theirs:
            sender = multiprocessing.get_context("spawn").Process(target=_send, args=(theirs, size), daemon=True)
            sender.start()

    def fetch() -> None:
        ours.sendall(b"?")
        if ours.recv_into(memoryview(pa.allocate_buffer(size)), size, socket.MSG_WAITALL) != size:
            raise AssertionError("the bare transfer lost bytes")

    with ours:
        taken = median_ms(fetch, warmups=3)
    sender.join()
    return taken


def _send(end: socket.socket, size: int) -> None:
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    piece = memoryview(b"x" * PIECE_BYTES)
    while end.recv(1):
        for sent in range(0, size, PIECE_BYTES):
            end.sendall(piece[: size - sent])
