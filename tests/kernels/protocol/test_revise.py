"""A revised buffer has the new cells, and every earlier one keeps its own."""

import numpy as np
import pytest

from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.search import nearest
from einquery_kernels.ops.search.problem import Metric, Ranking, Search
from einquery_kernels.series import series_of
from support.backend_oracles import plain


def cells(backend, buffer):
    return backend.download(View(buffer, row_major([buffer.size])))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int64])
@pytest.mark.parametrize("size", [1001, 3_000_001])
def test_appends_branches_and_overwrites(backend, dtype, size):
    rng = np.random.default_rng(0)
    versions = [(backend.upload(array := rng.integers(200, size=size).astype(dtype)), array)]

    def revise(number, added, changed=()):
        buffer, array = versions[number]
        array = np.concatenate([array, rng.integers(200, size=added).astype(dtype)])
        for run in changed:
            array[run] += 1
        versions.append((backend.revise(buffer, array, changed), array))
        return series_of(versions[-1][0])

    series = revise(0, 3)
    assert revise(1, size // 10) is series and revise(2, 1) is series
    assert revise(2, 5) is not series  # the room after that buffer is taken
    assert revise(3, size // 10) is not series  # too little is left
    assert revise(3, 2, [slice(0, 1), slice(size // 2, size)]) is not series
    revise(-1, 0, [slice(7, 9)])
    for buffer, array in versions:
        assert np.array_equal(cells(backend, buffer), array)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_search_finds_the_rows_of_its_own_version(backend, dtype):
    rows = np.random.default_rng(0).normal(size=(3300, 70)).astype(dtype)
    probes, ranking = rows[2990::31] + dtype(0.01), Ranking(Metric.SQUARED, False, False, False)
    buffers = {3000: backend.upload(rows[:3000].ravel())}
    for count in 3001, 3100, 3001, 3257, 3300, 3100, 3000:
        if count not in buffers:
            buffers[count] = backend.revise(buffers[max(buffers)], rows[:count].ravel(), [])
        own = plain(backend, np.ones(count, bool)), plain(backend, np.arange(count))
        search = Search(plain(backend, probes), View(buffers[count], row_major((count, 70))), *own, (), ranking)
        found = backend.download(nearest(backend, search, 3).view)[..., 1]
        distances = ((probes[:, None].astype(float) - rows[:count]) ** 2).sum(2)
        assert np.array_equal(found, np.argsort(distances)[:, :3])
