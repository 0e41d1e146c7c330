"""The answer to a query, in whichever form the caller wants."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import os
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from einquery import display, grid, keys, text
from einquery.dense import Dense, holds_complex
from einquery.errors import Error, reported
from einquery.origins import Origins

if TYPE_CHECKING:
    import pandas
    import polars
    import xarray


class Result:
    """Held in the client's memory, so it outlives its connection. `stats` says what ran where."""

    def __init__(
        self, data: Dense | pa.Table, stats: dict[str, Any], sources: list[dict[str, Any]], is_einsum: bool
    ) -> None:
        self._data = data
        self._sources = sources
        self._is_einsum = is_einsum
        self.stats = display.Plan(stats)

    @functools.cached_property
    def _origins(self) -> Origins:
        return Origins(self._sources)

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self._data.schema.remove_metadata()

    @property
    def num_rows(self) -> int:
        return int(self._data.num_rows)

    def to_arrow(self) -> pa.Table:
        with reported("make an Arrow table"):
            table = self._data.to_table() if isinstance(self._data, Dense) else self._data
            return table.replace_schema_metadata(None)

    def to_pandas(self) -> pandas.DataFrame:
        with reported("make a pandas DataFrame"):
            return self.to_arrow().to_pandas()

    def to_polars(self) -> polars.DataFrame:
        with reported("make a Polars DataFrame"):
            import polars

            table = self.to_arrow()
            columns = [keys.plain(c.combine_chunks()) if pa.types.is_interval(c.type) else c for c in table.columns]
            return polars.DataFrame(pa.table(columns, table.schema.names))

    def to_csv(self, target: str | os.PathLike[str] | IO[Any], *, spreadsheet_safe: bool = False) -> None:
        """Write UTF-8 CSV to a path or an open file. `spreadsheet_safe` keeps text from being run as a formula."""
        with reported("write CSV"), contextlib.ExitStack() as stack:
            file = stack.enter_context(open(target, "wb")) if isinstance(target, str | os.PathLike) else target
            for chunk in text.csv_chunks(self.schema, self._batches(), spreadsheet_safe):
                file.write(str(chunk, "utf-8") if isinstance(file, io.TextIOBase) else chunk)

    def to_numpy(self, dims: Sequence[str] | None = None, value: str | None = None, fill: Any = None) -> np.ndarray:
        """The N-d array, with an axis for each key column, and a last one if the values are vectors of one length.

        Absent and NULL cells are `fill`, or else NaN.
        """
        with reported("make an array"):
            (array,) = self._grid(dims, value, fill, single=True).values.values()
            return array

    def to_xarray(
        self, dims: Sequence[str] | None = None, value: str | Sequence[str] | None = None, fill: Any = None
    ) -> xarray.DataArray | xarray.Dataset:
        """As `to_numpy`, with labels and attributes. Several value columns, or a list as `value`, give a Dataset."""
        with reported("make an xarray object"):
            found = self._grid(dims, value, fill, single=False)
            several = len(found.values) > 1 or not (value is None or isinstance(value, str))
            return self._origins.to_xarray(found, several)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.to_numpy(), dtype, copy=copy)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.RecordBatchReader.from_batches(self.schema, self._batches()).__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        return display.rows_as_text(self._head(), self.num_rows, self.stats)

    def _repr_html_(self) -> str:
        return display.rows_as_html(self._head(), self.num_rows, self.stats)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        if isinstance(self._data, Dense):
            return dataclasses.replace(self._data, schema=self.schema).batches()
        return iter(self._data.to_batches())

    def _head(self) -> pa.Table:
        head: list[pa.RecordBatch] = []
        for batch in self._batches():
            head.append(batch.slice(0, display.MAX_ROWS))
            if sum(piece.num_rows for piece in head) >= display.MAX_ROWS:
                break
        return pa.Table.from_batches(head, self.schema).slice(0, display.MAX_ROWS)

    def _grid(
        self, dims: Sequence[str] | None, value: str | Sequence[str] | None, fill: Any, single: bool
    ) -> grid.Grid:
        names = self.schema.names
        if not names or len(set(names)) < len(names):
            raise Error(f"an array needs columns with different names, not ({', '.join(names)}); use AS", "ambiguous")
        axes, values = self._named(dims), self._named(value)
        dense = self._data if isinstance(self._data, Dense) else None
        dense_keys = None if dense is None else grid.dense_keys(dense)
        if axes is None:
            axes = dense_keys if dense_keys is not None else self._infer(values)
            axes = [name for name in axes if name not in (values or ())]
        values = [name for name in names if name not in axes] if values is None else values
        if not values or set(values) & set(axes):
            raise Error(f"dims ({', '.join(axes)}) must leave out a value column, among ({', '.join(names)})")
        if single and len(values) > 1:
            raise Error(f"there are several value columns ({', '.join(values)}); pick one with value=", "ambiguous")
        orders = self._origins.orders(axes)
        if dense is not None and dense_keys is not None and sorted(axes) == sorted(dense_keys):
            found = grid.from_dense(dense, axes, values, fill, None if self._is_einsum else orders)
            if found is not None:
                return found
        table = self.to_arrow()
        if dims is None and len(names) == 1 and table.num_rows > 1:  # a lone column: its rows are the axis
            table, axes = table.append_column(f"{names[0]}_row", [np.arange(table.num_rows)]), [f"{names[0]}_row"]
        return grid.from_rows(table, axes, values, fill, orders)

    def _infer(self, values: list[str] | None) -> list[str]:
        known_keys = self._origins.dims - set(values or ())
        nested = {field.name for field in self.schema if grid.holds_vectors(field.type) or holds_complex(field.type)}
        return keys.infer(self.to_arrow(), known_keys, self._origins.variables | set(values or ()) | nested)

    def _named(self, given: str | Sequence[str] | None) -> list[str] | None:
        if given is None:
            return None
        chosen = [given] if isinstance(given, str) else list(given)
        for name in chosen:
            if name not in self.schema.names or chosen.count(name) > 1:
                raise Error(f"{name!r} is repeated, or is not one of the columns ({', '.join(self.schema.names)})")
        return chosen
