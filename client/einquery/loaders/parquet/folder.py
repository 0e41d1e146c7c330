"""A folder of Parquet files as one table. Subfolders named `key=value` add columns, which are typed as in DuckDB."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from einquery import names, sizes
from einquery.errors import Error, reported
from einquery.loaders.parquet.reader import read
from einquery.names import Note

_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")
_DATE = r"\d{4}-\d\d-\d\d"
_KEY_TYPES = (
    (r"0|-?[1-9]\d*", pa.int64()),
    (_DATE, pa.date32()),
    (_DATE + r"([ T]\d\d:\d\d(:\d\d(\.\d{1,9})?)?)?", pa.timestamp("us")),
)


def read_folder(root: Path, note: Note) -> pa.RecordBatchReader:
    """A column that some files lack is NULL in their rows. A key that a file also holds is read from the file."""
    paths = _files(root, note)
    spelling: dict[bytes, str] = {}  # SQL ignores case, so a column is known by the first spelling that is met

    def spelt(name: str) -> str:
        return spelling.setdefault(names.folded(name), name)

    schemas = []
    for path in paths:
        with _opened(path) as rows:
            schemas.append(
                pa.schema(map(pa.Field.with_name, rows.schema, map(spelt, names.columns(rows.schema.names))))
            )
    keys = [{spelt(key): value for key, value in _keys(path.relative_to(root))} for path in paths]
    schema = _unified(schemas)
    columns = {key: _typed([own.get(key) for own in keys]) for key in sorted({key for own in keys for key in own})}
    for key, column in columns.items():
        if key not in schema.names:
            schema = schema.append(pa.field(key, column.type))
        elif any(key not in own.names for own in schemas):
            texts = [None if key in own.names else found.get(key) for own, found in zip(schemas, keys, strict=True)]
            columns[key] = pa.array(texts, pa.string()).cast(schema.field(key).type)

    def batches() -> Iterator[pa.RecordBatch]:
        for at, path in enumerate(paths):
            with _opened(path) as rows:
                for batch, _ in itertools.chain.from_iterable(map(sizes.pieces, rows)):
                    held = dict(zip(schemas[at].names, batch.columns, strict=True))
                    for field in schema:
                        if field.name not in held:
                            value = columns[field.name][at] if field.name in columns else pa.scalar(None, field.type)
                            held[field.name] = pa.repeat(value, batch.num_rows)
                    yield pa.record_batch([held[field.name].cast(field.type) for field in schema], schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


def _files(root: Path, note: Note) -> list[Path]:
    """Names that start with a dot or an underscore are writers' own, such as _SUCCESS and _temporary."""

    def fail(error: OSError) -> None:
        raise error

    found: list[Path] = []
    others: list[Path] = []
    for folder, subfolders, files in os.walk(root, onerror=fail, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if "=" in name or name[0] not in "._")
        if any(b'"remove"' in log.read_bytes() for log in Path(folder).glob("_delta_log/*.json")):
            raise Error(f"{folder} is a Delta table whose files still hold deleted rows; export it as Parquet first")
        for path in (Path(folder, name) for name in sorted(files) if name[0] not in "._"):
            with path.open("rb") as file:
                is_parquet = path.suffix.lower() in (".parquet", ".pq") or file.read(4) in (b"PAR1", b"PARE")
            (found if is_parquet else others).append(path)
    if not found:
        raise Error(f"{root} is a folder, but neither a Zarr store nor a Parquet data set")
    if others:
        more = f", and {len(others) - 1:,} more like it" if others[1:] else ""
        note(f"skipped {others[0].relative_to(root)}, which is not Parquet{more}")
    return sorted(found, key=str)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pa.RecordBatchReader]:
    with reported(f"read {path}"), path.open("rb") as file:
        yield read(file)


def _keys(path: Path) -> Iterator[tuple[str, str | None]]:
    for key, equals, value in (part.partition("=") for part in path.parent.parts):
        if key and equals:
            yield urllib.parse.unquote(key), None if value in _NULLS else urllib.parse.unquote(value)


def _typed(texts: list[str | None]) -> pa.Array:
    column = pa.array(texts, pa.string())
    for pattern, kind in _KEY_TYPES if column.null_count < len(column) else ():
        if all(text is None or re.fullmatch(pattern, text) for text in texts):
            with contextlib.suppress(pa.ArrowInvalid):
                return column.cast(kind)
    return column


def _unified(schemas: list[pa.Schema]) -> pa.Schema:
    """Every column, in the widest of its types."""
    kinds: dict[str, dict[pa.DataType, pa.Field]] = {}
    for field in itertools.chain.from_iterable(schemas):
        kinds.setdefault(field.name, {}).setdefault(field.type, field.with_nullable(True))
    return pa.schema(_widest(list(fields.values())) for fields in kinds.values())


def _widest(fields: list[pa.Field]) -> pa.Field:
    if not all(pa.types.is_dictionary(field.type) or pa.types.is_null(field.type) for field in fields):
        fields = [f.with_type(f.type.value_type) if pa.types.is_dictionary(f.type) else f for f in fields]
    if any(getattr(field.type, "unit", None) == "us" for field in fields):  # nanoseconds do not reach every year
        fields = [f.with_type(pa.timestamp("us")) if f.type == pa.timestamp("ns") else f for f in fields]
    try:
        return pa.unify_schemas([pa.schema([field]) for field in fields], promote_options="permissive")[0]
    except pa.ArrowException:
        kinds = " in some files and ".join(str(field.type) for field in fields[:2])
        raise Error(f"the column {fields[0].name!r} is {kinds} in others; load them separately") from None
