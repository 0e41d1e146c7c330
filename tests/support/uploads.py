"""The bytes of uploads, and the client's protocol spoken by hand, so that tests can break it."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from pyarrow import flight

from einquery import wire


def ipc(table, writer=pa.ipc.new_stream, compression=None):
    sink = io.BytesIO()
    with writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as stream:
        stream.write_table(table)
    return sink.getvalue()


def parquet_file(table, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file, **options)
    return file


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def open_exchange(client, **command):
    return client.do_exchange(flight.FlightDescriptor.for_command(json.dumps({"einquery": 1, **command})))


def exchange(client, segments=(), commit=True, **command):
    """Send a command and bytes, and return the server's first message."""
    writer, reader = open_exchange(client, **command)
    with writer:
        writer.begin(wire.SCHEMA)
        for batch in wire.batches(segments):
            writer.write_batch(batch)
        if commit:
            writer.write_metadata(wire.COMMIT)
        writer.done_writing()
        return next(iter(list(reader)), None)
