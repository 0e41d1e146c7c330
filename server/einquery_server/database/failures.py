"""DuckDB's errors, as a client is told about them."""

from __future__ import annotations

import re
from collections.abc import Iterator

import duckdb
import pyarrow as pa

from einquery_server.context import Context
from einquery_server.errors import RequestError

# An error in the middle of a stream comes through Arrow, with DuckDB's message but not its class.
DUCKDB_ERRORS = (duckdb.Error, pa.ArrowException, OSError)

_MAX_MESSAGE = 4000
_KIND = re.compile(r"([A-Za-z ]+?) Error: ")
_CODES = {
    "Parser": ("syntax_error", 400),
    "Syntax": ("syntax_error", 400),
    "Binder": ("bind_error", 400),
    "Catalog": ("catalog_error", 400),
    "Dependency": ("conflict", 409),
    "Constraint": ("constraint_violation", 409),
    "TransactionContext": ("transaction_error", 400),
    "Conversion": ("conversion_error", 400),
    "Mismatch Type": ("conversion_error", 400),
    "Out of Range": ("out_of_range", 400),
    "Not implemented": ("not_supported", 400),
    "IO": ("io_error", 400),
    "INTERNAL": ("database_error", 500),
    "FATAL": ("database_error", 500),
}
_OUT_OF_MEMORY = re.compile(  # a commit words it its own way
    r"Out of Memory Error|TransactionContext Error: .*(failed to (allocate|pin)|could not allocate)"
)
_DISK_FAULT = re.compile(r"No space left on device|Disk quota exceeded|Could not (write|fsync)")


def batches_of(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """A result's batches. However late DuckDB fails, its error is a `duckdb.Error`."""
    try:
        yield from reader
    except (pa.ArrowException, OSError) as error:
        if _KIND.match(str(error)):
            raise duckdb.Error(str(error)) from error
        raise


def is_out_of_memory(error: BaseException) -> bool:
    return bool(_OUT_OF_MEMORY.match(str(error)))


def request_error(error: BaseException, context: Context) -> RequestError:
    try:
        context.check()
    except RequestError as stopped:
        return stopped
    message = str(error).partition("\n\nStack Trace:")[0][:_MAX_MESSAGE]
    kind = match[1] if (match := _KIND.match(message)) else ""
    if "Max expression depth limit" in message[:100] or message.startswith("Recursion level in ArrowSchema"):
        what = (
            "the SQL nests deeper than the limit max_sql_depth"
            if kind
            else "a column's type nests too deeply for Arrow"
        )
        return RequestError("too_large", what, 413)
    if not kind and not isinstance(error, duckdb.Error | pa.ArrowNotImplementedError):
        raise error  # the server's own fault
    headline = message.partition("\n")[0]
    if is_out_of_memory(error):  # the rest of DuckDB's message advises settings that SQL may not change here
        limits = "DuckDB has what other work leaves of the server's memory (--memory), up to --duckdb-memory"
        return RequestError("out_of_memory", f"{headline}. {limits}", 422)
    if kind == "Permission":
        return forbidden(f"SQL may read files only in the folders named by --read-dirs, and write none. {headline}")
    if kind == "Catalog" and "already exists" in headline:
        return RequestError("already_exists", message, 409)
    if kind == "Catalog" and "Scalar Function with name grad does not exist" in headline:
        return RequestError("invalid_gradient", "grad() works only in a SELECT, CREATE TABLE AS or INSERT ... SELECT")
    if kind == "Catalog" and "does not exist" in headline:
        return RequestError("unknown_name", message)
    if kind in ("TransactionContext", "Invalid Input") and "read-only mode" in headline and context.read_only:
        return read_only()
    if kind in ("IO", "TransactionContext") and _DISK_FAULT.search(headline):
        return RequestError("disk_error", message, 507)
    if kind in ("TransactionContext", "Catalog") and "conflict" in headline.lower():
        return RequestError("write_conflict", message, 409)
    code, status = _CODES.get(kind, ("invalid_input", 400))
    return RequestError(code, message, status)


def forbidden(message: str) -> RequestError:
    return RequestError("forbidden", message, 403)


def read_only() -> RequestError:
    return RequestError("read_only", "this token is read-only, and the request would change the database", 403)
