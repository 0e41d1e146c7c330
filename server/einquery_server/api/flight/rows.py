"""Rows in and out of the calls that any Flight client makes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa
from pyarrow import flight

from einquery import wire
from einquery_server.api.admission import Job
from einquery_server.api.encodings import schema_with_stats
from einquery_server.api.flight.calls import Call
from einquery_server.api.small_results import peek
from einquery_server.results import Result


def result_stream(call: Call, job: Job, result: Result, schema: pa.Schema) -> flight.FlightDataStream:
    """The result's rows, cast to `schema`, which is given the stats."""
    differs, batches = schema != result.schema, peek(result)
    schema = schema.with_metadata(schema_with_stats(result).metadata)
    cast = (batch.cast(schema) if differs else batch for batch in batches)
    if not isinstance(batches, list):
        return stream(call, job, schema, cast)
    job.close()
    return flight.RecordBatchStream(pa.Table.from_batches(cast, schema))


def stream(call: Call, job: Job, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> flight.FlightDataStream:
    """gRPC asks for each batch once the client has room for it. In between, the job is waiting on the client."""

    def paced() -> Iterator[pa.Table]:
        with call:
            job.resume()
            for batch in batches:
                for piece in wire.slices(batch):
                    if piece.num_rows:
                        with job.waiting():
                            # A bare batch would be sent without its dictionaries.
                            yield pa.Table.from_batches([piece], schema)
            job.close()

    job.pause()
    return flight.GeneratorStream(schema, paced())
