"""Readers of data files, one module a format. `einquery load` and the server's PUT share them. None runs pickle."""

from einquery.loaders.csv import CsvOptions
from einquery.loaders.files import FORMATS, Loaded, load

__all__ = ["FORMATS", "CsvOptions", "Loaded", "load"]
