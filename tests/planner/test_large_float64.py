"""SQL products that run on int8 tensor cores give DuckDB's rows, however often they run and their data changes."""

import numpy as np
import pytest

import einquery
from support.gpu import open_cuda
from support.servers import start

pytestmark = pytest.mark.gpu

PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY ALL"


@pytest.fixture(scope="module")
def twins(make_twins):
    open_cuda().close()
    server = start(device="cuda:0", tuning="ozaki_mma")
    with einquery.connect(server.flight_url, progress=False) as db:
        yield make_twins(db, "cuda:0")
    server.stop()


def fill(twins, name, key, value):
    rows = f"range(70) r({key}), range(90) s(k) WHERE ({key} * 7 + k) % 31 > 0"
    twins.run(f"CREATE OR REPLACE TABLE {name} AS SELECT {key}, k, ({value})::DOUBLE AS v FROM {rows}")


def uses_residues(stats):
    return any(step.get("kernel") == "ozaki_mma" for step in stats["steps"])


def test_a_product_with_gaps_as_its_data_changes(twins):
    fill(twins, "b", "j", "cos(j * 90 + k)")
    for value, suits in [
        ("sin(i + k * k)", True),
        ("CASE WHEN i = 3 AND k = 5 THEN 'inf'::DOUBLE ELSE sin(i * k + 1) END", None),
        ("nullif((i + k) % 19, 3) - 9", True),
        ("sin(i + k + 1) * 10 ** (k % 3 * 30)", False),
        ("sin(i - k * k)", True),
    ]:
        fill(twins, "a", "i", value)
        runs = [twins.check(PRODUCT, tolerance=1e-11) for _ in range(5)]
        assert suits in (None, uses_residues(runs[-1])), value


def test_a_norm_equals_the_rows_product_with_itself(twins):
    fill(twins, "a", "i", "sin(i + k * k)")
    products = "SELECT x.i, y.i AS j, SUM(x.v * y.v) AS v FROM a x JOIN a y USING (k) GROUP BY ALL"
    norms = "SELECT i, SUM(v * v) AS v FROM a GROUP BY i"
    result = twins.db.sql(f"SELECT i, j FROM ({products}) p JOIN ({norms}) n USING (i) WHERE p.v = n.v", route="always")
    assert sorted(tuple(row.values()) for row in result.to_arrow().to_pylist()) == [(i, i) for i in range(70)]
    assert uses_residues(result.stats)


def test_blocks_of_unequal_sizes_share_a_workspace(twins):
    a, b = np.random.default_rng(0).standard_normal((2, 900, 900))
    result = twins.db.einsum("ik,kj->ij", a, b, block_size=400)
    assert uses_residues(result.stats)
    np.testing.assert_allclose(result.to_numpy(), a @ b, rtol=0, atol=1e-12)


def test_complex_numbers(twins):
    a, b = np.random.default_rng(0).standard_normal((2, 100, 200)).view(complex)
    result = twins.db.einsum("ik,kj->ij", a, b)
    assert uses_residues(result.stats)
    np.testing.assert_allclose(result.to_numpy(), a @ b, rtol=0, atol=1e-13)
