"""El Niño from a NetCDF file of monthly sea surface temperatures, in SQL.

    pip install ".[files]" iris-sample-data
    einquery serve &
    python examples/climate.py

The default file is the Met Office's OSTIA analysis of the equatorial oceans from 2006 to 2010, which the
iris-sample-data package ships. Another file needs a variable over time, latitude and longitude, in that order.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import xarray as xr

import einquery

# Each cell's departure from its own mean for that calendar month. Land is NULL, and stays NULL.
ANOMALY = """
CREATE OR REPLACE TABLE sst_anomaly AS
WITH normal AS (
    SELECT month(time) AS month, lat, lon, AVG(temperature) AS temperature FROM sst GROUP BY ALL
)
SELECT time, sst.lat, sst.lon, sst.temperature - normal.temperature AS v
FROM sst JOIN normal ON normal.month = month(time) AND normal.lat = sst.lat AND normal.lon = sst.lon
"""

# The Niño 3.4 index: the area-weighted mean anomaly over 5°S to 5°N and 170°W to 120°W.
INDEX = """
CREATE OR REPLACE TABLE nino34 AS
SELECT time, SUM(v * cos(radians(lat))) / SUM(cos(radians(lat))) FILTER (WHERE v IS NOT NULL) AS v
FROM sst_anomaly
WHERE lat BETWEEN -5 AND 5 AND (lon + 360) % 360 BETWEEN 190 AND 240
GROUP BY time
"""

# How far each cell warms for each degree of the index: a contraction over time.
RESPONSE = """
SELECT lat, lon, SUM(a.v * n.v) / (SELECT SUM(v * v) FROM nino34) AS slope
FROM sst_anomaly a JOIN nino34 n USING (time)
GROUP BY lat, lon
"""


def analyse(db: einquery.Client, temperature: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """The index over time, and the map of each cell's response to it."""
    names = dict(zip(temperature.dims, ("time", "lat", "lon"), strict=True))
    db.upload("sst", temperature.reset_coords(drop=True).rename(names).rename("temperature"), mode="replace")
    db.sql(ANOMALY)
    db.sql(INDEX)
    return db.sql("FROM nino34 ORDER BY time").to_xarray(), db.sql(RESPONSE).to_xarray()


def sample_file() -> Path:
    try:
        import iris_sample_data
    except ImportError:
        raise SystemExit("Name a NetCDF file, or pip install iris-sample-data for the default one.") from None
    return Path(iris_sample_data.path, "ostia_monthly.nc")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--variable", default="surface_temperature")
    parser.add_argument("--url", default="grpc://127.0.0.1:8815")
    args = parser.parse_args()
    with (
        xr.open_dataset(args.file or sample_file()) as dataset,
        einquery.connect(args.url, token=os.environ.get("EINQUERY_TOKEN")) as db,
    ):
        index, response = analyse(db, dataset[args.variable])

    print("Niño 3.4 index, in kelvin")
    for month, value in zip(index["time"].dt.strftime("%Y-%m").values, index.values, strict=True):
        bar = "#" * round(10 * abs(value))
        print(f"{month} {value:+.2f} {bar if value < 0 else '':>25}|{bar if value > 0 else ''}")
    peak = response.isel(response.argmax(...))
    print(f"\nThe sea responds most, by {peak:.2f} K for each K of the index, at {peak.lat:.1f}°N {peak.lon:.1f}°E.")
    print("The tables sst, sst_anomaly and nino34 are still on the server; its console can draw them.")


if __name__ == "__main__":
    main()
