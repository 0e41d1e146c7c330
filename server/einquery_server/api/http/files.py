"""The body of a PUT: spooled to disk, then read by its Content-Type."""

from __future__ import annotations

import dataclasses
import email.message
import gzip
import math
import mmap
import os
import tempfile
import typing
import zlib
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pydantic
from starlette.requests import Request

from einquery import arrays, ipc_sizes, names, sizes
from einquery.dense import Dense
from einquery.loaders import arrow, csv, npy, parquet
from einquery_server import memory
from einquery_server.api.admission import Job
from einquery_server.api.http.bodies import spooling
from einquery_server.api.http.work import FLUSH_BYTES
from einquery_server.api.uploads import Meter, parsing
from einquery_server.errors import RequestError
from einquery_server.requests import Mode
from einquery_server.settings import Settings

_ANY = "application/octet-stream"
FORMATS = {
    "application/vnd.apache.arrow.stream": "arrow",
    "application/vnd.apache.arrow.file": "arrow",
    "application/x-npy": "npy",
    "application/x-numpy": "npy",
    "application/npy": "npy",
    "application/vnd.apache.parquet": "parquet",
    "application/x-parquet": "parquet",
    "application/parquet": "parquet",
    "text/csv": "csv",
    "text/tab-separated-values": "tsv",
    _ANY: None,  # recognised by its first bytes
    "application/x-www-form-urlencoded": None,  # what curl says when it is not told
}
_MAGIC = {b"\x93NUMPY": "npy", b"PAR1": "parquet", b"PARE": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_CSV_GROWTH, _CSV_BYTES = 16, 64 << 20  # of its text, and the most that the reader takes for one block
_KNOWN = "application/vnd.apache.arrow.stream, application/x-npy, application/vnd.apache.parquet or text/csv"


_csv_types = typing.get_type_hints(csv.CsvOptions)
_csv_fields: Any = {field.name: (_csv_types[field.name], field.default) for field in dataclasses.fields(csv.CsvOptions)}
_CsvParameters: Any = pydantic.create_model("CsvParameters", **_csv_fields)


class Parameters(_CsvParameters):
    model_config = pydantic.ConfigDict(extra="forbid")

    mode: Mode = "create"
    dims: str | None = pydantic.Field(None, description="The key columns, or an array's axes, separated by commas")


class Upload:
    """What a PUT says of its body, checked before any of that is read."""

    def __init__(self, request: Request, parameters: Parameters) -> None:
        header = email.message.Message()
        header["content-type"] = request.headers.get("content-type", _ANY)
        content_type, charset = header["content-type"].partition(";")[0].strip().lower(), header.get_content_charset()
        if content_type not in FORMATS:
            raise RequestError("unsupported_format", f"Content-Type is {content_type!r}; it must be {_KNOWN}", 415)
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip"):
            raise RequestError("unsupported_format", "Content-Encoding must be gzip, or absent", 415)
        self.kind = FORMATS[content_type]
        self.gzipped = encoding == "gzip"
        self.mode = parameters.mode
        self.dims = [name.strip() for name in parameters.dims.split(",")] if parameters.dims else None
        self.notes: list[str] = []  # what the reader assumed or skipped
        options = parameters.model_dump(include=set(_csv_fields), exclude_defaults=True)
        if options and self.kind not in ("csv", "tsv"):
            raise RequestError("invalid_request", f"{', '.join(options)} applies only to CSV")
        if charset not in (None, "utf-8"):  # many tools claim UTF-8 whatever they send
            options.setdefault("encoding", charset)
        with parsing("the parameters"):
            self.csv = csv.CsvOptions(**options)

    def note(self, text: str) -> None:
        self.notes.append(csv.for_http(text))


def _gunzip(file: IO[bytes], job: Job, settings: Settings) -> IO[bytes]:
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
            with spooling():
                plain.write(chunk)
    plain.seek(0)
    return plain


def read(file: IO[bytes], upload: Upload, job: Job, settings: Settings) -> Dense | pa.RecordBatchReader:
    file = _gunzip(file, job, settings) if upload.gzipped else file
    head = file.read(8)
    file.seek(0)
    if not head:
        raise RequestError("invalid_upload", "the upload is empty")
    kind = upload.kind or next((found for magic, found in _MAGIC.items() if head.startswith(magic)), None)
    if kind is None:
        raise RequestError("unsupported_format", f"the format is not recognised; set Content-Type to {_KNOWN}", 415)
    what = {"arrow": "the Arrow data", "parquet": "the Parquet file", "npy": "the .npy file"}.get(kind, "the CSV file")
    meter = Meter(settings)

    def admit(total: int, held: int) -> None:
        job.check()
        meter.foresee(total, held)

    with parsing(what):
        if kind == "npy":
            return _read_array(file, upload.dims, meter)
        if kind == "arrow":
            ipc_sizes.check(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), admit)
            reader = arrow.read(file)
        elif kind == "parquet":
            reader = parquet.read(file, admit, min(sizes.PIECE_BYTES, settings.max_dense_bytes // 4))
        else:
            memory.expect(min(_CSV_GROWTH * os.fstat(file.fileno()).st_size, _CSV_BYTES), "reading the CSV file")
            reader = csv.read(file, upload.csv, tabs=kind == "tsv", note=upload.note, check=job.check)
        rows = meter.decoded_rows(reader.schema, reader, what)
    names.columns(rows.schema.names, upload.note)  # as they will be stored
    return rows


def _read_array(file: IO[bytes], dims: list[str] | None, meter: Meter) -> Dense:
    shape, dtype = npy.check(file)
    arrays.check_number(dtype)
    arrays.axis_names(dims, len(shape))
    size, what = math.prod(shape) * dtype.itemsize + 8 * sum(shape), f"a dense array of shape {shape}"
    meter.limit(size, what)
    with memory.reserve(size, what):
        array = npy.read(file)
        if not dtype.isnative:
            array = array.byteswap(inplace=True).view(dtype.newbyteorder())
        with memory.reserve(0 if array.flags.c_contiguous else array.nbytes, f"reordering {what}"):
            return arrays.dense_from_array(np.asarray(array, order="C"), dims)
