"""Random Arrow arrays of any nesting and encoding, each made beside the Python values that it holds."""

import datetime
import decimal

import numpy as np
import pyarrow as pa

WORDS = ["", "oak", "élm", "a name that is longer than twelve bytes"]
LEAVES = [
    (pa.null(), [None]),
    (pa.bool_(), [True, False]),
    (pa.int8(), [-128, 0, 7]),
    (pa.uint64(), [2**64 - 1, 3]),
    (pa.float16(), [1.5, -2.0]),
    (pa.float64(), [0.1, float("inf")]),
    (pa.decimal32(5, 2), [decimal.Decimal("-1.25")]),
    (pa.decimal256(40, 1), [decimal.Decimal("12345678901234567890.5")]),
    (pa.date64(), [datetime.date(1969, 12, 31)]),
    (pa.timestamp("s"), [datetime.datetime(2020, 2, 29, 1, 2, 3)]),
    (pa.binary(2), [b"\0a", b"bc"]),
    *((kind, WORDS) for kind in (pa.string(), pa.large_string(), pa.string_view())),
]


def random_array(chance, size, depth):
    """The array is a slice of a longer one, as are its children."""
    skip = chance.choice([0, 1, 9])
    array, values = (chance.choice(NESTINGS) if depth else _leaf)(chance, skip + size + 1, depth - 1)
    return array.slice(skip, size), values[skip : skip + size]


def _leaf(chance, size, _):
    kind, choices = chance.choice(LEAVES)
    values = chance.choices([None, *choices], k=size)
    return pa.array(values, pa.float32() if kind == pa.float16() else kind).cast(kind), values


def _with_nulls(chance, values):
    values = [None if chance.random() < 0.2 else value for value in values]
    return pa.array([value is None for value in values]), values


def _dictionary(chance, size, depth):
    entries, values = random_array(chance, 5, depth)
    indices = chance.choices([None, 0, 1, 4], k=size)
    if pa.types.is_dictionary(entries.type):  # which Arrow's streams cannot carry
        return _struct(chance, size, depth)
    array = pa.DictionaryArray.from_arrays(pa.array(indices, chance.choice([pa.uint8(), pa.int64()])), entries)
    return array, [None if index is None else values[index] for index in indices]


def _runs(chance, size, depth):
    ends = sorted({size, *chance.choices(range(1, size + 1), k=3)})
    array, values = _struct(chance, len(ends), depth) if depth else random_array(chance, len(ends), 0)
    return pa.RunEndEncodedArray.from_arrays(ends, array), [values[np.searchsorted(ends, n + 1)] for n in range(size)]


def _struct(chance, size, depth):
    (first, a), (second, b) = random_array(chance, size, depth), random_array(chance, size, 0)
    mask, values = _with_nulls(chance, [{"a": x, "b": y} for x, y in zip(a, b, strict=True)])
    return pa.StructArray.from_arrays([first, second], ["a", "b"], mask=mask), values


def _list(chance, size, depth):
    offsets = np.cumsum(chance.choices(range(3), k=size + 1)).tolist()
    array, items = random_array(chance, offsets[-1], depth)
    lists = [items[offsets[n] : offsets[n + 1]] for n in range(size)]
    if chance.random() < 0.3:
        mask, values = _with_nulls(chance, [list(enumerate(each, offsets[n])) for n, each in enumerate(lists)])
        return pa.MapArray.from_arrays(offsets, pa.array(range(len(items)), pa.int32()), array, mask=mask), values
    mask, values = _with_nulls(chance, lists)
    return chance.choice([pa.ListArray, pa.LargeListArray]).from_arrays(offsets, array, mask=mask), values


def _fixed_size_list(chance, size, depth):
    array, items = random_array(chance, 2 * size, depth)
    mask, values = _with_nulls(chance, [items[2 * n : 2 * n + 2] for n in range(size)])
    return pa.FixedSizeListArray.from_arrays(array, 2, mask=mask), values


def _list_view(chance, size, depth):
    array, items = random_array(chance, 5, depth)
    starts, lengths = chance.choices(range(3), k=size), chance.choices(range(4), k=size)
    mask, values = _with_nulls(chance, [items[start:][:n] for start, n in zip(starts, lengths, strict=True)])
    return pa.ListViewArray.from_arrays(starts, lengths, array, mask=mask), values


def _union(chance, size, depth):
    arrays, members = zip(random_array(chance, size, depth), random_array(chance, size, 0), strict=True)
    picks = chance.choices([0, 1], k=size)
    codes, named = pa.array([(7, 2)[pick] for pick in picks], pa.int8()), (list(arrays), ["x", "y"], [7, 2])
    if chance.random() < 0.5:
        return pa.UnionArray.from_sparse(codes, *named), [members[pick][n] for n, pick in enumerate(picks)]
    places = [picks[:n].count(pick) for n, pick in enumerate(picks)]
    array = pa.UnionArray.from_dense(codes, pa.array(places, pa.int32()), *named)
    return array, [members[pick][place] for pick, place in zip(picks, places, strict=True)]


NESTINGS = [_dictionary, _dictionary, _runs, _struct, _list, _fixed_size_list, _list_view, _union]
