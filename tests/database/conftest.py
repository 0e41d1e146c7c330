"""Engines over real DuckDB databases, and a stand-in router that shows what the engine hands to the real one."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

from einquery.dense import Cells, Dense, Labels
from einquery_server.context import Context
from einquery_server.engine import Engine
from einquery_server.engine.route import Route
from einquery_server.errors import RequestError
from einquery_server.requests import Options, QueryRequest
from einquery_server.settings import Settings


class Client:
    def __init__(self, engine):
        self.engine = engine

    def result(self, sql, params=None, context=None, **options):
        return self.engine.query(QueryRequest(sql=sql, params=params, options=Options(**options)), context or Context())

    def table(self, *args, **kwargs):
        return self.result(*args, **kwargs).to_table()

    def rows(self, *args, **kwargs):
        return list(zip(*(column.to_pylist() for column in self.table(*args, **kwargs).columns), strict=True))

    def error(self, *args, **kwargs):
        with pytest.raises(RequestError) as caught:
            self.table(*args, **kwargs)
        return caught.value

    def upload(self, name, data, mode="create", dims=None, context=None):
        data = dense(data) if isinstance(data, np.ndarray) else data
        data = data.to_reader() if isinstance(data, pa.Table) else data
        return self.engine.upload(name, data, mode, dims, context or Context())

    def describe(self, name):
        return self.engine.describe(name, Context())

    def peek(self, look, before=""):
        """With the stand-in router: what `look(session)` gives at the end of a script."""
        seen = []
        self.router.look = lambda session, sql: seen.append(look(session)) if "peek" in sql else None
        self.table(before.replace("PEEK", "SELECT 'peek'") if "PEEK" in before else f"{before}; SELECT 'peek'")
        return seen[0]

    @property
    def router(self):
        return self.engine._router


def dense(array):
    names = "ijk"[: array.ndim]
    value = pa.float32() if array.dtype.itemsize == 2 else pa.from_numpy_dtype(array.dtype)
    schema = pa.schema([*((name, pa.int32()) for name in names), ("v", value)])
    labels = [Labels(axis, pa.array(range(n), pa.int32()), True) for axis, n in enumerate(array.shape)]
    return Dense(schema, array.shape, (*labels, Cells(array)))


class StandInRouter:
    """Sends each query that calls `sum` on a detour through a temporary table, as the real router would."""

    def __init__(self, settings, budget):
        self.routed, self.invalidated, self.stores = [], [], []
        self.look = lambda session, sql: None
        self.detour = None
        self._names = itertools.count()

    def select(self, session, sql, params, options, stats, explain=False, sources=None, download=True):
        self.look(session, sql)
        if options.route == "never" or "sum(" not in sql:
            return Route()
        self.routed.append(sql)
        if self.detour is not None:
            return self.detour
        name = f"_einquery_{next(self._names)}"
        session.cursor.execute(f"CREATE TEMP TABLE {name} AS {sql}", params)
        return Route(sql=lambda: f"SELECT * FROM {name}")

    def parse(self, sql, parse):
        return parse()

    def from_resident(self, state, asked, context):
        return None

    def detour_through(self, sql, array=None):
        self.detour = Route(None if array is None else dense(array), lambda: sql)

    def invalidate(self, tables):
        self.invalidated.append(None if tables is None else sorted(map(str, tables)))

    def cached(self, table):
        return None

    def stored(self, table, version, dense):
        self.stores.append((str(table), version))

    def session_tensor(self, table, dense, columns=None):
        return None

    def describe(self, session, table):
        return {}

    def resident(self, table):
        return {}

    def readiness(self):
        return {"ready": True}

    def close(self):
        pass


def _opener():
    engines = []

    def open_engine(database=":memory:", stand_in=False, **settings):
        with pytest.MonkeyPatch.context() as patch:
            if stand_in:
                patch.setattr("einquery_server.engine.engine.Router", StandInRouter)
            engines.append(Engine(Settings(database=str(database), device="cpu", **settings)))
        return Client(engines[-1])

    yield open_engine
    for engine in engines:
        engine.close()


open_engine = pytest.fixture(_opener, name="open_engine")
open_shared_engine = pytest.fixture(_opener, name="open_shared_engine", scope="module")


@pytest.fixture
def db(open_engine):
    return open_engine()


@pytest.fixture
def spied(open_engine):
    return open_engine(stand_in=True)
