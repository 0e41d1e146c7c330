"""The body of a PUT: spooled to disk, then read by its Content-Type."""

from __future__ import annotations

import asyncio
import contextlib
import gzip
import math
import mmap
import tempfile
import tokenize
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from starlette.requests import Request

from einquery import arrays
from einquery.dense import Dense
from einquery_server.api.admission import Job
from einquery_server.api.http.work import FLUSH_BYTES, body_chunks
from einquery_server.api.service import too_large
from einquery_server.api.uploads import Meter, check_ipc, cut_off, parsing
from einquery_server.errors import RequestError
from einquery_server.settings import Settings

FORMATS = {
    "application/vnd.apache.arrow.stream": "arrow",
    "application/vnd.apache.arrow.file": "arrow",
    "application/x-npy": "npy",
    "application/npy": "npy",
    "application/vnd.apache.parquet": "parquet",
    "application/x-parquet": "parquet",
    "application/parquet": "parquet",
    "text/csv": "csv",
    "text/tab-separated-values": "tsv",
    "application/octet-stream": "binary",
}
_MAGIC = {b"\x93NUMPY": "npy", b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_KNOWN = "application/vnd.apache.arrow.stream, application/x-npy, application/vnd.apache.parquet or text/csv"


def declared_format(request: Request) -> str:
    content_type = request.headers.get("content-type", "application/octet-stream").partition(";")[0].strip().lower()
    if content_type not in FORMATS:
        raise RequestError("unsupported_format", f"Content-Type is {content_type!r}; it must be {_KNOWN}", 415)
    if request.headers.get("content-encoding", "identity").lower() not in ("identity", "gzip"):
        raise RequestError("unsupported_format", "Content-Encoding must be gzip, or absent", 415)
    return FORMATS[content_type]


async def spool(request: Request, job: Job, settings: Settings) -> IO[bytes]:
    """The whole body in a file with no name. A slow client therefore holds no worker and no transaction."""
    file = job.hold(tempfile.TemporaryFile())  # noqa: SIM115
    pending = bytearray()
    with _disk():
        async for chunk in body_chunks(request, settings, "the upload", "max_upload_bytes"):
            job.check()
            pending += chunk
            if len(pending) >= 4 * FLUSH_BYTES:
                await asyncio.to_thread(file.write, pending)
                pending.clear()
        file.write(pending)
        file.seek(0)
    return file


def gunzip(file: IO[bytes], job: Job, settings: Settings) -> IO[bytes]:
    plain, meter = job.hold(tempfile.TemporaryFile()), Meter(settings)  # noqa: SIM115
    with gzip.open(file) as packed:
        while True:
            try:
                chunk = packed.read(FLUSH_BYTES)
            except (OSError, EOFError, zlib.error) as error:
                raise RequestError("invalid_upload", f"cannot read the gzip stream: {error}") from None
            if not chunk:
                break
            job.check()
            meter.add(len(chunk))
            with _disk():
                plain.write(chunk)
    plain.seek(0)
    return plain


@contextlib.contextmanager
def _disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError("no_space", f"the server cannot spool the upload: {error.strerror}", 507) from None


def read(file: IO[bytes], kind: str, dims: list[str] | None, settings: Settings) -> Dense | pa.RecordBatchReader:
    head = file.read(8)
    file.seek(0)
    if not head:
        raise RequestError("invalid_upload", "the upload is empty")
    if kind == "binary":
        kind = next((found for magic, found in _MAGIC.items() if head.startswith(magic)), kind)
    if kind == "npy":
        with parsing("the .npy file"):
            return arrays.dense_from_array(_npy(file, settings), dims)
    if kind == "binary":
        raise RequestError("unsupported_format", f"the format is not recognised; set Content-Type to {_KNOWN}", 415)
    what = {"arrow": "the Arrow data", "parquet": "the Parquet file"}.get(kind, "the CSV file")
    with parsing(what):
        if kind == "arrow":
            reader = _arrow(file, settings)
        elif kind == "parquet":
            reader = _parquet(file, settings)
        else:
            parse = pyarrow.csv.ParseOptions(delimiter="\t" if kind == "tsv" else ",")
            convert = pyarrow.csv.ConvertOptions(null_values=[""], strings_can_be_null=True)
            reader = pyarrow.csv.open_csv(file, parse_options=parse, convert_options=convert)
        return Meter(settings).rows(reader.schema, reader, what)


def _arrow(file: IO[bytes], settings: Settings) -> pa.RecordBatchReader:
    data = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if data[:6].to_pybytes() != b"ARROW1":
        check_ipc(data, settings)
        return pa.ipc.open_stream(pa.PythonFile(file, "r"))  # not the map, whose pages would count as memory in use
    stored = pa.ipc.open_file(pa.PythonFile(file, "r"))
    start = data[:4096].to_pybytes().find(b"\xff\xff\xff\xff")  # the file format wraps a stream
    if start >= 0 and not start % 8:
        check_ipc(data[start:], settings)
    return pa.RecordBatchReader.from_batches(stored.schema, map(stored.get_batch, range(stored.num_record_batches)))


def _parquet(file: IO[bytes], settings: Settings) -> pa.RecordBatchReader:
    stored = pyarrow.parquet.ParquetFile(file, buffer_size=FLUSH_BYTES, pre_buffer=False)
    groups = (stored.metadata.row_group(at) for at in range(stored.num_row_groups))
    Meter(settings).add(sum(group.total_byte_size for group in groups))
    return pa.RecordBatchReader.from_batches(stored.schema_arrow, stored.iter_batches())


def _npy(file: IO[bytes], settings: Settings) -> np.ndarray:
    """The header is checked first: NumPy would allocate whatever it claims."""
    old = np.lib.format.read_magic(file) == (1, 0)
    try:
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    except (SyntaxError, TypeError, tokenize.TokenError) as error:
        raise ValueError(f"its header is damaged ({error})") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    size = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    if size + 8 * sum(shape) > settings.max_dense_bytes:
        raise too_large(f"a dense array of shape {shape}", settings, "max_dense_bytes")
    held = -file.tell() + file.seek(0, 2)
    if held < size:
        raise cut_off(f"the .npy file has {held:,} of its {size:,} bytes")
    if held > size:
        raise ValueError(f"{held - size:,} bytes follow the array")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)
