"""A sample of what `make differential` runs: random queries and writes, beside plain DuckDB."""

import pytest

from generate import large
from generate.run import CASES_PER_WORLD, World
from generate.sparse import CompressedWorld, GraphWorld
from generate.statistics import StatisticalQuery


@pytest.mark.parametrize("seed", range(12))
def test_random_queries_and_writes_give_duckdbs_answers(device_db, seed):
    counts = World(device_db, seed).run(CASES_PER_WORLD)
    assert counts["routed"] > CASES_PER_WORLD / 4


@pytest.mark.parametrize("seed", range(4))
def test_statistics_do(device_db, seed):
    counts = World(device_db, seed, queries=[StatisticalQuery]).run(CASES_PER_WORLD)
    assert counts["with window"] + counts["with bins"] + counts["with quantile"] > 3


@pytest.mark.parametrize("seed", range(3))
def test_they_do_over_large_tables_too(device_db, seed):
    assert World(device_db, seed, large).run(CASES_PER_WORLD)["routed"]


@pytest.mark.parametrize("kind", [GraphWorld, CompressedWorld])
def test_they_do_over_sparse_and_skewed_tables(device_db, kind):
    assert sum(kind(device_db, seed).run(CASES_PER_WORLD)["with segments"] for seed in range(4)) > 5
