"""examples/climate.py on its real file, against the same analysis in xarray."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

EXAMPLE = Path(__file__).parents[2] / "examples" / "climate.py"


def test_it_agrees_with_xarray_and_finds_the_el_nino_of_2009(db, server, monkeypatch, capsys):
    pytest.importorskip("iris_sample_data")
    example = runpy.run_path(EXAMPLE)
    sst = xr.load_dataset(example["sample_file"]())["surface_temperature"]
    index, response = example["analyse"](db, sst)

    months = sst.astype(float).groupby("time.month")
    anomaly = months - months.mean()
    box = anomaly.sel(longitude=slice(190, 240))
    expected = box.weighted(np.cos(np.radians(box.latitude.astype(float)))).mean(("latitude", "longitude"))
    slope = (anomaly * expected).sum("time", min_count=1) / (expected**2).sum()
    np.testing.assert_allclose(index, expected, atol=1e-9)
    np.testing.assert_allclose(response, slope, atol=1e-9)

    monkeypatch.setattr(sys, "argv", ["climate.py", "--url", server.flight_url])
    example["main"]()
    peak = str(expected.idxmax().values)[:7]
    assert "2009-11" <= peak <= "2010-02"
    assert f"{peak} {expected.max():+.2f}" in capsys.readouterr().out
