"""What Flight SQL's GetSqlInfo says of the server. The numbers are those of the protocol's `SqlInfo`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from einquery_server.api.service import version
from einquery_server.database.sql.names import words
from einquery_server.settings import Settings

_TEXT = pa.string()
_VALUE = pa.dense_union(
    [
        pa.field("string_value", _TEXT),
        pa.field("bool_value", pa.bool_()),
        pa.field("bigint_value", pa.int64()),
        pa.field("int32_bitmask", pa.int32()),
        pa.field("string_list", pa.list_(_TEXT)),
        pa.field("int32_to_int32_list_map", pa.map_(pa.int32(), pa.list_(pa.int32()))),
    ]
)
SCHEMA = pa.schema([pa.field("info_name", pa.uint32(), nullable=False), pa.field("value", _VALUE, nullable=False)])


class _Int32(int):
    """A member of an enum, or a mask with a bit for each of several."""


_MEMBERS = {str: 0, bool: 1, int: 2, _Int32: 3, list: 4, dict: 5}  # of the union, by a value's type
_KEYWORDS = 508
_NO_LIMIT = 0

_FIXED: dict[int, Any] = {
    0: "einquery",  # the server's name
    2: pa.__version__,
    4: True,  # runs SQL
    5: False,  # runs Substrait
    8: _Int32(1),  # has transactions, without savepoints
    9: False,  # has the CancelFlightInfo action
    10: True,  # has bulk ingest,
    11: True,  # in a transaction too
    500: False,  # has DDL for catalogues,
    501: True,  # for schemas,
    502: True,  # and for tables
    503: _Int32(1),  # names ignore case,
    504: '"',
    505: _Int32(1),  # quoted ones too
    506: True,  # every listed table can be read
    507: _Int32(3),  # NULL sorts last
    509: sorted(words("abs acos asin atan ceiling cos cot exp floor ln log10 mod pi power round sign sin sqrt tan")),
    510: sorted(words("ascii concat lcase left length lower ltrim repeat replace right rtrim substring ucase upper")),
    511: sorted(words("current_database current_schema ifnull version")),
    512: sorted(words("dayname dayofmonth dayofweek dayofyear hour minute month monthname now quarter second year")),
    513: "\\",  # escapes % and _ in a pattern
    514: "",  # further characters in names that are not quoted
    515: True,  # columns take aliases
    516: True,  # NULL plus anything is NULL
    517: {},  # the conversions of CONVERT, which there is not
    518: True,  # tables take aliases,
    519: False,  # which need not differ from their names
    520: True,  # ORDER BY takes expressions,
    521: True,  # and columns that are not selected
    522: _Int32(0b11),  # so does GROUP BY
    523: True,  # LIKE has ESCAPE
    524: True,  # columns can be NOT NULL
    525: _Int32(0b1),  # ODBC's minimum grammar
    526: _Int32(0b1),  # entry level SQL-92
    527: True,  # has CHECK, DEFAULT and foreign keys
    528: _Int32(0b110),  # has every outer join
    529: "schema",
    530: "macro",
    531: "database",
    532: True,  # a catalogue's name comes first
    533: _Int32(0b11),  # schemas can be named in calls and indexes,
    534: _Int32(0b11),  # and so can catalogues
    535: _Int32(0),  # has no positioned UPDATE or DELETE,
    536: False,  # no SELECT FOR UPDATE,
    537: False,  # and no stored procedures
    538: _Int32(0b1111),  # has every kind of subquery,
    539: True,  # correlated ones too
    540: _Int32(0b11),  # has UNION and UNION ALL
    **dict.fromkeys(range(541, 562), _NO_LIMIT),  # on the lengths of names, and the numbers of columns and tables
    556: False,  # a limit on a row's size counts its blobs
    562: 4,  # the default isolation, as JDBC numbers it: repeatable read
    563: True,  # has transactions
    564: _Int32(0b1000),  # at repeatable read only
    565: False,  # DDL commits a transaction,
    566: False,  # or is ignored in one
    567: _Int32(0b10),  # results are read forward only,
    568: _Int32(0),
    569: _Int32(0b10),  # and cannot be updated
    570: _Int32(0),
    571: _Int32(0),
    572: True,  # has batches of updates
    573: False,  # has savepoints
    574: False,  # procedures take named parameters
    575: False,  # a LOB is updated through a copy
    576: False,  # functions are called by the escape syntax
}
# Arrow's JDBC driver never sends commit() or rollback() to the server, so its tools must not offer them.
_FOR_JDBC: dict[int, Any] = {562: 0, 563: False, 564: _Int32(0b1)}


def server_info(
    wanted: list[int], settings: Settings, read_only: bool, jdbc: bool, keywords: Callable[[], list[str]]
) -> pa.Table:
    info = _FIXED | (_FOR_JDBC if jdbc else {}) | {1: version(), 3: read_only, 557: settings.max_sql_bytes}
    if not wanted or _KEYWORDS in wanted:
        info[_KEYWORDS] = keywords()
    chosen = {code: value for code, value in sorted(info.items()) if not wanted or code in wanted}
    members: list[list[Any]] = [[] for _ in _VALUE]
    codes, offsets = [], []
    for value in chosen.values():
        codes.append(_MEMBERS[type(value)])
        offsets.append(len(members[codes[-1]]))
        members[codes[-1]].append(value)
    children = [pa.array(values, field.type) for values, field in zip(members, _VALUE, strict=True)]
    names = [field.name for field in _VALUE]
    values = pa.UnionArray.from_dense(pa.array(codes, pa.int8()), pa.array(offsets, pa.int32()), children, names)
    return pa.table([pa.array(list(chosen), pa.uint32()), values], schema=SCHEMA)
