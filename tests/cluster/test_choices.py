"""The blocks that are chosen for shapes too large to run here."""

import numpy as np
import pytest

from einquery_kernels.backend import OutOfMemory
from einquery_kernels.formula import IDENTITY
from einquery_kernels.layout import row_major
from einquery_server.runtime.blocks.choose import MAX_ASKED_BLOCKS, NO_BLOCK_OPTIONS, BlockOptions, Target
from einquery_server.runtime.blocks.plan import plan_blocks
from einquery_server.runtime.blocks.stage import Read
from einquery_server.runtime.schedule import Schedule
from einquery_server.runtime.steps import FLOAT64, INT64, Contract, Load, Operand, Reduce, TopK
from einquery_server.tensor.handle import Tensor

GB = 10**9


def operand(names, extents):
    shape = tuple(extents[name] for name in names)
    load = Load.like(Tensor(np.broadcast_to(0.0, int(np.prod(shape))), row_major(shape), names))
    return Operand(load, load.modes, 0, tuple(names))


def contraction(equation, **extents):
    a, b, out = equation.replace("->", ",").split(",")
    indices = (tuple(map(ord, term)) for term in (a, b, out))
    return Contract(tuple(extents[i] for i in out), FLOAT64, (operand(a, extents), operand(b, extents)), *indices)


def stages(step, places=1, budget=70 * GB, options=NO_BLOCK_OPTIONS):
    plan = plan_blocks(Schedule([step]), Target(places, budget, True, 0.005, 2e10), options)
    return [stage for each in plan.values() for stage in each]


def test_a_streamed_product_has_wide_blocks_with_their_workspace_and_uploads_little():
    (stage,) = stages(contraction("ik,kj->ij", i=32768, j=32768, k=32768), budget=8 * GB)
    assert stage.details()["block_size"] == {"i": 4096, "j": 4096, "k": 8192}
    assert stage.scratch_bytes >= stage.space.workspace_bytes((4096, 4096, 4096))
    resident, uploads = [], 0
    for task in stage.tasks(lambda step, cells: Read(step, step.size, step.dtype, cells)):
        for read in (read for launch in task.launches for read in launch.reads):
            uploads += read not in resident
            resident = [*(other for other in resident if other is not read), read][-(stage.input_room // read.nbytes) :]
    assert uploads <= 128  # A once and B three times; row by row it would be 288


@pytest.mark.parametrize(
    ("equation", "extents", "places", "dealt"),
    [
        ("ik,kj->ij", {"i": 16384, "j": 16384, "k": 16384}, 4, {"i": 2, "j": 2}),
        ("ik,kj->ij", {"i": 16384, "j": 16384, "k": 16384}, 6, {"i": 2, "j": 3}),
        ("bik,bkj->bij", {"b": 64, "i": 4096, "j": 4096, "k": 4096}, 8, {"b": 8}),
        ("ki,kj->ij", {"i": 256, "j": 256, "k": 1 << 23}, 8, {"k": 8}),
    ],
)
def test_devices_go_to_the_modes_that_spare_most(equation, extents, places, dealt):
    first, *merge = stages(contraction(equation, **extents), places)
    assert first.details()["block_devices"] == dealt
    assert len(first.launches_by_place(places)) == places
    assert len(merge) == ("k" in dealt)


def test_a_short_step_is_not_spread():
    assert not stages(contraction("ik,kj->ij", i=1024, j=1024, k=1024), 8)[0].is_cut


def test_a_later_step_keeps_the_blocks_of_an_earlier_one():
    product = contraction("ik,kj->ij", i=32768, j=32768, k=32768)
    sums = Reduce((32768,), FLOAT64, (Operand(product, product.modes, 0, ("i", "j")),), "sum", IDENTITY)
    first, second, _ = stages(sums, 4)
    assert first.kept
    assert first.details()["block_size"] == second.details()["block_size"] == {"i": 16384, "j": 16384}


def test_a_tall_sum_streams_along_its_contiguous_rows():
    extents = {"t": 1 << 26, "x": 64}
    tall = operand("tx", extents)
    by_x = Operand(tall.step, tall.modes[::-1], 0, ("x", "t"))
    (stage,) = stages(Reduce((64,), FLOAT64, (by_x,), "sum", IDENTITY), budget=8 * GB)
    assert list(stage.details()["block_size"]) == ["t"]


def test_tiny_blocks_grow_until_there_are_few_enough():
    (stage,) = stages(contraction("ik,kj->ij", i=4096, j=4096, k=4096), options=BlockOptions(1))
    assert MAX_ASKED_BLOCKS / 2 < np.prod(stage.counts) <= MAX_ASKED_BLOCKS


def test_a_row_that_must_stay_whole_and_cannot_is_refused():
    with pytest.raises(OutOfMemory):
        stages(TopK((5,), INT64, (operand("i", {"i": 1 << 31}),), True), budget=8 * GB)
