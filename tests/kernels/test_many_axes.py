"""A GPU's launch code on the steps of tensor networks, whose tensors have many short axes. No GPU is needed."""

from types import SimpleNamespace

import numpy as np
import pytest

from einquery_kernels.layout import View
from einquery_server.graph.axes import Axis
from einquery_server.graph.complex_numbers import PART
from einquery_server.graph.inputs import Given
from einquery_server.graph.nodes import Contraction, Gather, laid_out
from einquery_server.graph.rewrite import Graph
from einquery_server.graph.terms import INT64, read
from einquery_server.graph.variables import Variable
from einquery_server.passes.emit import emit
from einquery_server.passes.pipeline import optimise
from einquery_server.runtime.steps import KernelStep, in_order

MOST_TABLE_BYTES = 64 << 20


class DryCard:
    """Takes the place of a backend and its device. It has no memory, and checks each launch against its signature."""

    sm_count, shared_limit, slow_float64, tuning = 132, 227 << 10, False, "off"
    bandwidth, thread = 3e12, SimpleNamespace(tape=True)  # as in a recording, nothing is kept
    pool = SimpleNamespace(budget=80 << 30, used=lambda: 0)

    def __init__(self, arch):
        self.arch, self.launched, self._parts = arch, [], {}

    def run(self, operation, *arguments):
        return operation.launch(self, *arguments)

    def part(self, kind):
        return self._parts.setdefault(kind, kind(self))

    def empty(self, size, dtype):
        return SimpleNamespace(
            pointer=1 << 40, size=size, dtype=np.dtype(dtype), nbytes=size * np.dtype(dtype).itemsize
        )

    zeros = empty

    def upload(self, array):
        assert array.nbytes <= MOST_TABLE_BYTES
        return self.empty(array.size, array.dtype)

    def table(self, key, make):
        return self.upload(make())

    def hold(self, owner):
        pass

    def is_clear(self, flag):
        return True

    def launch(self, variant, *arguments):
        for kind, value in zip(variant.signature.split(), arguments, strict=True):
            assert kind[0] == "f" or np.iinfo(f"int{kind[1:]}").min <= value <= np.iinfo(f"int{kind[1:]}").max, variant
        self.launched.append(variant.name)

    def launch_all(self, result):
        for step in in_order(emit(optimise(Graph((result,))))):
            if isinstance(step, KernelStep):
                views = [View(self.empty(o.step.nbytes, o.step.dtype), o.modes, o.offset) for o in step.operands]
                assert step.launch(views, self).view.shape == step.shape


def scrambled(rng, axes, dtype, part):
    own = (*(axes[n] for n in rng.permutation(len(axes))), *part)
    return read(Given(own, np.dtype(dtype), Variable()), own)


@pytest.mark.parametrize(("dtype", "part"), [("float64", ()), ("float64", (PART,)), ("float32", (PART,))], ids=str)
@pytest.mark.parametrize(
    "counts", [(28, 2, 2, 0), (15, 15, 15, 0), (0, 0, 30, 0), (20, 6, 6, 4), (0, 0, 0, 30)], ids=str
)
def test_a_product_with_thirty_axes(dtype, part, counts):
    rng = np.random.default_rng(0)
    m, n, k, batch = ([Axis(f"{name}{i}", 2) for i in range(count)] for name, count in zip("mnkb", counts, strict=True))
    a, b, out = (scrambled(rng, axes + batch, dtype, part) for axes in (m + k, n + k, m + n))
    product = Contraction(out.axes, np.dtype(dtype), (a, b), is_complex=bool(part))
    for card in map(DryCard, ["sm_90a", "sm_89"]):
        card.launch_all(read(product, out.axes))
        assert len(card.launched) > len(part)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_transpose_and_a_slice_with_thirty_axes(dtype):
    axes, card = [Axis(str(n), 2) for n in range(30)], DryCard("sm_90a")
    source, kept = scrambled(np.random.default_rng(0), axes, dtype, ()), (*axes[1:], part := Axis("part", 1))
    card.launch_all(laid_out(source, axes, np.dtype(dtype)))
    positions = read(Given((part,), INT64, Variable()), [part])
    card.launch_all(read(Gather(kept, np.dtype(dtype), source, (axes[0],), positions), kept))
    assert len(card.launched) == 2
