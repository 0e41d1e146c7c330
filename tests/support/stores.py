"""Stores to attach, written with TensorStore alone, and what stats say of reading them."""

import json
from pathlib import Path

import numpy as np
import tensorstore
import xarray as xr

_ZSTD = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "zstd", "configuration": {"level": 1}}]


def weather(days=400, lats=7, lons=10, seed=0):
    """Daily from 2020-01-01. `heat` has gaps, and a day and a place with no value at all."""
    rng, shape = np.random.default_rng(seed), (days, lats, lons)
    heat = (280 + 10 * rng.standard_normal(shape)).astype(np.float32)
    heat[rng.random(shape) < 0.05] = heat[3:4] = heat[:, 2, 4] = np.nan
    dims = ("time", "lat", "lon")
    return xr.Dataset(
        {
            "heat": (dims, heat, {"units": "K"}),
            "kind": (dims, rng.integers(-3, 9, shape, np.int16)),
            "rain": (dims, rng.random(shape)),
        },
        {
            "time": np.datetime64("2020-01-01", "ns") + np.arange(days).astype("m8[D]"),
            "lat": np.linspace(60, -60, lats),
            "lon": np.arange(lons, dtype=np.float32) * 10,
        },
    )


def write_array(path, dims, shape, dtype, chunks, attrs=None):
    """An empty Zarr 3 array to write into."""
    metadata = {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunks)}},
        "codecs": _ZSTD,
        "data_type": np.dtype(dtype).name,
        "dimension_names": list(dims),
        "attributes": attrs or {},
        **({"fill_value": "NaN"} if np.dtype(dtype).kind == "f" else {}),
    }
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}, "metadata": metadata}
    options = {"context": tensorstore.Context({"file_io_sync": False}), "create": True, "delete_existing": True}
    return tensorstore.open(spec, shape=shape, **options).result()


def write_store(path, dataset, **chunks):
    """As Zarr 3. A dimension that is not named is one chunk long."""
    Path(path).mkdir(parents=True, exist_ok=True)
    Path(path, "zarr.json").write_text(json.dumps({"zarr_format": 3, "node_type": "group"}))
    for name, variable in dataset.variables.items():
        variable = xr.conventions.encode_cf_variable(variable) if variable.dtype.kind == "M" else variable
        sizes = [extent if name in dataset.dims else chunks.get(dim, extent) for dim, extent in variable.sizes.items()]
        array = write_array(Path(path, name), variable.dims, variable.shape, variable.dtype, sizes, variable.attrs)
        array.write(variable.values).result()
    return str(path)


def reads(stats, field="chunks"):
    """By column."""
    return {step["tensor"].rpartition(".")[2]: step[field] for step in stats["steps"] if "chunks" in step}


def on_kernels(stats):
    return any("kernel" in step for step in stats["steps"]) and not stats["declined"]
