import numpy as np
import pytest

from einquery_kernels.cpu import CpuBackend
from einquery_kernels.layout import View
from einquery_kernels.ops.gather import gather
from support.backend_oracles import DTYPES, plain, random_array, scrambled


def gathered(backend, source, positions):
    return backend.download(gather(backend, source, positions).view)


def expected(source, positions):
    return np.take_along_axis(source, np.clip(positions, 0, source.shape[-1] - 1)[..., np.newaxis], -1)[..., 0]


def window(cube, axis, positions):
    """The source and the positions that take these positions along one axis."""
    shape = (*cube.shape[:axis], len(positions), *cube.shape[axis + 1 :])
    source = np.broadcast_to(np.expand_dims(np.moveaxis(cube, axis, -1), axis), (*shape, cube.shape[axis]))
    return source, np.broadcast_to(positions.reshape(-1, *[1] * (cube.ndim - axis - 1)), shape)


def test_random_layouts(backend):
    for seed in range(200):
        rng = np.random.default_rng(seed)
        shape = rng.choice([0, 1, 2, 6, 12, 37], rng.integers(4), p=[0.02, 0.13, 0.25, 0.25, 0.2, 0.15]).tolist()
        length, dtype = int(rng.choice([1, 2, 12, 35])), DTYPES[seed % len(DTYPES)]
        source_core, positions_core = ([1 if rng.random() < 0.4 else n for n in shape] for _ in range(2))
        source = np.broadcast_to(random_array(rng, (*source_core, length), dtype), (*shape, length))
        positions = np.broadcast_to(rng.integers(-2, length + 2, positions_core), shape)
        views = [scrambled(backend, rng, x) if seed % 3 else plain(backend, x) for x in (source, positions)]
        np.testing.assert_array_equal(gathered(backend, *views), expected(source, positions), str(seed), strict=True)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("positions", [np.arange(5, 36), np.arange(39, 0, -3), np.array([7, 2, 2, 30]), np.array([9])])
def test_a_window_along_any_axis(backend, axis, positions):
    cube = random_array(np.random.default_rng(0), (40, 57, 130), np.float32)
    views = [plain(backend, array) for array in window(cube, axis, positions)]
    np.testing.assert_array_equal(gathered(backend, *views), cube.take(positions, axis))


def test_many_picks_from_long_rows(backend):
    rng = np.random.default_rng(0)
    rows, positions = random_array(rng, (300, 1000)), rng.integers(1000, size=(300, 701))
    source = np.broadcast_to(rows[:, np.newaxis], (300, 701, 1000))
    result = gathered(backend, plain(backend, source), plain(backend, positions))
    np.testing.assert_array_equal(result, np.take_along_axis(rows, positions, 1))


def test_positions_far_outside_read_the_ends_and_an_empty_source_gives_zeros(backend):
    positions = plain(backend, np.array([-(2**63), 2**63 - 1, 2**32 + 1]))
    source = plain(backend, np.broadcast_to(np.arange(1.0, 6), (3, 5)))
    assert gathered(backend, source, positions).tolist() == [1, 5, 5]
    assert gathered(backend, plain(backend, np.empty((3, 0))), positions).tolist() == [0, 0, 0]


def test_a_contiguous_window_on_the_cpu_takes_no_memory():
    backend, cube = CpuBackend(), np.arange(40 * 6 * 7.0).reshape(40, 6, 7)
    source = plain(backend, cube)
    along, positions = (plain(backend, array) for array in window(cube, 0, np.arange(5, 36)))
    used = backend.info().memory_used
    result = gather(backend, View(source.buffer, (along.modes[0], *source.modes[1:], source.modes[0])), positions)
    assert backend.info().memory_used == used
    np.testing.assert_array_equal(backend.download(result.view), cube[5:36])
