import duckdb
import pytest

from einquery_server.engine.route.select import PLANNER_FAULT
from generate.compare import assert_same

MOVES_DATA = ("load", "view", "emit")


class Twins:
    """A server and plain DuckDB, given the same statements."""

    def __init__(self, db, device):
        self.db, self.device, self.oracle = db, device, duckdb.connect()
        self.oracle.execute("SET TimeZone = 'UTC'")

    def run(self, sql):
        self.oracle.execute(sql)
        return self.db.sql(sql, route="never")

    def check(self, sql, params=None, ordered=False, tolerance=1e-9, same_as=None, **options):
        """The stats of a query whose answer is DuckDB's: to the same SQL or, for syntax that it lacks, to `same_as`."""
        result = self.db.sql(sql, params, **{"route": "always"} | options)
        assert_same(result.to_arrow(), self.oracle.execute(same_as or sql, params).to_arrow_table(), ordered, tolerance)
        assert not any(PLANNER_FAULT in reason for reason in result.stats["declined"])
        return result.stats

    def kernels(self, sql, params=None, **options):
        """The operations that kernels did for a query whose answer is DuckDB's."""
        steps = self.check(sql, params, **options)["steps"]
        return [step["op"] for step in steps if step["device"] == self.device and step["op"] not in MOVES_DATA]

    def grid(self, name, value="DOUBLE", where="true", order=None, **extents):
        """Make a table of values that sum exactly in any order."""
        keys = ", ".join(extents)
        ranges = ", ".join(f"range({extent}) r_{key}({key})" for key, extent in extents.items())
        cell = f"((hash('{name}', {keys}) % 33)::INTEGER - 16) / {1 if 'INT' in value else 8}"
        self.run(
            f"CREATE OR REPLACE TABLE {name} AS SELECT {keys}, ({cell})::{value} AS v "
            f"FROM {ranges} WHERE {where} ORDER BY {order or keys}"
        )


@pytest.fixture(scope="session")
def make_twins():
    """For a server of a module's own."""
    return Twins


@pytest.fixture(scope="module")
def twins(device_db, device):
    return Twins(device_db, device)


@pytest.fixture(scope="module")
def cpu_twins(db):
    return Twins(db, "cpu")
