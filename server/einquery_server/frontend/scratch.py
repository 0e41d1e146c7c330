"""Work on labels that only DuckDB can be trusted with: expressions over them, their equality and their order."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from einquery_server import memory
from einquery_server.database import literal
from einquery_server.database.failures import batches_of
from einquery_server.database.reading import start_reading
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import unparse
from einquery_server.frontend.bound.bound_plan import Unbound, bind
from einquery_server.frontend.bound.types import BIGINT, SqlType
from einquery_server.graph.declined import Declined
from einquery_server.graph.variables import Variable
from einquery_server.tensor.host import one_array, to_numbers
from einquery_server.tensor.source import encode

_CONFIG: dict[str, Any] = {"enable_external_access": False, "python_enable_replacements": False, "temp_directory": ""}
_BATCH_ROWS = 1 << 20
_SORTED_ROW_BYTES = 128
_COMPARED_AS_HELD = {"VARCHAR", "BLOB", "UUID", "ENUM", "DATE", "TIME", "JSON"}


class Scratch:
    """An empty database of its own, so that an error here costs no request its transaction."""

    def __init__(self, memory_limit: int, batch_bytes: int) -> None:
        """Its queries reserve their own memory. The limit is for one that needs far more than its inputs suggest."""
        self._connection = duckdb.connect(config={**_CONFIG, "memory_limit": f"{memory_limit}B"})
        self._batch_bytes = batch_bytes
        self._threads = threading.local()
        self.constant = functools.lru_cache(4096)(self._constant)
        self.arrow_type = functools.lru_cache(1024)(self._arrow_type)
        self.type_names = functools.lru_cache(1024)(self._duckdb_types)
        self.check_round_trip = functools.lru_cache(4096)(self._check_round_trip)
        self._lock = threading.Lock()  # a connection takes one caller at a time, even to make a cursor
        self._warming = threading.Thread(target=self._warm_up, name="warm-up")
        self._warming.start()

    @functools.cached_property
    def aggregate_functions(self) -> frozenset[str]:
        query = "SELECT DISTINCT function_name FROM duckdb_functions() WHERE function_type = 'aggregate'"
        return frozenset(name for (name,) in self._cursor("UTC").execute(query).fetchall())

    def _duckdb_types(self, types: tuple[SqlType, ...]) -> list[str]:
        return list(map(str, self._cursor("UTC").sql(unparse.null_row(map(str, range(len(types))), types)).types))

    def _warm_up(self) -> None:
        """Pay now what the first query would: Arrow imports pandas the first time that it builds an array."""
        pa.array([0]).to_numpy()
        _ = self.aggregate_functions

    def close(self) -> None:
        self._warming.join()
        self._connection.close()

    def evaluate(self, expr: e.Expr, inputs: Sequence[pa.Array], types: Sequence[SqlType], timezone: str) -> pa.Array:
        self.check_round_trip(expr, tuple(types))
        return self.select(unparse.expression(expr), inputs, types, timezone)

    def row(self, sql: str, params: list[Any], timezone: str = "UTC") -> tuple[Any, ...]:
        try:
            return self._cursor(timezone).execute(sql, params).fetchall()[0]
        except duckdb.Error as error:
            raise Declined(f"DuckDB refuses one of its arguments ({first_line(error)})") from None

    def value(self, text: str, timezone: str) -> pa.Array:
        """An expression that reads no column, in an array of one."""
        try:
            return self._cursor(timezone).sql(f"SELECT {text}").to_arrow_table().column(0).combine_chunks()
        except duckdb.Error as error:
            raise Declined(f"an expression fails ({first_line(error)})") from None

    def classes(self, labels: pa.Array, sql_type: SqlType) -> np.ndarray:
        """Small numbers that are equal where SQL's grouping holds the labels to be."""
        memory.expect(32 * len(labels), "comparing keys")
        if sql_type.is_float:
            numbers, valid = to_numbers(labels)
            labels = pa.array(
                np.where(np.isnan(numbers), np.nan, numbers + 0.0), mask=None if valid is None else ~valid
            )
        elif not (sql_type.is_exact or sql_type.id in _COMPARED_AS_HELD or sql_type.id.startswith("TIMESTAMP")):
            return self.ranks(labels, sql_type)
        return encode(labels)[0].astype(np.int64)

    def ranks(
        self, labels: pa.Array, sql_type: SqlType, descending: bool = False, nulls_first: bool = False
    ) -> np.ndarray:
        """Each label's place, from 0, among the distinct labels in SQL's order."""
        if pa.types.is_timestamp(labels.type) or pa.types.is_date32(labels.type):
            labels, sql_type = labels.view(f"int{labels.type.bit_width}"), BIGINT
        if sql_type.is_integer and pa.types.is_integer(labels.type):
            memory.expect(64 * len(labels), "ordering keys")
            distinct, places = np.unique(labels.drop_null().to_numpy(), return_inverse=True)
            places = len(distinct) - 1 - places if descending else places
            if not labels.null_count:
                return places
            ranks = np.full(len(labels), 0 if nulls_first else len(distinct))
            ranks[labels.is_valid().to_numpy(zero_copy_only=False)] = places + nulls_first
            return ranks
        order = f"{'DESC' if descending else 'ASC'} NULLS {'FIRST' if nulls_first else 'LAST'}"
        with _sorting([labels]):
            ranked = self.select(f"dense_rank() OVER (ORDER BY c0 {order}) - 1", [labels], [sql_type], "UTC")
        return np.asarray(ranked.to_numpy())

    def frames(
        self, frame: e.WindowFrame, keys: Sequence[tuple[e.Ordering, pa.Array]], timezone: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last position in each row's frame, over sorted keys. An empty one ends before it starts."""
        place = e.Ref(BIGINT, (), len(keys))

        def edge(name: str, if_empty: int) -> np.ndarray:
            call = e.WindowCall(BIGINT, (place,), name, partition=(), window_order=(), frame=frame, ignore_nulls=False)
            return np.asarray(self.over_sorted(call, keys, timezone).fill_null(if_empty).to_numpy())

        return edge("min", len(keys[0][1])), edge("max", -1)

    def over_sorted(self, call: e.WindowCall, keys: Sequence[tuple[e.Ordering, pa.Array]], timezone: str) -> pa.Array:
        """A window over one partition that has these sorted keys. The column after them holds each row's position."""
        types = [*(ordering.key.type for ordering, _ in keys), BIGINT]
        order = tuple(replace(ordering, key=e.Ref(types[n], (), n)) for n, (ordering, _) in enumerate(keys))
        inputs = [*(labels for _, labels in keys), pa.array(np.arange(len(keys[0][1])))]
        text = unparse.expression(replace(call, partition=(), window_order=order))
        with _sorting(inputs):
            return self.select(text, inputs, types, timezone)

    def as_result(self, labels: pa.Array, sql_type: SqlType, timezone: str) -> pa.Array:
        """Labels in just the Arrow form that DuckDB would return them in."""
        if labels.type == self.arrow_type(sql_type, timezone):
            return labels
        return self._query("c0", [labels], [sql_type], timezone).combine_chunks()

    def import_labels(self, labels: pa.Array, timezone: str) -> tuple[SqlType, pa.Array]:
        """Labels from outside, with the type and in the form that a table would give them."""
        try:
            relation = self._cursor(timezone).from_arrow(pa.table({"c0": labels}))
            sql_type = bind(self._cursor(timezone), f"SELECT CAST(NULL AS {relation.types[0]})", {}).types[0]
            return sql_type, one_array(relation.to_arrow_table().column(0))
        except (duckdb.Error, Unbound) as error:
            raise Declined(f"labels of type {labels.type} are not supported") from error

    def common_type(self, types: Sequence[SqlType]) -> SqlType:
        """The type that DuckDB compares values of these types as."""
        if len(set(types)) == 1:
            return types[0]
        values = ", ".join(unparse.typed("NULL", sql_type) for sql_type in types)
        try:
            return bind(self._cursor("UTC"), f"SELECT COALESCE({values})", {}).types[0]
        except Unbound:
            raise Declined(f"labels of types {' and '.join({t.sql: 0 for t in types})} cannot be compared") from None

    def _constant(self, expr: e.Expr, timezone: str) -> pa.Array:
        return self.evaluate(expr, [pa.array([True])], [SqlType.named("BOOLEAN")], timezone)

    def _arrow_type(self, sql_type: SqlType, timezone: str) -> pa.DataType:
        return self._cursor(timezone).sql(unparse.null_row(["c0"], [sql_type])).to_arrow_table().schema.types[0]

    def _check_round_trip(self, expr: e.Expr, types: tuple[SqlType, ...]) -> None:
        if not all(sql_type.portable for sql_type in (*types, expr.type)):
            raise Declined("a key is of a type that does not pass through Arrow unchanged; cast it")
        if calls := unparse.fragile_calls([expr]):
            try:
                bound = bind(
                    self._cursor("UTC"), f"SELECT {unparse.expression(expr)} FROM t", {}, {"t": types or (BIGINT,)}
                )
            except Unbound:
                bound = None
            if not (bound and bound.types == (expr.type,) and calls <= unparse.fragile_calls_in(bound.relation)):
                raise Declined(
                    f"{', '.join(sorted({str(call[0]) for call in calls}))} cannot be evaluated apart from the query"
                )

    def select(self, text: str, inputs: Sequence[pa.Array], types: Sequence[SqlType], timezone: str) -> pa.Array:
        return one_array(self._query(text, inputs, types, timezone))

    def _query(self, text: str, inputs: Sequence[pa.Array], types: Sequence[SqlType], timezone: str) -> pa.ChunkedArray:
        """A value for each row, in their order. A window, or the join that a long IN list becomes, would lose that."""
        cursor, count, what = self._cursor(timezone), len(inputs[0]), "an expression of keys"
        memory.expect(8 * count, what)
        numbers, names = np.arange(count), [unparse.column(n) for n in range(len(inputs) + 1)]
        try:
            query = f"SELECT {text}, {names[-1]} FROM ({unparse.typed_select('labels', [*types, BIGINT])})"
            cursor.register("labels", pa.table([*inputs, numbers], names=names))
            reader = start_reading(cursor, query, self._batch_bytes, None, _BATCH_ROWS).reader
            rows = pa.Table.from_batches(memory.gather(batches_of(reader), what), reader.schema)
            memory.expect(3 * rows.get_total_buffer_size(), what)  # to order its batches, and to join them
            values, found = rows.column(0), rows.column(1).to_numpy()
            return values if np.array_equal(found, numbers) else values.take(np.argsort(found, kind="stable"))
        except duckdb.Error as error:
            reason = first_line(error)
            raise Declined(
                f"an expression fails on some rows, which the query may or may not reach ({reason})"
            ) from None
        finally:
            cursor.unregister("labels")

    def _cursor(self, timezone: str) -> duckdb.DuckDBPyConnection:
        local = self._threads
        if not hasattr(local, "cursor"):
            with self._lock:
                local.cursor, local.timezone = self._connection.cursor(), None
        if local.timezone != timezone:
            local.cursor.execute(f"SET SESSION TimeZone = {literal(timezone)}")
            local.timezone = timezone
        cursor: duckdb.DuckDBPyConnection = local.cursor
        return cursor


class InZone(NamedTuple):
    """The scratch database, as one request sees it."""

    scratch: Scratch
    timezone: str

    def value(self, text: str) -> pa.Array:
        return self.scratch.value(text, self.timezone)

    def select(self, text: str, inputs: Sequence[pa.Array], types: Sequence[SqlType]) -> pa.Array:
        return self.scratch.select(text, inputs, types, self.timezone)


SCRATCH: Variable[InZone] = Variable()


def _sorting(columns: Sequence[pa.Array]) -> AbstractContextManager[None]:
    size = _SORTED_ROW_BYTES * len(columns[0]) + 3 * sum(column.get_total_buffer_size() for column in columns)
    return memory.reserve(size, "ordering keys")


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
