"""The generated queries over stores that are attached, whole and in blocks, beside plain DuckDB over their rows.

PYTHONPATH=tests python -m generate.attached --cases 5000 --device cpu
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import xarray as xr

import einquery
from generate import tables
from generate.run import CASES_PER_WORLD, World
from support.servers import clear, start
from support.stores import write_store

KINDS = [*tables.INTEGER_LABELS * 3, "float", "time"]
DTYPES = {"DOUBLE": "f8", "FLOAT": "f4", "INTEGER": "i4", "TINYINT": "i1", "BIGINT": "i8", "DECIMAL(9, 2)": "f8"}
MISSING = 99


class StoreWorld(World):
    """Each table that `World` would create is written to a store instead. Its only writes are to the stores."""

    def __init__(self, db, seed, folder, archives):
        self.folder, self.archives = folder, archives
        super().__init__(db, seed, maker=self)

    def indices(self, rng):
        return [tables.Index(name, rng.choice(KINDS), rng.choice([1, 2, 3, 4, 5, 6, 8])) for name in "ijkl"]

    def rows(self, rng, table):
        return ""

    def both(self, sql):
        if sql.startswith("CREATE OR REPLACE TABLE"):
            table = next(each for each in self.tables if each.sql == sql.split()[4])
            self.db.attach(table.sql, self.store(table))
        else:
            super().both(sql)

    def write(self):
        self.store(self.rng.choice(self.tables))

    def change(self, table):
        return "SELECT 1"

    def ask(self, *query):
        self.archives.selection_bytes = self.rng.choice([32, 128, 1 << 20])
        super().ask(*query)

    def store(self, table):
        rng, numbers = self.rng, np.random.default_rng(self.rng.getrandbits(32))
        labels = {}
        for name, index in table.keys.items():
            positions = list(range(index.extent))[:: rng.choice([1, 1, -1])]
            positions += rng.choices(positions, k=rng.random() < 0.1)
            query = f"SELECT {index.label('p')} AS x FROM (SELECT unnest({positions})::BIGINT AS p)"
            labels[name] = self.oracle.sql(query).to_arrow_table()["x"].to_numpy()
        shape, data = tuple(map(len, labels.values())), xr.Dataset(coords=labels)
        grid = np.meshgrid(*labels.values(), indexing="ij")
        columns = {name: keys.ravel() for name, keys in zip(labels, grid, strict=True)}
        for value, kind in zip(table.values, table.value_types, strict=True):
            is_float, missing = DTYPES[kind][0] == "f", numbers.random(shape) < rng.choice([0, 0, 0.25])
            cells = (numbers.integers(-9, 13, shape) / (4 if is_float else 1)).astype(DTYPES[kind])
            if is_float and rng.random() < 0.1:
                cells[numbers.random(shape) < 0.1] = rng.choice([np.inf, -np.inf])
            columns[value.sql] = pa.array(cells.ravel(), mask=missing.ravel())
            data[value.sql] = list(labels), np.where(missing, cells.dtype.type(MISSING), cells), {"_FillValue": MISSING}
        self.oracle.register("fresh", pa.table(columns))
        self.oracle.execute(f"CREATE OR REPLACE TABLE {table.sql} AS FROM fresh")
        return write_store(self.folder / table.sql, data, **{name: rng.choice([1, 2, 3, 8]) for name in labels})


def run_worlds(seeds, device):
    counts = Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        start(device=device, log_level="error", read_dirs=[folder]) as server,
        einquery.connect(server.flight_url, progress=False) as db,
    ):
        for seed in seeds:
            clear(server)
            world = StoreWorld(db, seed, Path(folder, str(seed)), server.engine._database.archives)
            try:
                world.run(CASES_PER_WORLD)
            except AssertionError as error:
                counts["differences"] += 1
                print(f"seed {seed}: {str(error)[:400]}\n    {world.log[-1]}\n", flush=True)
            counts += world.counts
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    found = run_worlds(range(args.first_seed, args.first_seed + -(-args.cases // CASES_PER_WORLD)), args.device)
    print(
        *(f"{name}: {count:,}" for name, count in found.most_common(24)),
        f"{found['differences']} differences",
        sep="\n",
    )
    sys.exit(bool(found["differences"]))
