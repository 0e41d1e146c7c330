"""Regrid daily fields from latitude and longitude to a polar map, in SQL.

    einquery serve &
    python examples/regridding.py

Regridding is a sparse matrix times a dense one: each cell of the map has weights for four cells of the source. The
weights are made once and serve every day. The temperatures are made up, so that the error is known.
"""

from __future__ import annotations

import argparse
import os

import numpy as np
import xarray as xr

import einquery

# Bilinear weights, from a grid of whole degrees to a square map that is centred on the North Pole.
WEIGHTS = """
CREATE OR REPLACE TABLE weights AS
WITH map AS (
    SELECT y, x, 90 - sqrt(east * east + north * north) AS lat, (degrees(atan2(north, east)) + 360) % 360 AS lon
    FROM (SELECT y, 80 * (y + 0.5) / $1 - 40 AS north FROM range($1) t(y)),
         (SELECT x, 80 * (x + 0.5) / $1 - 40 AS east FROM range($1) t(x))
)
SELECT y, x, floor(map.lat)::BIGINT + up AS lat, (floor(map.lon)::BIGINT + across) % 360 AS lon,
       (1 - abs(floor(map.lat) + up - map.lat)) * (1 - abs(floor(map.lon) + across - map.lon)) AS w
FROM map, range(2) a(up), range(2) b(across)
"""

# A source cell that is NULL, such as land in a field of the sea, gives its weight to the others.
REGRID = """
SELECT day, y, x, SUM(w * t) / SUM(w) FILTER (WHERE t IS NOT NULL) AS t
FROM weights JOIN field USING (lat, lon)
GROUP BY day, y, x
ORDER BY day, y, x
"""


def temperature(day: xr.DataArray, lat: xr.DataArray, lon: xr.DataArray) -> xr.DataArray:
    """Cold at the pole, with a wave that drifts east."""
    return 245 + np.cos(np.radians(lat)) * (55 + 8 * np.sin(np.radians(3 * lon - 9 * day)))


def made_up_field(days: int) -> xr.DataArray:
    labels = {"day": np.arange(days), "lat": np.arange(91), "lon": np.arange(360)}
    axes = [xr.DataArray(values, {name: values}) for name, values in labels.items()]
    return temperature(*axes).transpose(*labels).rename("t")


def map_coordinates(size: int) -> tuple[xr.DataArray, xr.DataArray]:
    """The latitude and the longitude of each cell of the map."""
    north, east = (xr.DataArray(80 * (np.arange(size) + 0.5) / size - 40, dims=name) for name in "yx")
    return 90 - np.hypot(north, east), np.degrees(np.arctan2(north, east)) % 360


def regrid(db: einquery.Client, field: xr.DataArray, size: int) -> einquery.Result:
    db.upload("field", field, mode="replace")
    db.sql(WEIGHTS, [size], route="never")
    return db.sql(REGRID, route="always")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--days", type=int, default=60)
    parser.add_argument("--size", type=int, default=300, help="cells along each side of the map; an even number")
    parser.add_argument("--url", default="grpc://127.0.0.1:8815")
    args = parser.parse_args()
    field = made_up_field(args.days)
    with einquery.connect(args.url, token=os.environ.get("EINQUERY_TOKEN")) as db:
        polar = regrid(db, field, args.size).to_xarray()
    error = abs(polar - temperature(field["day"], *map_coordinates(args.size))).max()
    print(f"From {dict(field.sizes)} to {dict(polar.sizes)}, with an error of at most {error:.4f} K.")


if __name__ == "__main__":
    main()
