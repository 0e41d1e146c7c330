"""Blocks on one device that is listed twice, against NumPy and DuckDB."""

import ml_dtypes
import numpy as np
import pytest

import einquery
from support.blocks import PRODUCT, check_case, serving, shipped, steps, upload_product

EQUATIONS = [
    "ik,kj->ij", "ki,jk->ji", "bik,bkj->bij", "ikl,lkj->ij", "ij,ij->", "i,j->ij", "ij,jk,kl->il", "ijk->ki", "ij->ji",
    "iik,k->i", "ij,j->ij", "ijk,kl,jl->i",
]  # fmt: skip
# Between them: every kind of step, masks, NULLs, NaNs, nested layouts and tables of offsets.
CASES = [
    "basics/matmul_absent_rows", "basics/matmul_partly_shared_labels", "contractions/matmul_null_nan_inf",
    "traps/tinyint_wide_sum", "contractions/zonal_mean_chunked", "contractions/best_class_by_rank",
    "contractions/max_pool2d", "operators/attention_causal", "operators/conv2d_strided_padded", "operators/softmax",
    "traps/inf_times_missing", "traps/nan_min_max", "traps/avg_count_nulls", "statistics/kmeans_step",
    "statistics/histogram_by_latitude", "statistics/percentile_per_cell", "statistics/accuracy_by_rank",
    "sparse/hubs_repeats_and_nulls",
]  # fmt: skip


@pytest.fixture(scope="module")
def db(device):
    with serving(device=f"{device},{device}") as (_, client):
        yield client


def test_random_blocks_give_numpys_answer(db):
    random = np.random.default_rng(0)
    for trial in range(3 * len(EQUATIONS)):
        equation, dtype = EQUATIONS[trial // 3], (np.float64, np.float32, np.int32)[trial % 3]
        extents = {index: int(random.integers(2, 12)) for index in sorted(set(equation) - set(",->"))}
        terms = equation.partition("->")[0].split(",")
        arrays = [random.integers(-9, 9, [extents[index] for index in term]).astype(dtype) for term in terms]
        sizes = {index: int(random.integers(2, extent + 1)) for index, extent in extents.items()}
        devices = {index: int(random.integers(1, 4)) for index in extents} if random.random() < 0.7 else None
        result = db.einsum(equation, *arrays, block_size=sizes, block_devices=devices)
        assert np.array_equal(result.to_numpy(), np.einsum(equation, *arrays)), (equation, sizes, devices)
        assert not [reason for reason in result.stats["declined"] if reason.startswith("ran ")]


@pytest.mark.parametrize("name", CASES)
def test_cases_give_duckdbs_answer(db, name):
    stats = check_case(db, name, block_size=19, block_devices=2)
    assert any(step.get("blocks") for step in stats["steps"])


def test_a_windows_blocks_hold_whole_lines(db):
    cells = np.random.default_rng(0).integers(9, size=(50, 40)).astype(float)
    db.upload("x", cells, dims=("t", "i"), mode="replace")
    result = db.sql("SELECT t, i, sum(v) OVER (PARTITION BY i ORDER BY t) FROM x", route="always", block_size=19)
    assert np.array_equal(result.to_numpy(), cells.cumsum(0))
    assert any(step.get("blocks") for step in steps(result.stats, "window"))


@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4), (1, 1, 1)])
def test_empty_and_single_cells(db, shape):
    a, b = upload_product(db, *shape)
    assert db.einsum("ik,kj->", "a", "b", block_size=2, block_devices=2).to_numpy() == pytest.approx((a @ b).sum())


def test_alpha_and_beta_apply_once(db):
    a, b = upload_product(db, 96, 100, 90, np.float32)
    c = np.random.default_rng(1).standard_normal((96, 90), np.float32)
    db.upload("c", c, dims=("i", "j"), mode="replace")
    stats = db.einsum(PRODUCT, "a", "b", into="c", alpha=1.5, beta=-0.5, block_size=32, block_devices=2).stats
    np.testing.assert_allclose(db.einsum("ij->ij", "c").to_numpy(), 1.5 * (a.astype(float) @ b) - 0.5 * c, atol=4e-5)
    assert sum(step["blocks"] for step in steps(stats, "contract")) == 3 * 3 * 4
    assert {step["partials"] for step in steps(stats, "merge")} == {2}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("devices", [1, 2])
