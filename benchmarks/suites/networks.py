"""Complex products and tensor networks through einsum, beside cuBLAS and opt_einsum.

A network is a warm request from a separate client, which sends new arrays each time. Its peer is a compiled opt_einsum
expression with the same order, on arrays that PyTorch already holds on the GPU, or on NumPy's without one.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import opt_einsum

import einquery
from benchmarks.harness import Bench, Row, Skip, median_ms
from benchmarks.suites._networks import Network, circuit, lattice
from einquery_server.cli.launch import local_server
from einquery_server.graph.axes import Axis
from einquery_server.passes.paths import find_path

WARMUPS = 5  # a GPU records the third run, and times each launch of the first replay


def run(bench: Bench) -> Iterator[Row]:
    torch = bench.torch()
    if bench.on_gpu and torch is None:
        raise Skip("needs PyTorch as the peer")
    size, depth = (4096, 10) if bench.on_gpu else (512, 6)
    with local_server("--device", bench.device) as server, einquery.connect(server.flight_url, progress=False) as db:
        if bench.wants(work := "a lattice of 576 small tensors"):
            yield _network(db, bench, torch, work, [lattice(8, 72, seed) for seed in range(3)])
        if bench.wants(work := f"an amplitude of 30 qubits, {depth} layers deep"):
            yield _network(db, bench, torch, work, [circuit(5, 6, depth, seed) for seed in range(3)])
        if bench.wants(work := f"complex128 {size}^3"):
            yield from _product(db, bench, torch, work, size)


def _network(db: einquery.Client, bench: Bench, torch: Any, work: str, networks: list[Network]) -> Row:
    equation, arrays = networks[0]
    terms = equation.removesuffix("->").split(",")
    axes = {i: Axis(i, n) for term, x in zip(terms, arrays, strict=True) for i, n in zip(term, x.shape, strict=True)}
    path = opt_einsum.paths.ssa_to_linear(find_path([[axes[i] for i in term] for term in terms], []))
    expression = opt_einsum.contract_expression(equation, *(x.shape for x in arrays), optimize=path)
    held = [[torch.from_numpy(x).to(bench.device) if torch else x for x in each.arrays] for each in networks]
    wanted = [complex(expression(*own).item()) for own in held]
    ours_turn, peer_turn = itertools.cycle(zip(networks, wanted, strict=True)), itertools.cycle(held)
    steps: list[dict[str, Any]] = []

    def ours() -> None:
        network, want = next(ours_turn)
        result = db.einsum(equation, *network.arrays, optimize=path)
        steps[:] = result.stats["steps"]
        if not abs((got := result.to_numpy().item()) - want) <= 1e-9 * abs(want):
            raise AssertionError(f"{work} is {got}, and opt_einsum gives {want}")

    ours_ms = median_ms(ours, 30, 1, WARMUPS if bench.on_gpu else 1)
    peer_ms = median_ms(lambda: expression(*next(peer_turn)).item(), 30, 1)
    note = ", ".join(f"{step['op']} {step['elapsed_ms']:.1f} ms" for step in steps)
    peer = f"opt_einsum on {'PyTorch' if torch else 'NumPy'}"
    targets = {"floor": 1, "aim": 5} if bench.on_gpu else {}
    return Row(work, ours_ms, "ms", peer, peer_ms, note=f"{len(terms)} tensors; {note}", **targets)


def _product(db: einquery.Client, bench: Bench, torch: Any, work: str, size: int) -> Iterator[Row]:
    """Operands and result stay on the device, as temporary tables.

    The kernels' time has one operand's conversions. The other is read where it lies, so a GPU keeps its residues.
    """
    random = np.random.default_rng(0)
    a, b = random.standard_normal((2, size, 2 * size)).view(complex)
    probe, kernel_ms, kernels = random.standard_normal(size), list[float](), list[str]()
    left, right = (torch.from_numpy(x).to(bench.device) if bench.on_gpu else x for x in (a, b))
    with db.session() as session:
        session.upload("a", a, temporary=True)
        session.upload("b", b, temporary=True)

        def ours() -> None:
            steps = session.einsum("ik,kj->ij", "a", "b", into="c").stats["steps"]
            kernel_ms.append(sum(step["elapsed_ms"] for step in steps if "kernel" in step))
            kernels[:] = (step["kernel"] for step in steps if "kernel" in step)

        session.upload("c", np.zeros(1), temporary=True)
        peer_ms = median_ms(lambda: (left @ right)[0, 0].item(), 9, 1, warmups=2)  # afterwards, the server would tune
        request_ms = median_ms(ours, 9, 1, warmups=2)
        got, want = session.einsum("ij,j->i", "c", probe).to_numpy(), a @ (b @ probe)
    if not np.linalg.norm(got - want) < 1e-12 * np.linalg.norm(want):
        raise AssertionError(f"{work} is off by {np.linalg.norm(got - want) / np.linalg.norm(want):.1e}")
    peer, targets = ("cuBLAS", {"floor": 0.85, "aim": 1.5}) if bench.on_gpu else ("NumPy", {})
    yield Row(
        f"{work}, kernels", float(np.median(kernel_ms[2:])), "ms", peer, peer_ms, note=", ".join(kernels), **targets
    )
    yield Row(f"{work}, the whole request", request_ms, "ms", peer, peer_ms)
