"""Requests that each take much memory, and check their own answers. Cells are small integers, so sums are exact."""

from __future__ import annotations

import functools
import io
import json
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import einquery
from einquery_server.cli.launch import LocalServer

ARROW = "application/vnd.apache.arrow.stream"
SIDE, EVENTS, POINTS = 3000, 8_000_000, 4000


@functools.cache
def matrix(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 10, (SIDE, SIDE)).astype(np.float64)


def make_tables(db: einquery.Client) -> None:
    for seed in range(4):
        db.upload(f"m{seed}", matrix(seed))
    db.upload("x", matrix(0).reshape(-1)[:POINTS])
    db.sql("CREATE TABLE shuffled AS FROM m0 WHERE v > 0 ORDER BY hash(i, j)", route="never")
    db.sql(f"CREATE TABLE events AS SELECT range AS id, md5(range::VARCHAR) AS name FROM range({EVENTS})")


def require(condition: Any, what: str) -> None:
    if not condition:
        raise AssertionError(f"wrong answer: {what}")


class Client:
    """Each public method is a kind of request, whose size it draws at random. A refusal raises `einquery.Error`."""

    def __init__(self, server: LocalServer, number: int, seed: int) -> None:
        self._db = einquery.connect(server.flight_url, progress=False)
        self._http = httpx.Client(base_url=server.http_url, timeout=600, trust_env=False)
        self._table, self._total = f"own{number}", 0
        self._random = np.random.default_rng([seed, number])
        self._db.upload(self._table, np.zeros(1), mode="replace")

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in (self._db, self._http):
            connection.close()

    def any_request(self) -> Callable[[], None]:
        return getattr(self, self._random.choice(KINDS))

    def upload_array(self) -> None:
        array = self._cells(self._size(500, 12_000), 4000)
        self._replace(array, lambda: self._db.upload(self._table, array, mode="replace"))

    def upload_rows(self) -> None:
        rows = self._rows(self._size(1e6, 12e6))
        self._replace(rows["v"], lambda: self._db.upload(self._table, rows, mode="replace"))

    def upload_file(self) -> None:
        kind = self._random.choice(["x-npy", "parquet", "vnd.apache.arrow.file", "csv"])
        rows = self._rows(self._size(1e6, 3e6 if kind == "csv" else 10e6))
        with tempfile.TemporaryFile() as file:
            if kind == "x-npy":
                np.save(file, rows["v"].to_numpy())
            elif kind == "parquet":
                pyarrow.parquet.write_table(rows, file)
            elif kind == "csv":
                pyarrow.csv.write_csv(rows, file)
            else:
                with pa.ipc.new_file(file, rows.schema) as writer:
                    writer.write_table(rows)
            file.seek(0)
            path, content_type = f"/v1/tables/{self._table}?mode=replace", {"content-type": _media_type(kind)}
            self._replace(rows["v"], lambda: _checked(self._http.put(path, content=file, headers=content_type)))

    def einsum_of_tables(self) -> None:
        a, b = self._random.integers(4, size=2)
        product = self._db.einsum("ik,kj->ij", f"m{a}", f"m{b}").to_numpy()
        require(np.array_equal(product.sum(0), matrix(a).sum(0) @ matrix(b)), "a matrix product")

    def einsum_of_arrays(self) -> None:
        tall, vector = self._cells(self._size(2000, 25_000), 2000), self._cells(2000)
        require(np.array_equal(self._db.einsum("ij,j->i", tall, vector).to_numpy(), tall @ vector), "an inline einsum")

    def einsum_with_a_large_result(self) -> None:
        a, b = self._cells(self._size(2000, 16_000)), self._cells(5000)
        outer = self._db.einsum("i,j->ij", a, b).to_numpy()
        require(np.array_equal(outer.sum(1), a * b.sum()), "an outer product")

    def einsum_as_json(self) -> None:
        array = self._cells(self._size(500, 5000), 1000)
        body = json.dumps({"equation": "ij->", "operands": [{"array": array.tolist()}]})
        require(
            _checked(self._http.post("/v1/einsum", content=body)).json()["rows"] == [[array.sum()]], "a JSON einsum"
        )

    def sort(self) -> None:
        count, seen, last = self._size(1e6, EVENTS), 0, ""
        for batch in self._stream(f"FROM events WHERE id < {count} ORDER BY name"):
            names = batch["name"]
            require(last <= names[0].as_py() <= names[-1].as_py(), "the order of a sort")
            seen, last = seen + len(batch), names[-1].as_py()
        require(seen == count, "the rows of a sort")

    def join_in_duckdb(self) -> None:
        count = self._size(1e6, EVENTS)
        sql = f"SELECT count(*) FROM events a JOIN events b USING (name) WHERE a.id < {count}"
        require(self._db.sql(sql, route="never").to_numpy() == count, "a hash join")

    def join_on_kernels(self) -> None:
        other, left = self._random.integers(4), self._random.choice(["m0", "shuffled"])
        product = f"SELECT a.i, b.j, sum(a.v * b.v) AS v FROM {left} a JOIN m{other} b ON a.j = b.i"
        sql = f"SELECT max(v), median(v) FROM ({product} WHERE b.j < 16 GROUP BY ALL)"
        wanted = matrix(0) @ matrix(other)[:, :16]
        found = self._db.sql(sql, route="always").to_arrow().to_pylist()[0].values()
        require(list(found) == [wanted.max(), np.median(wanted)], "a join on kernels")

    def table_from_kernels(self) -> None:
        a, b = self._random.integers(4, size=2)
        sql = f"SELECT i, j, a.v * b.v AS v FROM m{a} a JOIN m{b} b USING (i, j)"
        store = functools.partial(self._db.sql, f"CREATE OR REPLACE TABLE {self._table} AS {sql}", route="always")
        self._replace(matrix(a) * matrix(b), store)

    def heavy_planning(self) -> None:
        count, groups = self._size(1000, POINTS), int(self._random.integers(5, 12))
        pairs = f"x a, x b WHERE a.i < {count} AND b.i < {count}"
        sql = f"SELECT (a.i * b.i) % {groups}, sum(a.v * b.v) FROM {pairs} GROUP BY 1 ORDER BY 1"
        by_residue, residues = np.bincount(np.arange(count) % groups, matrix(0).reshape(-1)[:count]), np.arange(groups)
        wanted = np.bincount(np.outer(residues, residues).ravel() % groups, np.outer(by_residue, by_residue).ravel())
        require(np.array_equal(self._db.sql(sql, route="always").to_arrow()[1], wanted), "groups of a computed key")

    def result_as_text(self) -> None:
        count, as_csv = self._size(2e5, 4e6), self._random.random() < 0.5
        request = {"sql": f"FROM events WHERE id < {count}"}
        text = _checked(self._http.post("/v1/query", json=request, headers={"accept": "text/csv" if as_csv else "*/*"}))
        require(text.content.count(b"\n" if as_csv else b'"],[') == count + (1 if as_csv else -1), "a result as text")

    def long_statement(self) -> None:
        wanted = self._random.choice(EVENTS, self._size(2000, 30_000), replace=False)
        sql = f"SELECT sum(id)::BIGINT FROM events WHERE id IN ({', '.join(map(str, wanted))})"
        require(self._db.sql(sql).to_numpy() == wanted.sum(), "a long IN list")

    def _size(self, least: float, most: float) -> int:
        return int(np.exp(self._random.uniform(np.log(least), np.log(most))))

    def _cells(self, *shape: int) -> np.ndarray:
        return self._random.integers(0, 10, shape, np.int8).astype(np.float64)

    def _rows(self, count: int) -> pa.Table:
        ids = pa.array(np.arange(count))
        return pa.table({"id": ids, "name": ids.cast(pa.string()), "v": self._cells(count)})

    def _replace(self, cells: Any, store: Callable[[], object]) -> None:
        """Whether it is stored or refused, the client's table must then be whole: the new one, or the old."""
        try:
            store()
            self._total = np.sum(np.asarray(cells))
        finally:
            total = self._db.sql(f"SELECT sum(v) FROM {self._table}", route="never").to_numpy()
            require(total == self._total, "a table after an upload")

    def _stream(self, sql: str) -> Iterator[pa.RecordBatch]:
        with self._http.stream("POST", "/v1/query", json={"sql": sql}, headers={"accept": ARROW}) as response:
            yield from pa.ipc.open_stream(io.BufferedReader(_Body(_checked(response).iter_raw())))


KINDS = [name for name in vars(Client) if not name.startswith(("_", "any_"))]


class _Body(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _media_type(kind: str) -> str:
    return f"{'text' if kind == 'csv' else 'application'}/{kind}"


def _checked(response: httpx.Response) -> httpx.Response:
    if response.status_code != 200:
        error = json.loads(response.read())["error"]
        raise einquery.Error(error["message"], error["code"], response.status_code)
    return response
