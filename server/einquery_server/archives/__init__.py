"""Zarr stores and NetCDF files that are read where they lie, a chunk at a time.

`files` and `objects` reach the bytes, `zarr` and `netcdf` make variables of them, and `tables` arranges those as the
loaders do. A request reads chunks through its `Reading`.
"""

from einquery_server.archives.attachment import Attachment, Source
from einquery_server.archives.reading import Archives, Reading
from einquery_server.archives.tables import AttachedTable, ChunkedColumn

__all__ = ["Archives", "AttachedTable", "Attachment", "ChunkedColumn", "Reading", "Source"]
