"""Dividing, packing and locating blocks, against the offsets that the layouts spell out."""

import itertools

import ml_dtypes
import numpy as np

from einquery_kernels.layout import Strided, Tabled, row_major
from einquery_server.runtime.blocks.layouts import Cells, divide, locate, pack


def random_mode(random):
    if random.random() < 0.2:
        return Tabled(random.integers(-40, 40, random.integers(1, 9)))
    depth = random.integers(1, 4)
    strides = random.choice([0, 1, 1, 2, 4, 7, 12, 30, -1, -5], depth)
    return Strided(tuple(random.integers(1, 7, depth).tolist()), tuple(strides.tolist()))


def offsets(cells):
    return sum(np.ix_(*(mode.offsets() for mode in cells.modes))) + np.int64(cells.offset)


def test_the_blocks_of_a_mode_are_the_mode():
    random = np.random.default_rng(0)
    for _ in range(400):
        mode = random_mode(random)
        for size in range(1, min(mode.extent, 26) + 2):
            blocks = divide(mode, size)
            assert all(block.extent == size for block, _ in blocks[:-1])
            assert np.concatenate([block.offsets() + at for block, at in blocks]).tolist() == mode.offsets().tolist()


def test_blocks_that_follow_the_nesting_keep_their_strides():
    chunked = Strided((64, 5), (32, 16384))
    assert divide(chunked, 16)[5] == (Strided((16,), (32,)), 16384 + 512)
    assert divide(chunked, 128)[1:] == [(Strided((64, 2), (32, 16384)), 32768), (Strided((64,), (32,)), 65536)]
    assert isinstance(divide(chunked, 48)[1][0], Tabled)


def test_a_packed_block_holds_its_cells_and_is_never_larger_than_they_are():
    random = np.random.default_rng(1)
    for dtype in itertools.islice(itertools.cycle([np.int64, np.bool_, ml_dtypes.bfloat16]), 900):
        modes = tuple(random_mode(random) for _ in range(random.integers(0, 3)))
        cells = Cells(modes, int(random.integers(0, 3) - offsets(Cells(modes, 0)).min()))
        data = random.integers(0, 2 if dtype == np.bool_ else 200, offsets(cells).max() + random.integers(1, 3))
        data = data.astype(dtype)
        window, local = pack(cells, data.size)
        packed = data if window is None else window.of(data).reshape(-1)
        assert np.array_equal(packed[offsets(local)], data[offsets(cells)])
        assert packed.size <= offsets(cells).size
        if window is not None:
            assert np.array_equal(data[offsets(Cells(window.modes, window.offset))].reshape(-1), packed)


def test_a_block_and_its_transpose_are_one_window():
    rows, columns = Strided((4,), (100,)), Strided((3,), (1,))
    assert pack(Cells((rows, columns), 7), 10**4)[0] == pack(Cells((columns, rows), 7), 10**4)[0]


def test_located_cells_are_the_same_cells():
    random, found = np.random.default_rng(2), 0
    for _ in range(3000):
        shape = tuple(random.integers(1, 8, random.integers(1, 4)).tolist())
        sizes = tuple(int(random.integers(1, extent + 1)) for extent in shape)
        array = np.arange(np.prod(shape)).reshape(shape)
        strides = [0, 3, *(sign * mode.stride[0] for mode in row_major(shape) for sign in (1, 2, -1))]
        modes = tuple(Strided((int(random.integers(1, 4)),), (int(random.choice(strides)),)) for _ in range(2))
        cells = Cells(modes, int(random.integers(array.size)))
        if 0 <= offsets(cells).min() <= offsets(cells).max() < array.size and (place := locate(cells, shape, sizes)):
            block = array[tuple(slice(at * size, (at + 1) * size) for at, size in zip(place[0], sizes, strict=True))]
            assert np.array_equal(block.reshape(-1)[offsets(place[1])], offsets(cells))
            found += 1
    assert found > 500
