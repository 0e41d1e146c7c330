"""Parquet: one file, or a folder of them."""

from __future__ import annotations

from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet

_BUFFER_BYTES = 1 << 20


def read(file: IO[bytes]) -> pa.RecordBatchReader:
    stored = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    return pa.RecordBatchReader.from_batches(stored.schema_arrow, stored.iter_batches())


def read_folder(path: Path) -> pa.RecordBatchReader:
    """Folders named `key=value` add a column. A column that some files lack is NULL in their rows."""
    from pyarrow.dataset import dataset

    found = dataset(path, format="parquet", partitioning="hive")
    schemas = [found.schema, *(fragment.physical_schema for fragment in found.get_fragments())]
    schema = pa.unify_schemas(schemas, promote_options="permissive")  # pyarrow alone goes by the first file
    whole = dataset(path, schema, format="parquet", partitioning="hive")
    batches = (
        batch
        for fragment in whole.get_fragments()
        for batch in fragment.to_batches(schema=schema, batch_readahead=1, use_threads=False)
    )
    return pa.RecordBatchReader.from_batches(schema, batches)
