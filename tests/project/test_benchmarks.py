"""The benchmarks' own arithmetic: a fault here would report a missed floor as met."""

import duckdb
import pyarrow as pa
import pytest

from benchmarks.harness import Row
from benchmarks.suites.cases import CASES, grown, same_rows


@pytest.mark.parametrize(
    ("row", "ratio", "under"),
    [
        (Row("time", 10, "ms", "peer", 400, floor=30), 40, False),
        (Row("time", 20, "ms", "peer", 400, floor=30), 20, True),
        (Row("rate", 30, "TFLOP/s", "peer", 60, floor=0.7), 0.5, True),
        (Row("bounded cost", 2.5, "ms", floor=2), None, True),
        (Row("bounded rate", 600, "queries/s", floor=500), None, False),
        (Row("not measured", None, "ms", "peer", floor=1), None, True),
    ],
    ids=lambda value: getattr(value, "work", ""),
)
def test_a_ratio_above_one_is_better(row, ratio, under):
    assert (row.ratio, row.under_floor) == (ratio, under)


@pytest.mark.parametrize("case", ["basics/matmul_comma_one_based", "operators/fused_rms_norm", "contractions/addmm"])
def test_a_grown_case_has_thirty_times_the_rows(case):
    def sizes(setup):
        with duckdb.connect() as plain:
            return dict(plain.execute(f"{setup} SELECT table_name, estimated_size FROM duckdb_tables()").fetchall())

    setup = (CASES / f"{case}.sql").read_text().split("\n-- query\n")[0]
    assert sizes(grown(setup)) == {table: 30 * rows for table, rows in sizes(setup).items()}


def test_answers_may_differ_only_in_order_and_rounding():
    def table(keys, values):
        return pa.table({"v": pa.array(values, pa.float64()), "lat": keys})

    want = table([0.5, 1.5, 2.5], [1.0, 1.0, None])
    assert same_rows(table([2.5, 1.5, 0.5], [None, 1 - 1e-12, 1 + 1e-12]), want)
    assert not same_rows(table([0.5, 1.5, 2.5], [1.0, 1.001, None]), want)
    assert not same_rows(table([0.5, 1.5, 2.5], [1.0, None, 1.0]), want)
    assert not same_rows(table([0.5, 1.5, 2.5], [1.0, 1.0, float("nan")]), want)
