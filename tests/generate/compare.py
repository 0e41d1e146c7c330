"""Compare two answers: names and types exactly, floats within rounding, and rows as a bag unless they are ordered."""

import datetime
import math

import pyarrow as pa


def assert_same(got, want, ordered=False, tolerance=1e-9):
    assert [(f.name, f.type) for f in got.schema] == [(f.name, f.type) for f in want.schema]
    assert got.num_rows == want.num_rows, f"{got.num_rows} rows, DuckDB has {want.num_rows}"
    if got.num_rows > 1000 and _identical(got, want, ordered):
        return
    ours, theirs = _rows(got), _rows(want)
    sizes = [abs(x) for row in theirs for x in row if isinstance(x, float) and math.isfinite(x)]
    floor = tolerance * max([1.0, *sizes])

    def same(a, b):
        if isinstance(a, float) and isinstance(b, float):
            return (a != a and b != b) or math.isclose(a, b, rel_tol=tolerance, abs_tol=floor)
        if isinstance(a, dict) and isinstance(b, dict):
            a, b = list(a.values()), list(b.values())
        if isinstance(a, list) and isinstance(b, list):
            return len(a) == len(b) and all(map(same, a, b))
        return a == b

    if not ordered:
        ours, theirs = (sorted(rows, key=_sort_key) for rows in (ours, theirs))
    differing = [(a, b) for a, b in zip(ours, theirs, strict=True) if not all(map(same, a, b))]
    assert not (ordered and differing), f"row {differing[0][0]}, DuckDB has {differing[0][1]}"
    unmatched = [b for _, b in differing]  # rounding can change where a row sorts
    for row, _ in differing:
        match = next((n for n, other in enumerate(unmatched) if all(map(same, row, other))), None)
        assert match is not None, f"row {row} is not among DuckDB's {unmatched[:4]}"
        del unmatched[match]


def _identical(got, want, ordered):
    """A short cut for long answers, most of which agree to the bit."""
    if any(map(pa.types.is_nested, got.schema.types)):
        return False
    names = [str(number) for number in range(got.num_columns)]
    got, want = (table.rename_columns(names) for table in (got, want))
    try:
        got, want = (table if ordered else table.sort_by([(n, "ascending") for n in names]) for table in (got, want))
    except pa.ArrowException:
        return False
    return got.equals(want)


def _rows(table):
    columns = [c.cast(pa.int64()) if pa.types.is_timestamp(c.type) else c for c in table.columns]
    return list(zip(*([_plain(x) for x in column.to_pylist()] for column in columns), strict=True))


def _plain(value):
    """Intervals that SQL holds equal may be spelled either way."""
    if isinstance(value, pa.MonthDayNano):
        return datetime.timedelta(days=30 * value.months + value.days, microseconds=value.nanoseconds // 1000)
    return value


def _sort_key(row):
    return [f"{x + 0.0:.6e}" if isinstance(x, float) else repr(x) for x in row]
