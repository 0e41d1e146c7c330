"""NetCDF and Zarr variables, beside the netCDF4 library's, zarr's and xarray's reading of them."""

import pathlib

import iris_sample_data
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

from einquery import Error, loaders, variables
from einquery.loaders import cf

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:WARNING.*not used")


@pytest.fixture(params=["dense", "streamed"])
def load(request, db, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(variables, "BLOCK_BYTES", 16)

    def load_file(path, notes=None, **options):
        loaders.load(db, path, "t", mode="replace", note=([] if notes is None else notes).append, **options)
        return db.sql("FROM t ORDER BY ALL").to_arrow().to_pydict()

    return load_file


F4, I2 = np.float32, np.int16
VARIABLES = {  # the type, the raw numbers that are written before the unwritten cells, and the attributes
    **{
        f"unwritten_{kind}": (kind, [0, 1], {}) for kind in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")
    },
    "wide": ("i8", [2**53 + 1, -1], {"_FillValue": -1}),
    "wide_unsigned": ("u8", [2**64 - 1, 0], {"_FillValue": 0}),
    "declared_fill_frees_the_default": ("i2", [-32767, 5], {"_FillValue": 5}),
    "several_missing": ("f4", [1, -9, -8], {"missing_value": F4([-9, -8])}),
    "both": ("i4", [1, 2, 3], {"_FillValue": 1, "missing_value": np.int32(2)}),
    "nan_beside_missing": ("f8", [np.nan, 1, 2], {"missing_value": 1.0}),
    "range": ("f8", [-1, 0, 9, 10], {"valid_range": [0.0, 9.0]}),
    "least": ("i2", [-1, 0], {"valid_min": I2(0)}),
    "most": ("i8", [2**53, 2**53 + 1], {"valid_max": 2**53}),
    "range_wins": ("i2", [0, 3, 6], {"valid_range": I2([0, 5]), "valid_min": I2(2)}),
    "packed": ("i2", [3, 7, 101], {"scale_factor": F4(0.1), "add_offset": F4(273.15), "valid_max": I2(100)}),
    "packed_double": ("i4", [3, -5], {"scale_factor": 0.01, "_FillValue": -5}),
    "offset": ("u1", [3], {"add_offset": 0.5, "_FillValue": 9}),
    "range_of_no_cell": ("i2", [-3000, 200], {"scale_factor": 0.01, "valid_range": [185.16, 331.16]}),
    "unsigned": ("i1", [-56, -1, -3], {"_Unsigned": "true", "_FillValue": -1, "valid_max": np.int8(-6)}),
    "big_endian": (">i2", [1, 258], {"_FillValue": 1}),
}


def write_netcdf(path, described, size=5):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("x", size)
        for name, (kind, raw, attrs) in described.items():
            endian = "big" if kind[0] == ">" else "native"
            variable = file.createVariable(name, kind, ("x",), fill_value=attrs.get("_FillValue"), endian=endian)
            variable.set_auto_maskandscale(False)
            variable[: len(raw)] = np.array(raw, kind)
            variable.setncatts({key: value for key, value in attrs.items() if key != "_FillValue"})
    return path


def test_missing_and_packed_values_are_read_as_netcdf4_reads_them(load, tmp_path):
    got = load(write_netcdf(tmp_path / "a.nc", VARIABLES))
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        for name in VARIABLES:
            expected = [value if value == value else None for value in file[name][:].tolist()]
            assert (name, repr(got[name])) == (name, repr(expected))


def test_options_keep_what_would_be_null(load, tmp_path):
    path = write_netcdf(tmp_path / "a.nc", {"pixel": ("u2", [65535, 7], {"valid_max": np.uint16(5)})}, 2)
    assert load(path, fill_as="data", ignore_valid_range=True)["pixel"] == [65535, 7]
    path = write_netcdf(tmp_path / "b.nc", {"u": ("f4", [np.nan, -9], {"_FillValue": -9})}, 2)
    np.testing.assert_equal(load(path, keep_nan=True)["u"], [np.nan, None])


def test_a_missing_value_written_as_a_double_still_masks_floats(load, tmp_path):
    assert load(write_netcdf(tmp_path / "a.nc", {"u": ("f4", [1e20, 1], {"missing_value": 1e20})}, 2))["u"] == [None, 1]


def test_a_range_in_unpacked_units_stops_the_load(load, tmp_path):
    attrs = {"scale_factor": 0.5, "valid_range": [150.0, 400.0]}
    path = write_netcdf(tmp_path / "a.nc", {"air": ("i2", [560, 600], attrs)}, 2)
    with pytest.raises(Error, match=r"'air'.*--ignore-valid-range"):
        load(path)
    assert load(path, ignore_valid_range=True)["air"] == [280, 300]


def test_the_labels_of_an_axis_are_not_masked_by_a_range(load, tmp_path):
    described = {"x": ("u1", [0, 255], {"valid_max": np.uint8(180)}), "u": ("i4", [1, 2], {})}
    assert load(write_netcdf(tmp_path / "a.nc", described, 2)) == {"x": [0, 255], "u": [1, 2]}


def test_unwritten_times_are_null(load, tmp_path):
    units = {"units": "days since 1970-01-01"}
    described = {
        "near": ("f8", [0.5, np.nan], units),
        "far": ("i4", [0, 200_000], units),
        "model": ("i4", [1, 30], units | {"calendar": "360_day"}),
        "atomic": ("i4", [1, 2], units | {"calendar": "tai"}),
    }
    got = {name: list(map(str, values)) for name, values in load(write_netcdf(tmp_path / "a.nc", described, 3)).items()}
    assert got["near"] == ["1970-01-01 12:00:00", "None", "None"]
    assert got["far"] == ["1970-01-01 00:00:00", "2517-08-01 00:00:00", "None"]
    assert got["model"] == ["86400000000", "2592000000000", "None"]
    assert got["atomic"] == ["1970-01-02 00:00:00", "1970-01-03 00:00:00", "None"]


def test_a_block_is_decoded_from_metadata_alone():
    coding = cf.coding_of(
        np.dtype("i2"), {"scale_factor": F4(0.5), "units": "K"}, cf.Fill(-1, "null"), cf.Options(), False
    )
    values, valid = cf.decode(coding, I2([[3, -1]]))
    assert (values.dtype, values[valid].tolist(), valid.tolist()) == (F4, [1.5], [[True, False]])
    assert coding.attrs == {"units": "K"}


def test_names_and_dimensions_that_sql_would_confuse(load, tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("band", 2)
        file.createVariable("band", "i4", ("band",))[:] = [7, 8]
        for name, first in (("t", 1), ("T", 5), ("Band", 9)):
            file.createVariable(name, "i4", ("band", "band"))[:] = np.arange(first, first + 4).reshape(2, 2)
    notes = []
    assert load(tmp_path / "a.nc", notes) == {
        "band": [7, 7, 8, 8],
        "band_1": [7, 8, 7, 8],
        "t": [1, 2, 3, 4],
        "T_1": [5, 6, 7, 8],
        "Band_2": [9, 10, 11, 12],
    }
    assert len(notes) == 3


@pytest.mark.filterwarnings("ignore:Duplicate dimension")
def test_the_same_from_xarray_and_npz(db, tmp_path):
    db.upload("cov", xr.DataArray([[1, 2], [3, 4]], dims=("band", "band")), mode="replace")
    assert db.einsum("ij->ji", "cov").to_numpy().tolist() == [[1, 3], [2, 4]]
    db.upload("twins", xr.Dataset({"a": ("x", [1]), "b": ("X", [2]), "c": (("x", "X"), [[3]])}), mode="replace")
    assert db.sql("FROM twins.x, twins.X_1, twins.x_X_1").schema.names == ["x", "a", "X", "b", "x", "X_1", "c"]
    np.savez(tmp_path / "a.npz", w=[1], W=[2])
    assert loaders.load(db, tmp_path / "a.npz", "cased", mode="replace", note=print).tables == ("cased.w", "cased.W_1")


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC", 2, 3])
def test_what_xarray_encodes_comes_back(db, load, tmp_path, form):
    data = xr.Dataset(
        {
            "flag": ("x", [True, False]),
            "word": ("x", np.array(["é", "ab"], object)),
            "wait": ("x", np.array([90, "NaT"], "m8[s]").astype("m8[ns]")),
            "when": ("x", np.array(["NaT", "2020-01-01T06"], "M8[ns]")),
            "gap": ("x", [np.nan, 0.0]),
            "zero": ("x", np.array([0, 1], "i4")),
        },
        {"x": [0.0, 1.0], "height": ("x", [0.0, 2.0])},
    )
    path, encoding = tmp_path / "a", {"gap": {"_FillValue": -9.0}}
    if form in (2, 3):
        data.to_zarr(path, zarr_format=form, encoding=encoding)
    else:
        data.to_netcdf(path, format=form, encoding=encoding)
    load(path)
    xr.testing.assert_identical(db.sql("FROM t").to_xarray(dims=["x"]), data)


def write_zarr(path, form, fill, attrs=()):
    """The last chunk is never written."""
    group = zarr.open_group(path, mode="w", zarr_format=form)
    for name, values, value in (("x", [0, 1, 2, 3], 0), ("n", [0, 2**53 + 1, -9], fill)):
        named = {"attributes": {"_ARRAY_DIMENSIONS": ["x"]}} if form == 2 else {"dimension_names": ["x"]}
        array = group.create_array(name, shape=(4,), chunks=(1,), dtype="i8", fill_value=value, **named)
        array[: len(values)] = values
    array.attrs.update(dict(attrs))
    return path


@pytest.mark.parametrize(
    ("form", "fill", "attrs", "options", "expected"),
    [
        (2, 0, {}, {"fill_as": "data"}, [0, 2**53 + 1, -9, 0]),
        (2, 0, {}, {"fill_as": "null"}, [None, 2**53 + 1, -9, None]),
        (2, 0, {"_FillValue": -9}, {}, [0, 2**53 + 1, None, 0]),
        (2, -9, {}, {}, [0, 2**53 + 1, None, None]),
        (3, 0, {}, {}, [0, 2**53 + 1, -9, 0]),
        (3, -9, {}, {"fill_as": "null"}, [0, 2**53 + 1, None, None]),
        (3, -9, {"_FillValue": -9, "valid_max": 9}, {}, [0, None, None, None]),
    ],
)
def test_the_fill_value_of_a_zarr_array(load, tmp_path, form, fill, attrs, options, expected):
    path = write_zarr(tmp_path / "a.zarr", form, fill, attrs)
    assert load(path, **options) == {"x": [0, 1, 2, 3], "n": expected}
    assert load(path / "n", **options)["v"] == expected


def test_a_zero_that_may_be_a_fill_value_stops_the_load(load, tmp_path):
    path = write_zarr(tmp_path / "a.zarr", 2, 0)
    with pytest.raises(Error, match=r"'n'.*--fill-as data"):
        load(path)
    zarr.open_array(path / "n")[:] = 5
    assert load(path)["n"] == [5] * 4


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_a_group_has_the_coordinates_above_it(load, tmp_path, name):
    tree = xr.DataTree.from_dict({"/": xr.Dataset(coords={"x": [5, 6]}), "/g/h": xr.Dataset({"u": ("x", [1, 2])})})
    (tree.to_netcdf if name == "a.nc" else tree.to_zarr)(tmp_path / name)
    assert load(tmp_path / name) == {"x": [5, 6], "u": [1, 2]}


@pytest.mark.parametrize("name", ["atlantic_profiles", "rotated_pole", "space_weather", "SOI_Darwin", "orca2_votemper"])
def test_real_files_agree_with_xarray(db, name):
    path = pathlib.Path(iris_sample_data.path, f"{name}.nc")
    with xr.open_dataset(path) as expected:
        for variable in expected.data_vars.values():
            (table, *_) = loaders.load(db, path, name, mode="replace", select=[variable.name], note=print).tables
            got = db.sql(f"FROM {table}").to_xarray(dims=variable.dims, value=variable.name)
            if variable.ndim:  # a scalar only carries attributes, and is never written
                xr.testing.assert_identical(got.reset_coords(drop=True), variable.reset_coords(drop=True))