def test_16_bit_partial_sums_stay_in_float32(db, dtype, devices):
    a = np.array([[4096, 1, 1, 1, -4096, 0]], dtype)
    result = db.einsum(PRODUCT, a, np.ones((6, 1), dtype), block_size={"k": 1}, block_devices={"k": devices})
    assert result.to_numpy().tolist() == [[3]]


def test_integers_stay_exact_past_float64(db):
    a, b = np.array([[2**60 + 1, 2**60 + 3, -5, 7]]), np.array([[1], [2], [3], [4]])
    result = db.einsum(PRODUCT, a, b, block_size=1, block_devices=2)
    assert result.to_arrow()["v"].to_pylist() == [3 * 2**60 + 20]
    with pytest.raises(einquery.Error, match="int64"):
        db.einsum(PRODUCT, a, 4 * b, block_size=1, block_devices=2)


def test_partial_sums_are_added_in_a_fixed_order(db):
    terms = np.random.default_rng(0).standard_normal(12) * 10.0 ** np.arange(-6, 18, 2)
    np.random.default_rng(1).shuffle(terms)
    shares = [np.cumsum(terms[first::3])[-1] for first in range(3)]
    for _ in range(3):
        result = db.einsum("k,k->", terms, np.ones(12), block_size=1, block_devices=3)
        assert result.to_numpy() == np.cumsum(shares)[-1]


def test_blocks_stay_resident_until_their_table_is_written(db):
    a, b = upload_product(db, 64, 32, 48)
    cold, warm = (db.einsum(PRODUCT, "a", "b", block_size={"i": 16}).stats for _ in range(2))
    assert [(step["slot"], step["blocks"]) for step in steps(cold, "contract")] == [(0, 2), (1, 2)]
    assert a.nbytes + b.nbytes <= shipped(cold) <= a.nbytes + 2 * b.nbytes
    assert shipped(warm) == 0
    db.sql("UPDATE a SET v = v + 1")
    np.testing.assert_allclose(db.einsum(PRODUCT, "a", "b", block_size={"i": 16}).to_numpy(), (a + 1) @ b, atol=1e-12)


def test_explain_shows_the_blocks_that_run(db):
    upload_product(db, 50, 20, 30)
    options = {"block_size": {"i": 16, "k": 8}, "block_devices": {"k": 2}}

    def blocks(stats):
        keys = ("op", "slot", "block_size", "block_devices", "blocks")
        return [[step[key] for key in keys] for step in stats["steps"] if "blocks" in step]

    explained = blocks(db.explain(PRODUCT, "a", "b", **options))
    assert explained[0] == ["contract", 0, {"i": 16, "k": 8}, {"i": 1, "k": 2}, 8]
    assert explained == blocks(db.einsum(PRODUCT, "a", "b", **options).stats)


def test_a_small_query_runs_whole_where_its_inputs_are(db):
    upload_product(db, 8, 8, 8)
    cold, *warm = (db.einsum(PRODUCT, "a", "b").stats for _ in range(4))
    assert ["blocks" in step for step in steps(cold, "contract")] == [False]
    assert all(step["cached"] for stats in warm for step in steps(stats, "load"))


def test_bad_block_options_are_refused_or_reported(db):
    a, b = upload_product(db, 4, 4, 4)
    for size in (0, -1, {"i": 0}, "large"):
        with pytest.raises(einquery.Error, match="block_size"):
            db.einsum(PRODUCT, "a", "b", block_size=size)
    result = db.einsum(PRODUCT, "a", "b", block_size={"z": 2, "i": 10**30}, block_devices=10**30)
    assert result.stats["declined"] == ["no mode is named z; blocks can cut i, j, k"]
    np.testing.assert_allclose(result.to_numpy(), a @ b, atol=1e-12)


def test_streaming_keeps_within_the_budget(device):
    with serving(device=f"{device},{device}", device_memory=1 << 20) as (_, db):
        a, b = upload_product(db, 400, 300, 350)
        result = db.einsum(PRODUCT, "a", "b")
        np.testing.assert_allclose(result.to_numpy(), a @ b, atol=1e-11)
        assert [step["streamed"] for step in steps(result.stats, "contract")] == [True, True]
        assert not result.stats["declined"]
        assert all(0 < each["memory_used"] <= 1 << 20 for each in db.devices())
