"""Networks of many operands, beside opt_einsum."""

import random

import numpy as np
import opt_einsum
import pytest

import einquery
from benchmarks.suites._networks import Network, circuit, lattice
from einquery_server.graph.axes import Axis
from einquery_server.passes import paths
from einquery_server.runtime import devices, opening
from support.blocks import MockCard, serving, steps


def expected(equation, arrays):
    return opt_einsum.contract(equation, *arrays, optimize="greedy")


def random_network(seed, dtype):
    """Indices lie on one to four operands, some of them twice, and a few reach the output."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    count = rng.randint(13, 50)
    terms, extents = [""] * count, {}
    for index in map(opt_einsum.get_symbol, range(30, 30 + count + count // 3)):
        extents[index], near = rng.choice([1, 2, 2, 3]), rng.randrange(count)
        for _ in range(rng.choice([1, 2, 2, 2, 3, 4])):
            terms[(near + rng.randrange(5)) % count] += index
    arrays = []
    for term in terms:
        real, imaginary = numbers.uniform(0.3, 1, (2, *(extents[index] for index in term)))
        if "complex" in dtype:
            arrays.append(np.asarray(real + 0.2j * imaginary, dtype) if rng.random() < 0.7 else np.asarray(real, "f4"))
        else:
            arrays.append(np.asarray(real > 0.35 if dtype == "int64" else real, dtype))
    return ",".join(terms) + "->" + "".join(rng.sample(sorted(extents), rng.randint(0, 3))), arrays


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "complex64", "int64"])
def test_random_networks(device_db, dtype):
    for seed in range(4):
        equation, arrays = random_network(seed, dtype)
        want = expected(equation, [array.astype(np.promote_types(dtype, "i8")) for array in arrays])
        got = device_db.einsum(equation, *arrays).to_numpy()
        assert (got.dtype, got.shape) == (dtype, want.shape)
        np.testing.assert_allclose(got, want, {"int64": 0, "float32": 1e-4, "complex64": 1e-4}.get(dtype, 1e-12))


def test_a_circuit_keeps_its_plan_for_new_gates_and_a_gpu_replays_it(device_db, device):
    replays = []
    for seed in range(2 if device == "cpu" else 6):
        equation, arrays = circuit(5, 6, 5, seed)
        result = device_db.einsum(equation, *arrays)
        np.testing.assert_allclose(result.to_numpy(), expected(equation, arrays), 1e-9)
        assert result.stats["planned"] == (not seed)
        replays += steps(result.stats, "replay")
    assert len(result.stats["steps"]) < 10
    assert bool(replays) == (device != "cpu")


def test_a_network_is_one_replay(monkeypatch):
    monkeypatch.setattr(opening, "CudaBackend", MockCard)
    monkeypatch.setattr(devices, "Measurer", lambda chosen: None)
    with serving(device="cuda:0") as (_, db):
        results = [db.einsum(equation, *arrays) for equation, arrays in (lattice(2, 130, seed) for seed in range(4))]
    assert [step["count"] for step in steps(results[0].stats, "contract")] == [259]
    assert [step["op"] for step in results[-1].stats["steps"]] == ["replay"]
    np.testing.assert_allclose(results[-1].to_numpy(), expected(*lattice(2, 130, 3)), 1e-12)


def test_a_chain_deeper_than_pythons_stack_with_an_index_in_common(db):
    angles = np.random.default_rng(0).normal(size=(1200, 2))
    turns = np.moveaxis([[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]], 2, 0)
    arguments = [part for n, turn in enumerate(turns) for part in (turn, [n + 1, n + 2, 0])]
    got = db.einsum(*arguments, [0, 1, len(turns) + 1]).to_numpy()
    np.testing.assert_allclose(got[:, 1, 0], np.sin(angles.sum(0)), atol=1e-11)


def test_integer_networks_are_exact_or_refused(device_db):
    def fibonacci(count):
        step = np.array([[1, 1], [1, 0]])
        return device_db.einsum(*(part for n in range(count) for part in (step, [n, n + 1]))).to_numpy()[0, 1]

    assert fibonacci(90) == 2_880_067_194_370_816_120
    with pytest.raises(einquery.Error, match="does not fit in int64"):
        fibonacci(93)
    with pytest.raises(einquery.Error, match="does not fit in int64"):  # nor does its estimate fit a float
        device_db.einsum(",".join("i" * 20), *[np.array([2**62, -(2**62)])] * 20)


@pytest.fixture(scope="module")
def cramped(device):
    """Two devices, on which an intermediate may take 256 KiB."""
    with serving(device=f"{device},{device}", max_dense_bytes=1 << 20) as (_, client):
        yield client


@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32", "int64"])
def test_a_network_that_would_not_fit_runs_in_slices_on_every_device(cramped, dtype):
    rng, equation = np.random.default_rng(0), "ab,ac,ad,bc,bd,cd,dz->z"  # every order makes a tensor over three indices
    extents = {"a": 60, "b": 60, "c": 60, "d": 60, "z": 2}
    arrays = [rng.integers(-1, 2, [extents[i] for i in term]).astype(dtype) for term in equation[:-3].split(",")]
    arrays = [array * (1 + 1j) if dtype == "complex128" else array for array in arrays]
    cramped.upload("ab", arrays[0], mode="replace")
    result = cramped.einsum(equation, "ab", *arrays[1:], alpha=2)
    ab, ac, ad, bc, bd, cd, dz = (array.astype(np.promote_types(dtype, "f8")) for array in arrays)
    want = [2 * (((ab * ad[:, [d]] * bd[:, d]) @ (bc * cd[:, d])) * ac).sum() for d in range(60)] @ dz
    np.testing.assert_array_equal(result.to_numpy(), want.astype(dtype), strict=True)
    (slices,), (planned,) = (steps(s, "slices") for s in (result.stats, cramped.explain(equation, "ab", *arrays[1:])))
    assert slices["count"] == planned["count"] > 2
    assert {step["slot"] for step in steps(result.stats, "contract")} == {0, 1}


def test_what_is_out_of_reach_is_refused(db):
    count, cube = 600, np.ones((2, 2, 2))
    bonds = np.random.default_rng(0).permutation(np.arange(3 * count) // 2).reshape(count, 3)
    equation, arrays = Network.of(bonds.tolist(), [cube] * count)
    with pytest.raises(einquery.Error, match="far larger than any memory"):
        db.einsum(equation, *arrays, optimize=[(0, 1)] * (count - 1))
    with pytest.raises(einquery.Error, match="slices"):  # the path begins with an outer product of five vectors
        db.einsum("a,b,c,d,e,a,b,c,d,e->", *[np.ones(4096)] * 10, optimize=[(0, 1), *((0, n) for n in range(8, 0, -1))])
    with pytest.raises(einquery.Error, match="32,768"):
        db.einsum(",".join("i" * 32_769), *[cube[0, 0]] * 32_769)


def test_the_search_for_an_order_can_be_cancelled_and_is_kept():
    axes = [Axis(str(n), 2) for n in range(150)]
    inputs = [
        [axes[n] for n in own] for own in np.random.default_rng(0).permutation(np.arange(300) // 2).reshape(-1, 3)
    ]
    check = [None, None, None].pop  # it raises from its fourth call on
    with pytest.raises(IndexError):
        paths.find_path(inputs, [], check)
    path = paths.find_path(inputs, [], quick=True)
    assert sorted(number for pair in path for number in pair) == list(range(2 * len(inputs) - 2))
    assert paths.find_path(inputs, [], check, quick=True) is path
