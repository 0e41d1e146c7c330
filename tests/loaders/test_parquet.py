"""Parquet files and folders, beside DuckDB's reading of them, and the bounds that are known before they are decoded."""

import datetime as dt

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from einquery import Error, loaders, sizes
from einquery.loaders import parquet
from support.servers import refusal
from support.uploads import parquet_file


def load(db, path, notes=None):
    loaders.load(db, path, "t", mode="replace", note=([] if notes is None else notes).append)
    return db.sql("FROM t ORDER BY v").to_arrow()


def write_folder(root, files):
    for at, (folder, columns) in enumerate(files):
        (root / folder).mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"v": [at], **columns}), root / folder / f"{at}.parquet")


@pytest.mark.parametrize(
    "folders",
    [
        ["k=0042", "k=42"],
        ["k=-2", "k=5000000000", "k=NULL", "k=__HIVE_DEFAULT_PARTITION__"],
        ["k=1.0", "k=1"],
        ["k=99999999999999999999"],
        ["k=2020-02-29", "k=2021-01-01"],
        ["k=2020-02-30"],
        ["k=2020-01-03 10:00:00", "k=2020-01-03T11:00:00.5"],
        ["k=a%2Fb", "k=a+b", "k="],
        ["z=1/_a=x", "z=2/_a=y"],
    ],
    ids=",".join,
)
def test_a_folder_is_the_table_that_duckdb_reads(db, tmp_path, folders):
    extra = [{"w": [1.5]}, {"W": [2], "later": ["x"]}, {}, {}]
    write_folder(tmp_path, zip(folders, extra, strict=False))
    expected = duckdb.sql(f"FROM read_parquet('{tmp_path}/**/*.parquet', union_by_name = true) ORDER BY v")
    assert load(db, tmp_path) == expected.to_arrow_table()


@pytest.mark.parametrize("keys", [[2020, 2021], ["042", "42"], [0.5, None], [True, False], [dt.date.min, dt.date.max]])
def test_a_folder_from_polars_keeps_the_types_of_its_keys(db, tmp_path, keys):
    polars.DataFrame({"k": keys, "v": [1, 2]}).write_parquet(tmp_path / "d", partition_by=["k"])
    assert load(db, tmp_path / "d").to_pydict() == {"k": keys, "v": [1, 2]}


def test_other_files_in_a_folder(db, tmp_path):
    write_folder(tmp_path, [("k=1", {}), ("k=2", {"k": [2]}), ("_temporary", {})])
    (tmp_path / "k=1" / "0.parquet").rename(tmp_path / "k=1" / "000000_0")
    for name in ("_SUCCESS", "README.txt"):
        (tmp_path / name).write_text("")
    notes = []
    assert load(db, tmp_path, notes).to_pydict() == {"v": [0, 1], "k": [1, 2]}
    assert notes == ["skipped README.txt, which is not Parquet"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cut.parquet", b"PAR1", r"cut\.parquet"),
        ("text.parquet", parquet_file(pa.table({"v": ["x"]})).getvalue(), "'v' is int64 in some files and string"),
        ("_delta_log/1.json", b'{"remove": {"path": "0.parquet"}}', "deleted rows"),
    ],
    ids=["cut off", "types differ", "Delta"],
)
def test_a_folder_that_is_not_one_table_is_refused(db, tmp_path, name, content, cause):
    write_folder(tmp_path, [(".", {})])
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=cause):
        load(db, tmp_path)


def test_times_as_spark_writes_them_do_not_wrap():
    times = pa.table({"t": [dt.datetime(9999, 12, 31), None], "list": [[dt.datetime(1, 1, 1)], []]})
    fine = pa.table({"t": pa.array([1], pa.timestamp("ns"))})
    for table in (times, times.select(["list"]), fine):
        file = parquet_file(table, use_deprecated_int96_timestamps=True, store_schema=False)
        assert parquet.read(file).read_all().equals(table)


def test_a_page_that_fails_its_checksum_is_refused(http):
    data = parquet_file(pa.table({"s": ["abcdef"]}), compression=None, write_page_checksum=True).getvalue()
    assert "checksum" in refusal(http.put("/v1/tables/bad", content=data.replace(b"abcdef", b"abcdeg", 1)), 400)


def lists(lengths, values):
    return pa.ListArray.from_arrays(np.cumsum([0, *lengths]), values)


WORD = pa.array(["x" * 1000])
REPEATED = WORD.take(np.zeros(3000, int))
INFLATING = {
    "dictionary": (REPEATED, {}),
    "plain": (REPEATED, {"use_dictionary": False}),
    "shared prefixes": (REPEATED, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    "lists of text": (lists([3] * 1000, REPEATED), {"write_batch_size": 16, "max_rows_per_page": 16}),
    "uneven lists": (lists([0, 1] * 1000 + [500] * 1000, np.zeros(501_000)), {"max_rows_per_page": 10}),
    "wide values": (pa.array([bytes(1000)] * 3000, pa.binary(1000)), {}),
}


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("name", INFLATING)
def test_no_batch_is_larger_than_was_foreseen(name, version, monkeypatch):
    monkeypatch.setattr(sizes, "PIECE_BYTES", 0)  # so that no batches are joined
    array, options = INFLATING[name]
    options = {"data_page_size": 10_000, "write_batch_size": 8, "data_page_version": version, **options}
    foreseen = []
    reader = parquet.read(
        parquet_file(pa.table({"c": array}), **options), lambda _, held: foreseen.append(held), 200_000
    )
    batches = list(reader)
    assert max(batch.nbytes for batch in batches) <= max(foreseen) < 400_000
    assert pa.Table.from_batches(batches)["c"].to_pylist() == array.to_pylist()
