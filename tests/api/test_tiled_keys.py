"""A plain stream that repeats tiles of keys holds the same rows as one that writes them out."""

import numpy as np
import pyarrow as pa
import pytest

from einquery.dense import Cells, Dense, Labels
from einquery_kernels.backend import Arrival
from einquery_server.api import tiled_keys
from einquery_server.results import Answer
from einquery_server.runtime.arrivals import Arrivals
from support.grids import grid_and_rows

KEY_TYPES = [pa.int8(), pa.uint32(), pa.int64(), pa.float32(), pa.timestamp("us", "UTC"), pa.month_day_nano_interval()]
VALUE_TYPES = [pa.int16(), pa.uint64(), pa.float32(), pa.float64()]


def random_labels(random, extent):
    numbers, kind = random.permutation(extent + 2).tolist(), KEY_TYPES[random.integers(len(KEY_TYPES))]
    labels = pa.array([(n, 1, -n) for n in numbers] if pa.types.is_interval(kind) else numbers, kind)
    return labels.slice(random.integers(3), extent)


def random_cells(random, shape):
    values = random.integers(999, size=shape).astype(random.choice(["i8", "f4", "f8"]), order=random.choice(["C", "F"]))
    values = np.broadcast_to(values[:1], shape) if random.random() < 0.2 else values
    return Cells(values, random.random(shape) < 0.9 if random.random() < 0.5 else None)


def random_grid(random):
    shape = tuple(int(n) for n in random.choice([1, 2, 3, 7, 20], random.integers(1, 5)))
    return grid_and_rows(random, shape, random_labels, random_cells, VALUE_TYPES)


@pytest.mark.parametrize("seed", range(10))
def test_any_grid_arrives_in_the_length_that_was_promised(monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(tiled_keys, "LEAST_CELLS", 1)
    for _ in range(60):
        dense, rows = random_grid(random)
        monkeypatch.setattr(tiled_keys, "BATCH_CELLS", max(dense.num_rows // 30, int(random.choice([5, 50, 999]))))
        monkeypatch.setattr(tiled_keys, "TILE_CELLS", int(random.choice([1, 3, 8, 64])))
        monkeypatch.setattr(tiled_keys, "CYCLE_CELLS", int(random.choice([1, 8, 64])))
        assert tiled_keys.suits(dense)
        pieces = list(tiled_keys.stream(dense.schema, Answer(dense)))
        body = b"".join(pieces)
        got = pa.ipc.open_stream(body).read_all()
        got.validate(full=True)
        assert got.equals(rows)
        assert len(body) == sum(map(len, pieces)) == tiled_keys.length(dense.schema, dense)


@pytest.mark.parametrize("order", ["C", "F"])
def test_no_cell_is_sent_before_it_has_left_the_device(monkeypatch, order):
    final, landing = np.arange(1.0, 601.0), np.zeros(600)

    def wait(size):
        landing[: size // 8] = final[: size // 8]

    arrivals = Arrivals()
    arrivals._started.append(Arrival(landing, wait))
    schema = pa.schema({"i": pa.int64(), "v": pa.float32()})
    dense = Dense(schema, (20, 30), (Labels(0, pa.array(range(20))), Cells(landing.reshape((20, 30), order=order))))
    monkeypatch.setattr(tiled_keys, "BATCH_CELLS", 100)
    body = b"".join([bytes(piece) for piece in tiled_keys.stream(schema, Answer(dense, arrivals))])
    got = pa.ipc.open_stream(body).read_all()["v"].to_numpy()
    assert np.array_equal(got, final.reshape((20, 30), order=order).ravel())


@pytest.mark.parametrize("labels", [["a", "b"], [True, False], [1, None], [None, None]])
def test_keys_without_a_fixed_width_or_with_nulls_are_left_to_arrows_writer(labels):
    keys, shape = pa.array(labels), (2, tiled_keys.LEAST_CELLS)
    schema = pa.schema({"i": keys.type, "v": pa.float64()})
    assert not tiled_keys.suits(Dense(schema, shape, (Labels(0, keys), Cells(np.zeros(shape)))))
