"""The rows of the dense form, however they are cut into batches."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

from einquery.dense import Cells, Dense, Labels


@pytest.mark.parametrize("cells", [1, 2, 5, 7, 12, 13, 1000])
def test_batches_hold_every_row_in_order(cells):
    labels = [[30, 10, 20, 5, 8], ["b", None, "a"], [1.5, -2.0, 0.25, 9.0]]
    values = np.arange(60.0).reshape(5, 3, 4)
    columns = [Labels(axis, pa.array(own)) for axis, own in enumerate(labels)]
    schema = pa.schema([("i", pa.int64()), ("j", pa.string()), ("k", pa.float64()), ("v", pa.float64())])
    dense = Dense(schema, values.shape, (*columns, Cells(values, values % 7 > 0)), present=values % 11 > 0)
    expected = [(*keys, n if n % 7 else None) for n, keys in enumerate(itertools.product(*labels)) if n % 11]
    assert [tuple(row.values()) for batch in dense.batches(cells) for row in batch.to_pylist()] == expected
