"""What each pass does to a graph. passes/NAME.txt holds a query, and its graph before and after the pass of that name.

After a deliberate change, record them again with `RECORD=1 pytest tests/planner/test_passes.py`.
"""

import os
from pathlib import Path

import pytest

import einquery
from einquery_server.graph.printing import graph_text
from einquery_server.passes import pipeline
from support.servers import start
from support.stores import weather, write_store

FIXTURES = sorted(Path(__file__).with_name("passes").glob("*.txt"))
TABLES = {"a": {"i": 40, "k": 50}, "b": {"k": 50, "j": 60}, "c": {"j": 60, "l": 20}, "long": {"t": 9000, "k": 50}}


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    store = write_store(tmp_path_factory.mktemp("store"), weather(days=4000, lats=20, lons=30)[["heat"]], time=100)
    with (
        start(device="cpu", read_dirs=[store], host_memory=64 << 20) as server,
        einquery.connect(server.flight_url, progress=False) as db,
    ):
        for name, extents in TABLES.items():
            ranges = ", ".join(f"range({extent}) {key}({key})" for key, extent in extents.items())
            db.sql(f"CREATE TABLE {name} AS SELECT *, sin(hash({', '.join(extents)}) % 999) AS v FROM {ranges}")
        db.attach("era", store)
        ends = "(hash(e, 1) % 9000)::BIGINT AS t, (hash(e, 2) % 9000)::BIGINT AS u"
        db.sql(f"CREATE TABLE edges AS SELECT {ends}, sin(e) AS v FROM range(20000) r(e)")
        yield db


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.stem)
def test_before_and_after(db, monkeypatch, fixture):
    sql, changes = fixture.read_text().partition("\n-- before\n")[0].strip(), []

    def watched(rewrite):
        def run(graph):
            before, after = graph_text(graph), graph_text(graph := rewrite(graph))
            if rewrite.__name__ == fixture.stem and before != after:
                changes.append(f"{sql}\n-- before\n{before}\n-- after\n{after}\n")
            return graph

        return run

    monkeypatch.setattr(pipeline, "PASSES", tuple(map(watched, pipeline.PASSES)))
    db.sql(sql, [7] if "?" in sql else None, route="always")
    assert changes, "the pass changed nothing"
    if os.environ.get("RECORD"):
        fixture.write_text(changes[0])
    assert changes[0] == fixture.read_text()
