"""Several files as one dataset: end to end along the one axis whose labels differ, and side by side by variable."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from einquery.errors import Error
from einquery.variables import Block, Dataset, Variable
from einquery_server.archives.chunking import Chunking

Named = Mapping[str, Dataset]  # by path


def combine(found: Named) -> Dataset:
    """Attributes, and variables that lack the axis, are those of the first file."""
    alike: dict[frozenset[str], dict[str, Dataset]] = {}
    for path, dataset in found.items():
        names = frozenset(name for name, variable in dataset.variables.items() if not variable.is_coordinate)
        alike.setdefault(names, {})[path] = dataset
    joined = {next(iter(group)): _end_to_end(group) for group in alike.values()}
    for (one, a), (other, b) in itertools.combinations(joined.items(), 2):
        if dims := _differing([a, b]):
            raise Error(f"{one} and {other} have other variables, and the files like them differ along {dims[0]!r}")
    variables: dict[str, Variable] = {}
    for dataset in joined.values():
        variables |= {name: variable for name, variable in dataset.variables.items() if name not in variables}
    return replace(next(iter(joined.values())), variables=variables)


def _end_to_end(found: Named) -> Dataset:
    if len(found) == 1:
        return next(iter(found.values()))
    dims = _differing(list(found.values()))
    if len(dims) != 1 or not all(_labels(dataset, dims[0]) is not None for dataset in found.values()):
        what = f"they differ along {', '.join(map(repr, dims))}" if dims else "their axes are all the same"
        raise Error(f"its files must differ in the labels of exactly one axis, and {what}")
    found = _in_order(found, dims[0])
    first = next(iter(found.values()))
    if lacking := [path for path, dataset in found.items() if dataset.variables.keys() < first.variables.keys()]:
        raise Error(f"{lacking[0]} lacks a coordinate that {next(iter(found))} has")
    variables = {
        name: _joined(name, {path: each.variables[name] for path, each in found.items()}, variable.dims.index(dims[0]))
        for name, variable in first.variables.items()
        if dims[0] in variable.dims
    }
    return replace(first, variables=first.variables | variables)


def _labels(dataset: Dataset, dim: str) -> np.ndarray | None:
    variable = dataset.variables.get(dim)
    return np.asarray(variable.whole()) if variable is not None and variable.dims == (dim,) else None


def _differing(datasets: Sequence[Dataset]) -> list[str]:
    seen: dict[str, tuple[int, str | None, np.ndarray | None]] = {}
    differing: dict[str, None] = {}
    for dataset in datasets:
        for dim, size in {
            d: n for v in dataset.variables.values() for d, n in zip(v.dims, v.shape, strict=True)
        }.items():
            labels = _labels(dataset, dim)
            calendar = None if labels is None else dataset.variables[dim].calendar
            first = seen.setdefault(dim, (size, calendar, labels))
            if first[1] != calendar:
                raise Error(f"its files have {dim!r} in different calendars")
            if first[0] != size or not np.array_equal(first[2], labels):  # type: ignore[arg-type]
                differing[dim] = None
    return list(differing)


def _in_order(found: Named, dim: str) -> Named:
    """Files follow one another in the direction that the labels run within them."""
    labels = {path: own for path, each in found.items() if (own := _labels(each, dim)) is not None and len(own)}
    paths = sorted(labels, key=lambda path: labels[path].min())
    for before, after in itertools.pairwise(paths):
        if labels[before].max() >= labels[after].min():
            raise Error(f"{before} and {after} overlap along {dim!r}")
    descends = any(own[0] > own[-1] for own in labels.values())
    return {path: found[path] for path in (reversed(paths) if descends else paths)}


def _joined(name: str, found: Mapping[str, Variable], axis: int) -> Variable:
    """Each file decodes its own part, since packing and the units of time differ from file to file."""
    parts = list(found.values())
    first, starts = parts[0], np.cumsum([0, *(part.shape[axis] for part in parts)])
    for path, part in found.items():
        if (part.dims, part.calendar, part.attrs.get("units")) != (
            first.dims,
            first.calendar,
            first.attrs.get("units"),
        ):
            raise Error(f"{name!r} has other dimensions or units in {path} than in {next(iter(found))}")
    dtype = functools.reduce(np.result_type, (part.dtype for part in parts))

    def pieces(block: Block) -> Iterator[tuple[Variable, Block]]:
        low, high = block[axis].start, block[axis].stop
        for number in range(np.searchsorted(starts, low, "right") - 1, np.searchsorted(starts, high)):
            own = slice(int(max(low - starts[number], 0)), int(min(high, starts[number + 1]) - starts[number]))
            yield parts[number], (*block[:axis], own, *block[axis + 1 :])

    def read(block: Block) -> np.ndarray:
        cells = [part.read(own).astype(dtype, copy=False) for part, own in pieces(block)]
        return cells[0] if len(cells) == 1 else np.ma.concatenate(cells, axis)

    def paths(block: Block) -> list[str]:
        return [path for part, own in pieces(block) for path in part.source.paths(own)]

    edges = list(first.source.edges)
    edges[axis] = np.unique(np.concatenate([part.source.edges[axis] + starts[n] for n, part in enumerate(parts)]))
    shape = (*first.shape[:axis], int(starts[-1]), *first.shape[axis + 1 :])
    return replace(first, shape=shape, dtype=dtype, read=read, source=Chunking(tuple(edges), paths))
