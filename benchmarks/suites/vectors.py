"""Exact search among vectors, beside DuckDB and PyTorch, on random and on tightly clustered data.

Times are at the Python client, with default options and new probes on each call. Answers are checked in float64.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

import einquery
from benchmarks.harness import Bench, Row, median_ms, once_ms
from benchmarks.suites._server import plain_duckdb, ran_on
from einquery_server.cli.launch import local_server

K = 10
CLUSTERS, SPREAD = 256, 0.02  # two vectors of one cluster have a cosine of about 0.9996
COPY_SPREAD, THRESHOLD = 0.002, 0.9999  # a near-duplicate and its original have about 0.999998
CATEGORIES = 4
_CHUNK = 20_000

ONE_PROBE = f"""SELECT id, title, array_cosine_similarity(emb, $1::FLOAT[{{0}}]) AS score FROM docs
WHERE category = $2 ORDER BY score DESC LIMIT {K}"""
MANY_PROBES = f"""SELECT probe, n.* FROM unnest($1::FLOAT[{{0}}][]) WITH ORDINALITY q(emb, probe), LATERAL (
  SELECT id, title, array_cosine_similarity(d.emb, q.emb) AS score FROM docs d WHERE {{1}} ORDER BY score DESC LIMIT {K}
) n"""
GROUPED_PROBES = f"""SELECT probe, max_by(id, array_cosine_similarity(d.emb, q.emb), {K})
FROM unnest($1::FLOAT[{{0}}][]) WITH ORDINALITY q(emb, probe), docs d GROUP BY probe"""
ALL_PAIRS = "SELECT a.id, b.id FROM docs a JOIN docs b ON a.id < b.id AND array_cosine_similarity(a.emb, b.emb) > $1"


class Data:
    """Vectors of length 1, so that PyTorch's product is their cosine."""

    def __init__(self, kind: str, rows: int, length: int) -> None:
        self.kind, self.length, self.random = kind, length, np.random.default_rng(0)
        self._centres = self.random.standard_normal((CLUSTERS, length), np.float32)
        with ThreadPoolExecutor() as threads:
            chunks = threads.map(self.draw, itertools.repeat(_CHUNK), self.random.spawn(rows // _CHUNK))
            self.rows = np.concatenate(list(chunks))
        self.categories = self.random.integers(CATEGORIES, size=rows)

    def draw(self, count: int, random: np.random.Generator | None = None) -> np.ndarray:
        random = random or self.random
        x = random.standard_normal((count, self.length), np.float32)
        if self.kind == "clustered":
            x = self._centres[random.integers(CLUSTERS, size=count)] + np.float32(SPREAD) * x
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    def add_near_duplicates(self) -> None:
        copies, originals = self.random.choice(len(self.rows), (2, len(self.rows) // 20), replace=False)
        noise = self.random.normal(0, COPY_SPREAD / self.length**0.5, (len(copies), self.length))
        self.rows[copies] = _unit(self.rows[originals] + noise)

    def table(self) -> pa.Table:
        ids = np.arange(len(self.rows))
        return pa.table(
            {
                "id": ids,
                "title": pa.array([f"Document {n}" for n in range(len(ids))]),
                "category": pa.array([f"category {n}" for n in range(CATEGORIES)]).take(self.categories),
                "emb": pa.FixedSizeListArray.from_arrays(self.rows.reshape(-1), self.length),
            }
        )

    def check_best(self, probes: np.ndarray, ids: np.ndarray, category: int | None) -> None:
        """The rows found must have the best cosines that there are."""
        unit = _unit(probes)

        def cosines(rows: np.ndarray) -> np.ndarray:
            wide = rows.astype(np.float64)
            return unit @ wide.T / np.sqrt(np.einsum("ij,ij->i", wide, wide))

        scores = np.hstack([cosines(rows) for rows in np.split(self.rows, len(self.rows) // 500)])
        if category is not None:
            scores[:, self.categories != category] = -2
        found = np.sort(np.take_along_axis(scores, ids, 1))
        np.testing.assert_allclose(found, np.sort(np.partition(scores, -K)[:, -K:]), rtol=1e-13)


def run(bench: Bench) -> Iterator[Row]:
    works = [(_on_cpu, "on the CPU")] + [(_a_million, "best 10 of a million"), (_all_pairs, "all pairs")] * bench.on_gpu
    for (work, name), kind in itertools.product(works, ("random", "clustered")):
        if bench.wants(title := f"{name}, {kind}"):
            device = "cpu" if work is _on_cpu else bench.device
            with local_server("--device", device) as server, einquery.connect(server.flight_url, progress=False) as db:
                yield from work(bench, db, kind, title)


def _a_million(bench: Bench, db: einquery.Client, kind: str, title: str) -> Iterator[Row]:
    data = Data(kind, 1_000_000, 384)
    duck, sql = _load(db, data), ONE_PROBE.format(data.length)

    def arguments() -> list[Any]:
        return [data.draw(1)[0].tolist(), f"category {data.random.integers(CATEGORIES)}"]

    ours = _ms(lambda params: db.sql(sql, params).to_arrow(), arguments, 60)
    peer = _ms(lambda params: duck.execute(sql, params).fetchall(), arguments, 5, 1)
    result = db.sql(sql, [(probe := data.draw(1))[0].tolist(), "category 1"])
    data.check_best(probe, result.to_arrow()["id"].to_numpy()[None], 1)
    yield Row(f"{title}: 1 probe, a filter, a title", ours, "ms", "DuckDB", peer, 25, 100, _where(result))
    if (torch := bench.torch()) is None:
        return
    sql = MANY_PROBES.format(data.length, "category = $2")
    rows, categories = torch.from_numpy(data.rows).to(bench.device), torch.from_numpy(data.categories).to(bench.device)

    def in_torch(probes: np.ndarray) -> Any:
        scores = torch.from_numpy(probes).to(bench.device) @ rows.T
        return scores.masked_fill_(categories != 1, -2).topk(K).indices.cpu()

    def unfiltered_in_torch(probes: np.ndarray) -> Any:
        return (torch.from_numpy(probes).to(bench.device) @ rows.T).topk(K).indices.cpu()

    for name, text, category, theirs in (
        ("1,000 probes, a filter, a title", sql, 1, in_torch),
        ("1,000 probes, a title", MANY_PROBES.format(data.length, "true"), None, unfiltered_in_torch),
    ):
        ours, result = _many_probes(db, data, text, 1000, category)
        peer = _ms(theirs, lambda: data.draw(1000), 7)
        yield Row(f"{title}: {name}", ours, "ms", "PyTorch", peer, 1.5, 5, _where(result))


def _on_cpu(bench: Bench, db: einquery.Client, kind: str, title: str) -> Iterator[Row]:
    """DuckDB is given the spelling that it runs fastest."""
    data = Data(kind, 100_000, 128)
    duck, grouped = _load(db, data), GROUPED_PROBES.format(data.length)
    ours, result = _many_probes(db, data, MANY_PROBES.format(data.length, "true"), 100, None)
    peer = _ms(lambda probes: duck.execute(grouped, [probes]).fetchall(), lambda: data.draw(100).tolist(), 1, 0)
    yield Row(f"{title}: 100 probes, 100,000 x 128", ours, "ms", "DuckDB", peer, 10, 50, _where(result))


def _many_probes(
    db: einquery.Client, data: Data, sql: str, count: int, category: int | None
) -> tuple[float, einquery.Result]:
    """Its time, and a result of which some probes' rows have been checked."""
    others = [] if category is None else [f"category {category}"]
    ours = _ms(lambda probes: db.sql(sql, [probes, *others]).to_arrow(), lambda: data.draw(count), 20, 8)
    result, checked = db.sql(sql, [probes := data.draw(count), *others]), slice(None, None, count // 20)
    ids = result.to_arrow().sort_by("probe")["id"].to_numpy().reshape(count, K)
    data.check_best(probes[checked], ids[checked], category)
    return ours, result


def _all_pairs(bench: Bench, db: einquery.Client, kind: str, title: str) -> Iterator[Row]:
    if (torch := bench.torch()) is None:
        return
    data = Data(kind, 360_000, 384)
    data.add_near_duplicates()
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(bench.device)[0]
    db.upload("docs", data.table())

    def limit() -> float:
        return THRESHOLD + float(data.random.uniform(0, 1e-5))

    ours = _ms(lambda value: db.sql(ALL_PAIRS, [value]).to_arrow(), limit, 5)
    result = db.sql(ALL_PAIRS, [THRESHOLD])
    extra = (free - torch.cuda.mem_get_info(bench.device)[0] - data.rows.nbytes) / 1e6
    rows, step = torch.from_numpy(data.rows).to(bench.device), 1024

    def in_torch(value: float) -> np.ndarray:
        blocks = ((rows[n : n + step] @ rows[n:].T > value).nonzero() + n for n in range(0, len(rows), step))
        return torch.cat([pairs[pairs[:, 0] < pairs[:, 1]] for pairs in blocks]).cpu().numpy()

    near = in_torch(THRESHOLD - 5e-5)  # far more than float32 can be off by
    wanted = near[np.einsum("ij,ij->i", *(_unit(data.rows[side]) for side in near.T)) > THRESHOLD]
    assert set(zip(*(ids.to_pylist() for ids in result.to_arrow().columns), strict=True)) == set(map(tuple, wanted))
    peer, note = once_ms(lambda: in_torch(limit())), f"{_where(result)}, {result.num_rows:,} pairs"
    yield Row(f"{title}: 360,000 x 384", ours, "ms", "PyTorch, in blocks", peer, 1.5, 8, note)
    yield Row(f"{title}: the card's memory beyond the table", extra, "MB", floor=2000)


def _load(db: einquery.Client, data: Data) -> Any:
    """Gives a plain DuckDB that has the same table."""
    duck, table = plain_duckdb(), data.table()
    with ThreadPoolExecutor() as threads:
        uploaded = threads.submit(db.upload, "docs", table)
        duck.from_arrow(table).create("docs")
    uploaded.result()
    return duck


def _ms(call: Callable[[Any], object], arguments: Callable[[], Any], repeats: int, warmups: int = 4) -> float:
    """The median time, with arguments that are made beforehand."""
    each = iter([arguments() for _ in range(repeats + warmups)])
    return median_ms(lambda: call(next(each)), repeats, warmups=warmups)


def _where(result: einquery.Result) -> str:
    stats = result.stats
    search = sum(step["elapsed_ms"] for step in stats["steps"] if step["op"] in ("nearest", "within"))
    return f"on {ran_on(stats)}: {search:.3g} ms searching, {stats['elapsed_ms']:.3g} in the server"


def _unit(vectors: np.ndarray) -> np.ndarray:
    wide = vectors.astype(np.float64)
    return wide / np.sqrt(np.einsum("ij,ij->i", wide, wide))[:, None]
