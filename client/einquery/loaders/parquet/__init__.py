"""Parquet: one file or a folder of them, read in batches whose size is known before they are decoded."""

from einquery.loaders.parquet.folder import read_folder
from einquery.loaders.parquet.reader import read

__all__ = ["read", "read_folder"]
