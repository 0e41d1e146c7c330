"""Tensor networks with random values: a lattice of small tensors, and the amplitude of a quantum circuit."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import opt_einsum


class Network(NamedTuple):
    equation: str
    arrays: list[np.ndarray]

    @classmethod
    def of(cls, indices: list[list[int]], arrays: list[np.ndarray]) -> Network:
        """A network whose value is one number."""
        return cls(",".join("".join(map(opt_einsum.get_symbol, own)) for own in indices) + "->", arrays)


def lattice(rows: int, columns: int, seed: int, bond: int = 2) -> Network:
    """A tensor at each site, joined to its neighbours. Cells are positive, and scaled so that the value is near 1."""
    random, sites = np.random.default_rng(seed), list(itertools.product(range(rows), range(columns)))
    indices: dict[tuple[int, int], list[int]] = {site: [] for site in sites}
    for number, (one, other) in enumerate(_bonds(rows, columns)):
        indices[one].append(number)
        indices[other].append(number)
    arrays = [random.uniform(0.5, 1.5, [bond] * len(own)) / bond ** (len(own) / 2) for own in indices.values()]
    return Network.of(list(indices.values()), arrays)


def circuit(rows: int, columns: int, depth: int, seed: int) -> Network:
    """One amplitude of qubits on a grid. A layer is a random gate on each qubit, then on a quarter of the bonds."""
    random, fresh = np.random.default_rng(seed), itertools.count()
    wires = {site: next(fresh) for site in itertools.product(range(rows), range(columns))}
    zero = np.array([1, 0], complex)
    indices, arrays = [[wire] for wire in wires.values()], [zero] * len(wires)

    def gate(*sites: tuple[int, int]) -> None:
        before, size = [wires[site] for site in sites], 2 ** len(sites)
        wires.update((site, next(fresh)) for site in sites)
        indices.append([*(wires[site] for site in sites), *before])
        unitary = np.linalg.qr(random.standard_normal((size, 2 * size)).view(complex))[0]
        arrays.append(np.ascontiguousarray(unitary).reshape([2] * 2 * len(sites)))

    for layer in range(depth):
        for site in wires:
            gate(site)
        along, parity = layer % 2, layer // 2 % 2
        for one, other in _bonds(rows, columns):
            if one[along] != other[along] and one[along] % 2 == parity:
                gate(one, other)
    return Network.of([*indices, *([wire] for wire in wires.values())], [*arrays, *[zero] * len(wires)])


def _bonds(rows: int, columns: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    sites = itertools.product(range(rows), range(columns))
    return [((y, x), to) for y, x in sites for to in ((y + 1, x), (y, x + 1)) if to[0] < rows and to[1] < columns]
