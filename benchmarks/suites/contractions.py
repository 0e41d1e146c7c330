"""float64 matrix products, and products that are long, thin or many, beside PyTorch."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.harness import Bench, Row
from benchmarks.suites._gpu import Card

ORIENTATIONS = ("ik,kj->ij", "ik,jk->ij", "ki,kj->ij", "ki,jk->ij")
ROUNDS = {4096: 16, 8192: 6}  # at its power limit a card's clock swings by a fifth, over tenths of a second

# work, equation, extents, floor, aim
SHAPES = (
    ("64x64, K = 2^22", "ik,kj->ij", {"i": 64, "j": 64, "k": 2**22}, 0.9, 1.2),
    ("16384^2 times a vector", "ik,k->i", {"i": 16384, "k": 16384}, 0.9, 1.2),
    ("a vector times 16384^2", "k,kj->j", {"j": 16384, "k": 16384}, 0.9, 1.2),
    ("16384^2 times 4 vectors", "ik,kj->ij", {"i": 16384, "j": 4, "k": 16384}, None, 1),
    ("dot product of 2^26", "k,k->", {"k": 2**26}, None, None),
    ("outer product 8192^2", "i,j->ij", {"i": 8192, "j": 8192}, None, None),
    ("2^20 products of 4^3", "bik,bkj->bij", {"b": 2**20, "i": 4, "j": 4, "k": 4}, None, None),
    ("2^14 products of 32^3", "bik,bkj->bij", {"b": 2**14, "i": 32, "j": 32, "k": 32}, None, None),
    ("2047^3", "ik,kj->ij", dict.fromkeys("ijk", 2047), None, None),
)


def run(bench: Bench) -> Iterator[Row]:
    card = Card(bench)
    for size in (4096,) if bench.quick else (4096, 8192):
        for equation in ORIENTATIONS:
            if bench.wants(work := f"float64 {size}^3 {equation}"):
                ours, peer, kernel = card.compare(equation, dict.fromkeys("ijk", size), "float64", ROUNDS[size])
                teraflops = 2 * size**3 / 1e12
                yield Row(work, teraflops / ours, "TFLOP/s", "cuBLAS", teraflops / peer, 0.92, 1.05, kernel)
    for dtype in "float64", "float32":
        for name, equation, extents, floor, aim in SHAPES:
            if bench.wants(work := f"{dtype} {name}"):
                ours, peer, kernel = card.compare(equation, extents, dtype)
                yield Row(work, ours * 1e6, "us", "PyTorch", peer * 1e6, floor, aim, kernel)
    if bench.wants(work := "one call, 8^3"):
        ours, peer, kernel = card.compare("ik,kj->ij", dict.fromkeys("ijk", 8), "float64")
        yield Row(work, ours * 1e6, "us", "PyTorch", peer * 1e6, note=kernel)
