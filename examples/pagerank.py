"""PageRank of a graph as one recursive CTE, which runs until the ranks settle.

    einquery serve &
    python examples/pagerank.py [edges.csv]

The file needs the columns src and dst. Without one, the graph is random, and a few of its nodes draw most links.
"""

from __future__ import annotations

import argparse
import time

import numpy as np
import pyarrow as pa
import pyarrow.csv

import einquery

# A node with no links out shares its rank among all nodes: that is the part which `flow` has lost.
PAGERANK = """
WITH RECURSIVE degree AS (SELECT src, count(*) AS links FROM edges GROUP BY src),
ranks(step, id, rank, change) AS (
    SELECT 0, id, 1 / $nodes, 1::DOUBLE FROM nodes
    UNION ALL (
        WITH flow AS (
            SELECT dst, $damping * sum(rank / links) AS rank
            FROM ranks JOIN edges ON src = id JOIN degree USING (src) GROUP BY dst
        ), next AS (
            SELECT step, id, change, ranks.rank AS before,
                coalesce(flow.rank, 0) + (1 - (SELECT sum(rank) FROM flow)) / $nodes AS rank
            FROM ranks LEFT JOIN flow ON dst = id
        )
        SELECT step + 1, id, rank, sum(abs(rank - before)) OVER () FROM next WHERE change > $tolerance AND step < 200
    )
)
SELECT step, id, rank FROM ranks WHERE step = (SELECT max(step) FROM ranks) ORDER BY rank DESC, id LIMIT $top
"""


def random_edges(nodes: int, edges: int) -> pa.Table:
    rng = np.random.default_rng(0)
    return pa.table({"src": rng.integers(nodes, size=edges), "dst": (nodes * rng.random(edges) ** 3).astype(np.int64)})


def store(db: einquery.Client, edges: pa.Table) -> int:
    """Returns the number of nodes."""
    db.upload("edges", edges.select(["src", "dst"]), mode="replace")
    nodes = "SELECT src AS id FROM edges UNION SELECT dst FROM edges ORDER BY id"
    return int(db.sql(f"CREATE OR REPLACE TABLE nodes AS {nodes}").to_arrow()["Count"][0].as_py())


def rank(db: einquery.Client, nodes: int, top: int, damping: float = 0.85, route: str = "auto") -> einquery.Result:
    return db.sql(PAGERANK, {"nodes": nodes, "damping": damping, "tolerance": 1e-9, "top": top}, route=route)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--url", default="grpc://127.0.0.1:8815")
    args = parser.parse_args()
    with einquery.connect(args.url) as db:
        nodes = store(db, pyarrow.csv.read_csv(args.file) if args.file else random_edges(100_000, 1_000_000))
        for damping in (0.5, 0.7, 0.85):
            start = time.perf_counter()
            best = rank(db, nodes, 5, damping).to_arrow().to_pylist()
            print(f"damping {damping}: {best[0]['step']} rounds in {(time.perf_counter() - start) * 1e3:,.0f} ms")
            print(*(f"{row['id']:>12} {row['rank']:.6f}" for row in best), sep="\n")


if __name__ == "__main__":
    main()
